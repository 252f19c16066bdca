"""Restore the weights that `Trainer` passes over when it loads a checkpoint.

transformers saves some models under the names of their first release, such as LLaVA, Qwen2-VL and the experts of
Mixtral. `from_pretrained` translates those names. `Trainer` does not, so the model would keep the weights that it had.
"""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from evenbatch._support.wrappers import unwrapped

_log = logging.getLogger("evenbatch")


def load_renamed_weights(trainer: Any, folder: str | Path) -> None:
    """Call it after the trainer's own loading. FSDP and DeepSpeed load files of their own, under today's names."""
    model = unwrapped(trainer.model)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or not isinstance(model, PreTrainedModel):
        return
    if not (renamed := _names_in(Path(folder)) - trainer.model.state_dict().keys()):
        return
    widest = max((weight.dtype for weight in model.parameters() if weight.is_floating_point()), key=_bits_of)
    saved, report = type(model).from_pretrained(folder, dtype=widest, output_loading_info=True)
    missing = set(report["missing_keys"])
    if lacking := (missing & model.state_dict().keys()) - set(model._keys_to_ignore_on_save or ()):
        unknown = renamed & set(report["unexpected_keys"])
        others = f", and has weights that the model does not, such as {min(unknown)}" if unknown else ""
        raise ValueError(
            f"{folder} lacks the model's {min(lacking)}{others}. Resume from a whole checkpoint, and give the trainer "
            "the kind of model that it was saved from."
        )
    weights = {name: weight for name, weight in saved.state_dict().items() if name not in missing}
    model.load_state_dict(weights, strict=False)
    _log.warning(
        "The weights that the trainer reported missing are in %s under older names, and are now loaded.", folder
    )


def _names_in(folder: Path) -> set[str]:
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        with safe_open(folder / SAFE_WEIGHTS_NAME, "pt") as file:
            return set(file.keys())
    if (folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        return set(json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"])
    return set()  # as in an adapter's checkpoint


def _bits_of(dtype: torch.dtype) -> int:
    return torch.finfo(dtype).bits
