"""The model that `lidar train` starts from, for a new run or for one that has begun."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evenbatch.tasks.lidar._checkpoints import config_of, units_in
from evenbatch.tasks.lidar._load import load
from evenbatch.tasks.lidar._task import config_digest, trainable
from evenbatch.tasks.lidar.config._internal import read_config
from evenbatch.tasks.lidar.folders._internal import Frame, have_kittis_classes
from evenbatch.tasks.lidar.model._internal import RANDOM, PointPillars
from evenbatch.training._internal import stored_identity


def load_to_train(
    source: Path | None,
    config: Path | None,
    run: Path,
    frames: Sequence[Frame],
    *,
    from_labels: bool | None,
    point_range: Sequence[float] | None,
    seed: int,
    units: Mapping[str, Any],
) -> PointPillars:
    """If `run` has begun, its scans are read as before, where nothing else is stated.

    By default the config comes `from_labels` unless one is given or brought, or the built-in one is the one for them.
    """
    given, identity = None if config is None else read_config(config), stored_identity(run) or {}
    if given is not None and identity.get("model") == RANDOM and "labels" not in identity:
        given = replace(given, _load_from=None)  # early releases began with random weights whatever it said
    if from_labels is None:
        has_config = given is not None or (source is not None and config_of(source, needed=False) is not None)
        from_labels = not has_config and (point_range is not None or not _suits_built_in(frames, identity))
    stated = frozenset() if given is None else given._reading.units.stated
    kept = {name: value for name, value in units_in(identity).items() if name not in stated}
    labelled, units = frames if from_labels else None, kept | dict(units)
    return trainable(load(source, given, seed=seed, to_train=True, frames=labelled, point_range=point_range, **units))


def _suits_built_in(frames: Sequence[Frame], identity: Mapping[str, Any]) -> bool:
    return identity.get("config") == config_digest(read_config()) or have_kittis_classes(frames)
