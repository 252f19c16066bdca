"""evenbatch for transformers: `attach` for its trainers, and `balance_vision` for its vision-language models."""

from evenbatch._support.extras import require

require("train", "torch", "accelerate", "transformers")

from evenbatch.integrations.transformers._attach import attach
from evenbatch.integrations.transformers._vision import balance_vision

__all__ = ["attach", "balance_vision"]
