"""Find the files that a model's weights were read from."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

_NOTED_FILES = "_evenbatch_weight_files"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in the order in which transformers prefers them
_VALUES = 64  # of each tensor, to tell one revision from another


def note_weight_files(model: nn.Module, paths: Iterable[Path]) -> None:
    """Say which files a model's weights were read from, where its `name_or_path` does not."""
    vars(model)[_NOTED_FILES] = [path.resolve() for path in paths]


def noted_files(model: nn.Module) -> list[Path]:
    return [path for part in model.modules() for path in vars(part).get(_NOTED_FILES, ())]


def pretrained_files(model: nn.Module) -> list[Path]:
    """A model does not say which revision it is. So among several, it is the one with most of its values."""
    name = str(getattr(model, "name_or_path", None) or "")
    if not name:
        return []
    folders = [Path(name).resolve()] if Path(name).is_dir() else _cached_revisions(name)
    revisions = [files for folder in folders if (files := _weights_in(folder))]
    if len(revisions) < 2:
        return revisions[0] if revisions else []
    own = _openings(weight for weight in model.parameters() if type(weight) is nn.Parameter and not weight.is_meta)
    return max(revisions, key=lambda files: len(own & _stored_openings(files)))


def _weights_in(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), [])


def _cached_revisions(name: str) -> list[Path]:
    """The main one comes first, and so wins a tie."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    main = ref.read_text() if (ref := repository / "refs" / "main").is_file() else None
    return sorted(repository.glob("snapshots/*"), key=lambda folder: (folder.name != main, folder.name))


def _stored_openings(files: list[Path]) -> set[tuple[float, ...]]:
    from transformers.modeling_utils import load_state_dict

    return {opening for path in files for opening in _openings(load_state_dict(path).values())}


def _openings(tensors: Iterable[Tensor]) -> set[tuple[float, ...]]:
    """Each tensor's first values, rounded so that they are the same in a model that was loaded in bf16."""
    return {tuple(tensor.detach().flatten()[:_VALUES].to(torch.bfloat16).tolist()) for tensor in tensors}
