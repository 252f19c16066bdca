"""What other layers need of this package, and users do not."""

from evenbatch.distributed._collectives import gathered, raise_on_all_ranks, rank_and_ranks, summed
from evenbatch.distributed._context_parallel import prepare_to_split, splits_samples, splitting
from evenbatch.distributed._only_text import check_only_text
from evenbatch.distributed._order import before_reducing
from evenbatch.distributed._scale import loss_scale_calls
