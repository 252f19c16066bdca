"""evenbatch for transformers: `attach` for its trainers, `measure` and `balance_vision` for multimodal models."""

from evenbatch._support.extras import require

require("train", "torch", "accelerate", "transformers")

from evenbatch.integrations.transformers._attach import attach
from evenbatch.integrations.transformers._measure import measure
from evenbatch.integrations.transformers._vision import balance_vision

__all__ = ["attach", "balance_vision", "measure"]
