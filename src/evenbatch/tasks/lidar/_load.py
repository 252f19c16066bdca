"""Load a model from a checkpoint, a run or an exported file, and store one in a run."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from evenbatch._support.checks import whole
from evenbatch._support.reading.text import opened, text_of
from evenbatch.tasks._weights import check_finished, seeded
from evenbatch.tasks.lidar.config._internal import (
    Config,
    Units,
    check_same_model,
    read_config,
    stored_config,
    stored_text,
)
from evenbatch.tasks.lidar.model._internal import RANDOM, PointPillars, load_weights
from evenbatch.tasks.lidar.onnx._internal import Exported, Model, Session
from evenbatch.training._internal import note_weight_files, stored_identity

_log = logging.getLogger("evenbatch")
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"

Source = str | os.PathLike[str]


def load(
    source: Source | None = None,
    config: Config | Source | None = None,
    *,
    seed: int = 0,
    to_train: bool = False,
    intensity_scale: float | None = None,
    length_scale: float | None = None,
    z_shift: float | None = None,
    max_pillars: int | None = None,
) -> Model:
    """Return a `torch.nn.Module`, ready to detect. Its `config` is the one that it follows.

    Args:
        source: An mmdet3d checkpoint, a `.safetensors` or `.onnx` file, or a run. None gives the weights that the
            config's `load_from` names, or else random ones.
        config: Or its file. A run and an exported file bring their own, and random weights get the built-in one.
        seed: Picks the random weights.
        to_train: The weights are only a start, so the config may have another range, other anchors or other classes.
            A head that no longer fits is made anew.
        intensity_scale: Multiplies the intensities of every scan that is read for this model, such as by 1 / 255.
        length_scale: Multiplies their x, y and z, to give metres. Labels and boxes are always in metres.
        z_shift: Metres to add to their z after that, to bring the ground to where the model expects it. Labels and
            boxes stay in the frame of the scans. A run and an exported file keep these three from their training.
        max_pillars: Drop a scan's pillars past this many in detection, as mmdet3d does past `max_voxels`.
    """
    given = config if config is None or isinstance(config, Config) else read_config(config)
    units = {"intensity_scale": intensity_scale, "length_scale": length_scale, "z_shift": z_shift}
    if source is None and given is not None and given._load_from is not None:
        source = _load_from(given)
    if source is None:
        with seeded(seed):
            return PointPillars(_with_reading(given or read_config(), None, units, max_pillars)).eval()
    if not (path := Path(source)).exists():
        raise ValueError(f"{path} does not exist. Pass a .pth checkpoint, an .onnx file or a run.")
    if path.suffix.lower() == ".onnx":
        session = Session(path)
        config = _agreed(given, session.config, path, to_train=False)
        exported = Exported(session, _with_reading(config, session.config, units, max_pillars), own=session.config)
        exported._files = (path.absolute(),)
        return exported.eval()
    weights = path / _WEIGHTS if path.is_dir() else path
    own = _config_in(weights.parent) if path.is_dir() or (path.name == _WEIGHTS and not given) else config_beside(path)
    with seeded(seed):
        model = PointPillars(_with_reading(_agreed(given, own, path, to_train), own, units, max_pillars))
    load_weights(model, weights, own, to_train)
    note_weight_files(model, [weights])
    model._source = path.resolve().name
    return model.eval()


def config_beside(weights: Path) -> Config | None:
    """That of the run whose weights these are, if they are a run's."""
    path = weights.with_name(_CONFIG)
    is_run = weights.name == _WEIGHTS and path.is_file() and b'"evenbatch_format"' in path.read_bytes()
    return _config_in(weights.parent) if is_run else None


def load_to_train(source: Path | None, config: Path | None, run: Path, seed: int, units: Mapping[str, Any]) -> Model:
    """Load what `run` starts from. If it has begun, its scans are read as before, where nothing else is stated."""
    given, identity = None if config is None else read_config(config), stored_identity(run) or {}
    if given is not None and identity.get("model") == RANDOM and "labels" not in identity:
        given = replace(given, _load_from=None)  # early releases began with random weights whatever it said
    stated = frozenset() if given is None else given._reading.units.stated
    kept = {name: value for name, value in _units_in(identity).items() if name not in stated}
    return load(source, given, seed=seed, to_train=True, **(kept | dict(units)))


def _units_in(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Those with which a run was begun, as `load`'s arguments."""
    scales = {f"{name}_scale": factor for name, factor in identity.get("scales", {}).items()}
    return scales | {"z_shift": identity.get("z_shift", 0)} if identity else {}


def store(model: PointPillars, folder: Path) -> None:
    save_file(model.state_dict(), folder / _WEIGHTS)
    (folder / _CONFIG).write_text(stored_text(model.config, model._sensor), encoding="utf-8")


def _load_from(config: Config) -> Path:
    if "://" in (name := str(config._load_from)):
        raise ValueError(
            f"{config._name}: load_from is {name}, and nothing is downloaded. Download it, and pass the file with "
            "--model. To train from random weights, set load_from to None."
        )
    if not (path := Path(name).expanduser()).exists():
        raise ValueError(
            f"{config._name}: load_from is {name}, which does not exist, as seen from {Path.cwd()}. Correct it, or "
            "pass the file with --model. To train from random weights, set load_from to None."
        )
    _log.info("The weights come from %s, the config's load_from.", path)
    return path


def _with_reading(
    config: Config, own: Config | None, stated: Mapping[str, float | None], max_pillars: int | None
) -> Config:
    """An argument goes before the config's setting, and that before what the model has kept."""
    reading = config._reading
    units = (reading.units if own is None else reading.units.over(own._reading.units)).stating(stated)
    if units.intensity_scale != 1 and not reading.has_intensity:
        raise ValueError(f"{config._name} uses no intensities. Leave --intensity-scale out.")
    most = reading.max_pillars if max_pillars is None else whole("max_pillars", max_pillars, 1)
    return replace(config, _reading=replace(reading, units=units, max_pillars=most))


def _agreed(given: Config | None, own: Config | None, path: Path, to_train: bool) -> Config:
    if (config := given or own) is None:
        raise ValueError(f"{path} does not bring a config that is safe to read. Pass its config with --config.")
    if not to_train:
        check_same_model(config, own)
    return config


def _config_in(folder: Path) -> Config:
    check_finished(folder)
    if not (folder / _CONFIG).exists():
        raise ValueError(f"{folder} is not a run. Pass a checkpoint's file, with --config.")
    with opened(folder / _CONFIG) as stream:
        config = stored_config(text_of(stream).read(), str(folder / _CONFIG))
    if config._reading.units == Units():  # before format 3, only the run's settings had them
        config = replace(
            config, _reading=replace(config._reading, units=Units(**_units_in(stored_identity(folder) or {})))
        )
    return replace(config, _files=((folder / _CONFIG).absolute(),))
