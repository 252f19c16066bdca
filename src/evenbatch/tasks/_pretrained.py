"""Load transformers models from a hub name, a folder or a run, and say what is wrong when that fails."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from evenbatch._support.types import Layout, Source
from evenbatch.tasks._weights import check_finished, seeded
from evenbatch.tensors import padding_free
from evenbatch.tensors._internal import is_installed
from evenbatch.training._internal import SETTINGS

_log = logging.getLogger("evenbatch")


def load(kind: Any, source: Source, **options: Any) -> Any:
    """`kind.from_pretrained`, with no code from the model's folder. A file stands for the folder that holds it."""
    if folder := local_folder(source):
        check_finished(folder)
    try:
        return kind.from_pretrained(folder or str(source), trust_remote_code=False, **options)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().split("\n")[0].rstrip(".")
        raise ValueError(f"{source} cannot be loaded ({reason}). Pass a hub name, a model's folder or a run.") from None


def load_model(kind: Any, source: Source, seed: int, **options: Any) -> tuple[Any, list[str]]:
    """Return the model and the weights that its checkpoint lacks, drawn from `seed`. It is float32 by default."""
    # On a GPU, transformers would otherwise download and run kernels from the hub, and fail where it cannot reach it.
    defaults = {"dtype": torch.float32, "use_kernels": False}
    with seeded(seed):
        model, info = load(kind, source, output_loading_info=True, **defaults | options)
    missing = sorted(name.removeprefix(f"{model.base_model_prefix}.") for name in info["missing_keys"])
    if used := [name for name in missing if not name.startswith(("masked_spec_embed", "pooler."))]:
        _log.warning("%s lacks %d weights, such as %s. They are random until trained.", source, len(used), used[0])
    return model, missing


def load_tokenizer(source: Source) -> Any:
    """Return None for a folder with no tokenizer, of which transformers would make an empty one."""
    folder = local_folder(source)
    if folder and not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model", SETTINGS)):
        return None
    return load(transformers.AutoTokenizer, source)


def local_folder(source: Source) -> Path | None:
    path = Path(source)
    return path if path.is_dir() else path.parent if path.is_file() else None


def short_name(model: Any) -> str:
    """The last part of the name that a model was loaded by, which survives a move of its folder."""
    name = str(model.name_or_path)
    return (Path(name).resolve() if name and Path(name).exists() else Path(name)).name or "unnamed"


def layout_for(model: Any) -> Layout:
    """Make the model padding-free and pack its batches, or else pad them."""
    try:
        if not is_installed(model):
            padding_free(model)
    except ValueError as refusal:
        _log.warning(
            "Batches will be padded, as %s cannot run padding-free: %s", type(model).__name__, refusal.__cause__
        )
        return "padded"
    return "packed"
