"""What other layers need of this package, and users do not."""

from evenbatch.distributed._collectives import gathered, rank_and_ranks, summed, together
from evenbatch.distributed._order import before_reducing
from evenbatch.distributed._scale import loss_scale_calls
