"""The log-probabilities of samples' labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from evenbatch._support.extras import require
from evenbatch.tensors._collate import IGNORED, pad


def log_probs(model: nn.Module, samples: Sequence[Mapping[str, Any]]) -> list[Tensor]:
    """For each sample of `input_ids` and `labels`, the log-probability of every label that is not −100."""
    require("train", "transformers")
    from evenbatch.tensors._head import score_targets

    batch = {name: held.to(next(model.parameters()).device) for name, held in pad(samples).items()}
    targets = batch.pop("labels").roll(-1, 1)
    targets[:, -1] = IGNORED
    scores = score_targets(model, batch, targets).log_probs
    return [row[kept] for row, kept in zip(scores, targets != IGNORED, strict=True)]
