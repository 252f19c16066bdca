"""Work that spans ranks."""

from evenbatch._support.extras import require

require("train", "torch")

from evenbatch.distributed._balanced import Balanced
from evenbatch.distributed._scale import loss_scale

__all__ = ["Balanced", "loss_scale"]
