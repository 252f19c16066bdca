"""Load a model from a checkpoint, a run or an exported file. Only the last needs no PyTorch."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from evenbatch._support.checks import whole
from evenbatch.tasks.lidar._exported import Exported, Session
from evenbatch.tasks.lidar._extra import require_pytorch
from evenbatch.tasks.lidar.config._internal import Config, check_same_model, read_config
from evenbatch.tasks.lidar.folders._internal import Frame, fitted_config

if TYPE_CHECKING:
    from evenbatch.tasks.lidar.model._internal import PointPillars

_log = logging.getLogger("evenbatch")
CANNOT_TRAIN = "An exported file cannot be trained. Pass the checkpoint or the run that it came from."

Source = str | os.PathLike[str]


def load(
    source: Source | None = None,
    config: Config | Source | None = None,
    *,
    seed: int = 0,
    to_train: bool = False,
    frames: Sequence[Frame] | None = None,
    point_range: Sequence[float] | None = None,
    intensity_scale: float | None = None,
    length_scale: float | None = None,
    z_shift: float | None = None,
    max_pillars: int | None = None,
) -> "PointPillars | Exported":
    """Return a model, ready to detect. Its `config` is the one that it follows.

    It is a `torch.nn.Module`, unless it comes from an `.onnx` file. That one needs no PyTorch.

    Args:
        source: An mmdet3d checkpoint, a `.safetensors` or `.onnx` file, or a run. None gives the weights that the
            config's `load_from` names, or else random ones.
        config: Or its file. A run and an exported file bring their own, and random weights get the built-in one.
            So does a checkpoint, with `to_train`.
        seed: Picks the random weights.
        to_train: The weights are only a start, so the config may have another range, other anchors or other classes.
            A head that no longer fits is made anew.
        frames: With `to_train`, take the classes, the anchors, the range and the grid from these frames' labels. The
            config gives the layers and the rest.
        point_range: With `to_train`, the least x, y and z and then the greatest, in metres in the labels' frame. Four
            numbers leave z as it would be. The range is widened to a whole grid.
        intensity_scale: Multiplies the intensities of every scan that is read for this model, such as by 1 / 255.
        length_scale: Multiplies their x, y and z, to give metres. Labels and boxes are always in metres.
        z_shift: Metres to add to their z after that, to bring the ground to where the model expects it. Labels and
            boxes stay in the frame of the scans. A run and an exported file keep these three from their training.
        max_pillars: Drop a scan's pillars past this many in detection, as mmdet3d does past `max_voxels`.
    """
    given = config if config is None or isinstance(config, Config) else read_config(config)
    units = {"intensity_scale": intensity_scale, "length_scale": length_scale, "z_shift": z_shift}
    if (refitted := frames is not None or point_range is not None) and not to_train:
        raise ValueError("frames and point_range give a model that has to be trained. Pass to_train=True with them.")
    if source is None and given is not None and given._load_from is not None:
        source = _load_from(given)
    if (path := None if source is None else Path(source)) is not None and not path.exists():
        raise ValueError(f"{path} does not exist. Pass a .pth checkpoint, an .onnx file or a run.")
    if path is not None and path.suffix.lower() == ".onnx":
        if refitted:
            raise ValueError(CANNOT_TRAIN)
        session = Session(path)
        config = _with_reading(_agreed(given, session.config, path), session.config, units, max_pillars)
        return Exported(config, session, (session.config or config)._sensor, (path.absolute(),))

    require_pytorch()
    from evenbatch.tasks.lidar._checkpoints import config_of, model_of

    stored = None if path is None else config_of(path, needed=given is None)
    config = _agreed(given, stored, path) if path and not to_train else (given or stored or read_config())
    config = _with_reading(config, stored, units, max_pillars)
    if refitted:
        config = fitted_config(config, frames, point_range)
    return model_of(config, path, stored, seed, to_train)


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
    config: Config, stored: Config | None, stated: Mapping[str, float | None], max_pillars: int | None
) -> Config:
    """An argument goes before the config's setting, and that before what the model has kept."""
    reading = config._reading
    units = (reading.units if stored is None else reading.units.over(stored._reading.units)).stating(stated)
    if units.intensity_scale != 1 and not reading.has_intensity:
        raise ValueError(f"{config._name} uses no intensities. Leave --intensity-scale out.")
    most = reading.max_pillars if max_pillars is None else whole("max_pillars", max_pillars, 1)
    return replace(config, _reading=replace(reading, units=units, max_pillars=most))


def _agreed(given: Config | None, stored: Config | None, path: Path) -> Config:
    if (config := given or stored) is None:
        raise ValueError(f"{path} does not bring a config that is safe to read. Pass its config with --config.")
    check_same_model(config, stored)
    return config
