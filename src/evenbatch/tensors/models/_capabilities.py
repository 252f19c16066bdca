"""What a model can do on a flat row, and what its user has asked for."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

from evenbatch._support.wrappers import unwrapped
from evenbatch.tensors.models._dropout import has_dropout

_log = logging.getLogger("evenbatch")
_GENERATING_HEADS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


class PaddingFreeError(ValueError):
    """A model cannot run on a flat row. `reason` says why, for a caller that has a remedy of its own."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Capabilities:
    """What the probe found."""

    takes_flat_rows: bool = False  # the whole model does, and not only its backbone
    attends_causally: bool = False
    shares_prefixes: bool = False
    mixers: tuple[type, ...] = ()  # the classes of its layers that mix tokens outside attention
    would_share_on_sdpa: bool = False  # all that stops it is the FlashAttention that it was loaded with
    plain_length: float = math.inf  # past it, a token's output depends on its column or on the other rows
    needs_mask_of_ones: bool = False  # given no mask, transformers waits for the device to look for packed samples
    counts_padding: bool = False  # in the positions of a padded call
    needs_token_types: bool = False  # without them, padding changes whether it is causal, as it does in PaliGemma


@dataclass
class Preparation:
    """One for a model and the models inside it, under the attribute `_evenbatch`."""

    capabilities: Capabilities = field(default_factory=Capabilities)
    unpads: bool = False
    wants_to_share: bool = False
    told_how_to_share: bool = False
    splits_samples: bool = False  # `distributed.context_parallel` has wrapped it
    mixers_by_layer: dict[Any, list[Any]] = field(default_factory=dict)
    exact_media: list[frozenset[str]] = field(default_factory=list)  # each set of inputs' names that has been tried
    media_faults: dict[frozenset[str], str] = field(default_factory=dict)

    def tell_how_to_share(self) -> None:
        if self.capabilities.would_share_on_sdpa and not self.told_how_to_share:
            self.told_how_to_share = True
            _log.warning(
                "A prompt will be computed again for each of its answers, because the model was loaded with "
                'FlashAttention. Load it with attn_implementation="sdpa" to compute each prompt once. evenbatch then '
                "calls the FlashAttention kernel that PyTorch has."
            )


def preparation_of(model: Any) -> Preparation | None:
    return model.__dict__.get("_evenbatch")  # PyTorch 2.8 cannot compile vars()


def capabilities_of(model: Any) -> Capabilities:
    """A model that has not been probed is known to have none."""
    return (preparation_of(model) or Preparation()).capabilities


def unpads(model: Any) -> bool:
    return (preparation_of(model) or Preparation()).unpads


def will_share_prefixes(model: Any, training: bool | None = None) -> bool:
    """In its padded calls. By default in the mode that it is in now."""
    preparation = preparation_of(model) or Preparation()
    return preparation.wants_to_share and preparation.capabilities.shares_prefixes and not has_dropout(model, training)


def is_causal(model: Any) -> bool:
    """Whether a model, or a config, predicts each token from those before it in the same row, and so shifts labels.

    The probe knows that for any class. Without it, the class's name says so.
    """
    model = unwrapped(model)
    config = getattr(model, "config", model)
    if getattr(config, "is_encoder_decoder", False):
        return False
    if capabilities_of(model).attends_causally and model.get_output_embeddings() is not None:
        return True
    if names := class_names(model):
        return any(name.endswith(_GENERATING_HEADS) for name in names)
    from transformers.models.auto import modeling_auto as auto

    kind = config.model_type
    return kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def class_names(model: Any) -> list[str]:
    """Of a model and its bases, or of the models that a config was saved from."""
    if hasattr(model, "forward"):
        return [kind.__name__ for kind in type(model).__mro__]
    return list(model.architectures or [])
