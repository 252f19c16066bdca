"""Load a model from a checkpoint, a run or an exported file, and store one in a run."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from evenbatch._support.reading.text import opened, text_of
from evenbatch.tasks._weights import check_finished, seeded
from evenbatch.tasks.lidar.config._internal import Config, check_same_model, read_config, stored_config, stored_text
from evenbatch.tasks.lidar.model._internal import RANDOM, PointPillars, load_weights
from evenbatch.tasks.lidar.onnx._internal import Exported, Model, Session
from evenbatch.training._internal import stored_identity

_log = logging.getLogger("evenbatch")
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"

Source = str | os.PathLike[str]


def load(
    source: Source | None = None,
    config: Config | Source | None = None,
    *,
    seed: int = 0,
    to_train: bool = False,
    intensity_scale: float = 1,
    length_scale: float = 1,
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
    """
    given = config if config is None or isinstance(config, Config) else read_config(config)
    if source is None and given is not None and given._load_from is not None:
        source, to_train = _load_from(given), True
    if source is None:
        with seeded(seed):
            return PointPillars(_scaled(given or read_config(), intensity_scale, length_scale)).eval()
    if not (path := Path(source)).exists():
        raise ValueError(f"{path} does not exist. Pass a .pth checkpoint, an .onnx file or a run.")
    if path.suffix.lower() == ".onnx":
        session = Session(path)
        config = _scaled(_agreed(given, session.config, path, to_train=False), intensity_scale, length_scale)
        return Exported(session, config, own=session.config).eval()
    weights = path / _WEIGHTS if path.is_dir() else path
    own = _config_in(weights.parent) if path.is_dir() or (path.name == _WEIGHTS and given is None) else None
    with seeded(seed):
        model = PointPillars(_scaled(_agreed(given, own, path, to_train), intensity_scale, length_scale))
    load_weights(model, weights, own, to_train)
    model._source = path.resolve().name
    return model.eval()


def starting_config(source: Path, run: Path) -> Config:
    """Read the config to train `run` with. A run that has begun with random weights needs no others to go on."""
    config = read_config(source)
    if config._load_from is None or (stored_identity(run) or {}).get("model") != RANDOM:
        return config
    _log.warning("%s began with random weights, so load_from is not followed. To follow it, name a new --out.", run)
    return replace(config, _load_from=None)


def store(model: PointPillars, folder: Path) -> None:
    save_file(model.state_dict(), folder / _WEIGHTS)
    (folder / _CONFIG).write_text(stored_text(model.config, model._intensity), encoding="utf-8")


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


def _scaled(config: Config, intensity: float, length: float) -> Config:
    if not (0 <= intensity < math.inf and 0 < length < math.inf):
        raise ValueError(f"intensity_scale is {intensity} and length_scale is {length}. Pass numbers over 0.")
    if intensity != 1 and not config._reading.has_intensity:
        raise ValueError(f"{config._name} uses no intensities. Leave --intensity-scale out.")
    if intensity == length == 1:
        return config
    return replace(config, _reading=replace(config._reading, intensity_scale=intensity, length_scale=length))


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
        return stored_config(text_of(stream).read(), str(folder / _CONFIG))
