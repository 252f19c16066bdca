"""Make a PyTorch model, with the weights of a checkpoint or a run, and store one in a run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from evenbatch._support.reading.text import opened, text_of
from evenbatch.tasks._weights import check_finished, seeded
from evenbatch.tasks.lidar.config._internal import Config, Units, stored_config, stored_text
from evenbatch.tasks.lidar.model._internal import PointPillars, load_weights
from evenbatch.training._internal import note_weight_files, stored_identity

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


def model_of(config: Config, source: Path | None, stored: Config | None, seed: int, to_train: bool) -> PointPillars:
    """`stored` is the config that the source brings. With no source, the weights are random."""
    with seeded(seed):
        model = PointPillars(config)
    if source is not None:
        weights = source / _WEIGHTS if source.is_dir() else source
        load_weights(model, weights, stored, to_train)
        note_weight_files(model, [weights])
        model._source = source.resolve().name
    return model.eval()


def config_of(source: Path, needed: bool) -> Config | None:
    """The config that a run or its weights bring. Where one is `needed`, a file with a run's name must be a run's."""
    if source.is_dir():
        return _config_in(source)
    return _config_in(source.parent) if needed and source.name == _WEIGHTS else config_beside(source)


def config_beside(weights: Path) -> Config | None:
    """That of the run whose weights these are, if they are a run's."""
    path = weights.with_name(_CONFIG)
    is_run = weights.name == _WEIGHTS and path.is_file() and b'"evenbatch_format"' in path.read_bytes()
    return _config_in(weights.parent) if is_run else None


def units_in(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Those with which a run was begun, as `load`'s arguments."""
    scales = {f"{name}_scale": factor for name, factor in identity.get("scales", {}).items()}
    return scales | {"z_shift": identity.get("z_shift", 0)} if identity else {}


def store(model: PointPillars, folder: Path) -> None:
    save_file(model.state_dict(), folder / _WEIGHTS)
    (folder / _CONFIG).write_text(stored_text(model.config, model._sensor), encoding="utf-8")


def _config_in(folder: Path) -> Config:
    check_finished(folder)
    if not (folder / _CONFIG).exists():
        raise ValueError(f"{folder} is not a run. Pass a checkpoint's file, with --config.")
    with opened(folder / _CONFIG) as stream:
        config = stored_config(text_of(stream).read(), str(folder / _CONFIG))
    if config._reading.units == Units():  # before format 3, only the run's settings had them
        config = replace(
            config, _reading=replace(config._reading, units=Units(**units_in(stored_identity(folder) or {})))
        )
    return replace(config, _files=((folder / _CONFIG).absolute(),))
