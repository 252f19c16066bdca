"""Work that spans ranks."""

from evenbatch._support.extras import require

require("train", "torch")

from evenbatch.distributed._balanced import Balanced
from evenbatch.distributed._context_parallel import context_parallel
from evenbatch.distributed._scale import loss_scale

__all__ = ["Balanced", "context_parallel", "loss_scale"]
