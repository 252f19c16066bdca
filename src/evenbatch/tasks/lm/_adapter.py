"""LoRA adapters, through PEFT."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.distributed.tensor import DTensor

from evenbatch._support.extras import require
from evenbatch._support.types import Source
from evenbatch.tasks._pretrained import local_folder
from evenbatch.tasks._weights import ADAPTER, seeded
from evenbatch.training._internal import digest_of, note_weight_files, stored_identity

_BASE = "base"  # the folder, beside an adapter, of a base model that exists nowhere else
_BASE_SAMPLE, _BASE_CONTENT = "base weights", "base content"  # in a run's identity
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # in which PEFT refuses `out_proj`
_READ_BY_MAMBA = ("x_proj", "dt_proj", "out_proj")
_KNOWN_BASE = "_evenbatch_base_identity"


def base_named(source: Source) -> Source | None:
    """The model that the adapter in a folder is for, or None if it holds no adapter."""
    folder = local_folder(source)
    if folder is None or not (folder / ADAPTER).exists():
        return None
    if (folder / _BASE).is_dir():
        return folder / _BASE
    try:
        name = json.loads((folder / ADAPTER).read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        name = None
    if not (name and isinstance(name, str)):
        raise ValueError(f"{folder / ADAPTER} names no model. Set its base_model_name_or_path.")
    return name


def with_stored(base: Any, source: Source, rank: int | None) -> Any:
    folder = local_folder(source) or Path(source)
    try:
        model = _peft().PeftModel.from_pretrained(base, str(folder), is_trainable=True, torch_device="cpu")
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().split("\n")[0].rstrip(".:")
        raise ValueError(f"The adapter in {source} cannot be loaded ({reason}). Check it and its base model.") from None
    if rank not in (None, stored := getattr(model.active_peft_config, "r", None)):
        raise ValueError(f"{source} is an adapter of rank {stored}, not {rank}. Pass that, or pass its base model.")
    _check_base(model, folder)
    note_weight_files(model, sorted(folder.glob("adapter_model.*")))
    return _located(model).eval()


def _check_base(model: Any, run: Path) -> None:
    trained_on = stored_identity(run) or {}
    name = _BASE_CONTENT if _BASE_CONTENT in trained_on else _BASE_SAMPLE
    if trained_on.get(name) is None or base_identity(model).get(name) in (None, trained_on[name]):
        return
    raise ValueError(
        f"The adapter in {run} was trained on other base weights than those that {model.name_or_path} now holds. Put "
        f"them back, or set base_model_name_or_path in {run / ADAPTER} to a copy of them."
    )


def with_new(base: Any, rank: int, seed: int) -> Any:
    """An adapter on every linear layer but the output layer, and those that Mamba reads without calling them."""
    peft = _peft()
    layers = {"target_modules": "all-linear", "exclude_modules": _read_by_mamba(base) or None}
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM", **layers)
    with seeded(seed):
        model = peft.get_peft_model(base, config)
    with seeded(seed):  # PEFT has rounded its draws to the base's type, and the adapter should not depend on that
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.reset_lora_parameters(model.active_adapter, True)
    return _located(model).eval()


def _read_by_mamba(base: Any) -> list[str]:
    """Its kernels take these layers' weights, so an adapter on them would be passed over."""
    if base.config.model_type not in _MAMBAS:
        return []
    mixers = {name: held for name, held in base.named_modules() if hasattr(held, "A_log") and hasattr(held, "D")}
    return [f"{name}.{part}" for name, mixer in mixers.items() for part in _READ_BY_MAMBA if hasattr(mixer, part)]


def base_identity(model: Any) -> dict[str, str | None]:
    """Checkpoints and adapters leave the frozen weights out, so a run is tied to their content.

    They are hashed as bfloat16, which is the same whether they were loaded in that or in float32. Weights in any other
    type may have been rounded on the way, so they have only the hash of a sample, which serves to resume.
    """
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    if not hasattr(model, "peft_config") or any(isinstance(weight, DTensor) or weight.is_meta for weight in frozen):
        return {}
    if _KNOWN_BASE not in vars(model):
        sample = digest_of(weight.flatten()[:64].to(torch.bfloat16).tolist() for weight in frozen)
        content = None
        if all(weight.dtype in (torch.float32, torch.bfloat16) for weight in frozen):
            with ThreadPoolExecutor(4) as pool:
                content = digest_of(pool.map(_checksum, frozen))
        vars(model)[_KNOWN_BASE] = {_BASE_SAMPLE: sample, _BASE_CONTENT: content}
    return dict(vars(model)[_KNOWN_BASE])


def _checksum(weight: torch.Tensor) -> str:
    digest = hashlib.sha256()
    for chunk in weight.detach().flatten().split(1 << 22):
        digest.update(chunk.to("cpu", torch.bfloat16).view(torch.int16).numpy().data)
    return digest.hexdigest()


def save_unnamed_base(model: Any, folder: Path) -> None:
    if hasattr(model, "peft_config") and not model.name_or_path:
        base = model.get_base_model()
        stored = base.state_dict()
        weights = {name.replace(".base_layer", ""): stored[name] for name in stored if "lora_" not in name}
        base.save_pretrained(folder / _BASE, state_dict=weights)


def _located(model: Any) -> Any:
    """The adapter must find its base from any working directory."""
    if model.name_or_path and (folder := local_folder(model.name_or_path)):
        model.active_peft_config.base_model_name_or_path = str(folder.resolve())
    return model


def _peft() -> Any:
    require("lm", "peft")
    import peft

    return peft
