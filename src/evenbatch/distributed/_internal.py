"""What other layers need of this package, and users do not."""

from evenbatch.distributed._collectives import gathered, rank_and_ranks, summed, together
