"""Load a model from a checkpoint, a run or an exported file, and store one in a run."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from evenbatch._support.reading.text import opened, text_of
from evenbatch.tasks._weights import check_finished, seeded
from evenbatch.tasks.lidar.config._internal import Config, check_same_model, read_config, stored_config
from evenbatch.tasks.lidar.data._internal import read_checkpoint
from evenbatch.tasks.lidar.model._internal import PointPillars
from evenbatch.tasks.lidar.onnx._internal import Exported, Model, Session

_log = logging.getLogger("evenbatch")
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"

Source = str | os.PathLike[str]


def load(source: Source | None = None, config: Config | Source | None = None, *, seed: int = 0) -> Model:
    """Return a `torch.nn.Module`, ready to detect. Its `config` is the one that it follows.

    Args:
        source: An mmdet3d checkpoint, a `.safetensors` or `.onnx` file, or a run. None gives random weights.
        config: Or its file. A run and an exported file bring their own, and random weights get the built-in one.
        seed: Picks the random weights.
    """
    given = config if config is None or isinstance(config, Config) else read_config(config)
    if source is None:
        with seeded(seed):
            return PointPillars(given or read_config()).eval()
    path = Path(source)
    if not path.exists():
        raise ValueError(f"{path} does not exist. Pass a .pth checkpoint, an .onnx file or a run.")
    if path.suffix.lower() == ".onnx":
        session = Session(path)
        return Exported(session, _agreed(given, session.config, path)).eval()
    weights = path / _WEIGHTS if path.is_dir() else path
    own = _config_in(weights.parent) if path.is_dir() or (path.name == _WEIGHTS and given is None) else None
    with seeded(seed):
        model = PointPillars(_agreed(given, own, path))
    load_weights(model, weights)
    model._source = path.resolve().name
    return model.eval()


def store(model: PointPillars, folder: Path) -> None:
    save_file(model.state_dict(), folder / _WEIGHTS)
    (folder / _CONFIG).write_text(model.config._stored, encoding="utf-8")


def load_weights(model: PointPillars, path: Path) -> None:
    found, wanted = _weights_in(path, model.config), model.state_dict()
    for name in [*wanted, *found]:
        if name in wanted and name not in found and name.endswith("num_batches_tracked"):
            continue
        shapes = [list(tensors[name].shape) if name in tensors else "absent" for tensors in (found, wanted)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{path} does not fit its config: {name} is {shapes[0]} in the file, and {shapes[1]} by the config. "
                "Pass the config that it was trained with."
            )
        if not found[name].isfinite().all():
            raise ValueError(f"{path}: {name} is not finite. Pass a checkpoint from before its training diverged.")
    model.load_state_dict(found, strict=False)


def _agreed(given: Config | None, own: Config | None, path: Path) -> Config:
    if (config := given or own) is None:
        raise ValueError(f"{path} does not bring a config that is safe to read. Pass its config with --config.")
    check_same_model(config, own)
    return config


def _config_in(folder: Path) -> Config:
    check_finished(folder)
    if not (folder / _CONFIG).exists():
        raise ValueError(f"{folder} is not a run. Pass a checkpoint's file, with --config.")
    with opened(folder / _CONFIG) as stream:
        return stored_config(text_of(stream).read(), str(folder / _CONFIG))


def _weights_in(path: Path, config: Config) -> dict[str, Tensor]:
    try:
        stored: Any = load_file(path) if path.suffix.lower() == ".safetensors" else read_checkpoint(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Copy it again.") from None
    weights = _under(stored, "state_dict") or stored
    if not isinstance(weights, Mapping) or not all(isinstance(value, torch.Tensor) for value in weights.values()):
        raise ValueError(f"{path} holds no state_dict of tensors. Pass an mmdet3d checkpoint.")
    classes = _under(stored, "meta", "dataset_meta", "classes") or _under(stored, "meta", "CLASSES")
    if isinstance(classes, list | tuple) and tuple(classes) != config.classes:
        _log.warning("%s was trained on %s. Its boxes get the config's names, %s.", path, classes, config.classes)
    return {str(name).removeprefix("module."): tensor for name, tensor in weights.items()}


def _under(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
