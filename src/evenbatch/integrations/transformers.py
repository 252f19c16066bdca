"""evenbatch for transformers: `attach` for its trainers, and `balance_vision` for its vision-language models."""

from evenbatch._support.extras import require

require("train", "torch", "accelerate", "transformers")

from evenbatch.integrations._trainer import attach
from evenbatch.integrations._vision import balance_vision

__all__ = ["attach", "balance_vision"]
