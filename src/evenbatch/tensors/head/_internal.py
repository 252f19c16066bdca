"""What the rest of the package needs of the output layer."""

from evenbatch.tensors.head._scores import score_targets, score_through
