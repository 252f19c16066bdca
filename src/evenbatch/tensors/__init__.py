"""Turn samples into padded or flat tensors, and run models on flat ones."""

from evenbatch._support.extras import require

require("train", "torch")

from evenbatch.tensors._collate import concat, pad
from evenbatch.tensors._log_probs import log_probs
from evenbatch.tensors._padding_free import padding_free, unpad

__all__ = ["concat", "log_probs", "pad", "padding_free", "unpad"]
