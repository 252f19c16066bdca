"""Load transformers models from a hub name, a folder or a run, and say what is wrong when that fails."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.tensor import DTensor

from evenbatch._support.types import Layout, Source
from evenbatch.tasks._weights import check_finished, seeded
from evenbatch.tensors import padding_free
from evenbatch.tensors._internal import PaddingFreeError, takes_flat_rows

_log = logging.getLogger("evenbatch")
_DRAWN = "_evenbatch_drawn_weights"  # on a model: the first values of each weight that its checkpoint lacked
_UNUSED = ("masked_spec_embed", "pooler.")  # no answer depends on these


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
    drawn = {
        name: _first_values(weight).clone()
        for name, weight in model.named_parameters()
        if name in info["missing_keys"] and not name.removeprefix(f"{model.base_model_prefix}.").startswith(_UNUSED)
    }
    if drawn:
        _check_only_the_head_is_new(model, drawn, source)
        vars(model)[_DRAWN] = drawn
        _log.warning("%s lacks %d weights, such as %s. They are random until trained.", source, len(drawn), min(drawn))
    return model, missing


def _check_only_the_head_is_new(model: Any, drawn: Iterable[str], source: Source) -> None:
    """A new head is what fine-tuning is for. New weights below it mean that the checkpoint does not fit its config."""
    lacking = [name for name in drawn if name.startswith(f"{model.base_model_prefix}.")]
    if lacking and model.base_model is not model:
        raise ValueError(
            f"{source} lacks {len(lacking)} weights of its {type(model.base_model).__name__}, such as {lacking[0]}. "
            "Check that its config and its weights belong together. To start those from random values, load it "
            "with transformers, and pass the folder of its save_pretrained."
        )


def check_trained(model: Any) -> None:
    """Refuse a model whose checkpoint lacked weights, such as the task's head, while those are still as drawn."""
    for part in model.modules():
        if not (drawn := vars(part).get(_DRAWN)):
            continue
        weights = dict(part.named_parameters())
        if all(_is_as_drawn(weights.get(name), values) for name, values in drawn.items()):
            raise ValueError(
                f"{part.name_or_path} has no trained weights for a {type(part).__name__}: it lacks {len(drawn)}, such "
                f"as {min(drawn)}, so its results would be random. Pass a model that was trained for this task, or "
                "fine-tune all of this one first, with the train command."
            )


def _is_as_drawn(weight: Tensor | None, values: Tensor) -> bool:
    if weight is None or isinstance(weight, DTensor):  # it was replaced, or sharded for training
        return False
    return torch.equal(_first_values(weight), values.to(weight.dtype))


def _first_values(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:4096].cpu()


def load_tokenizer(source: Source) -> Any:
    """Return None for a folder with no tokenizer, of which transformers would make an empty one."""
    folder = local_folder(source)
    if folder and not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model")):
        check_finished(folder)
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
        if not takes_flat_rows(model):
            padding_free(model)
    except PaddingFreeError as refusal:
        _log.warning("Batches will be padded, as %s cannot run padding-free: %s", type(model).__name__, refusal.reason)
        return "padded"
    return "packed"
