"""Put a checkpoint's weights into a model, after checking that they mean what its config says."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from evenbatch.tasks.lidar.config._internal import Anchors, Config, check_same_classes
from evenbatch.tasks.lidar.model._network import PointPillars
from evenbatch.tasks.lidar.model._pickles import read_checkpoint

_log = logging.getLogger("evenbatch")
_WIDE_SPREAD = 5  # values from 0 to 1 spread by under 0.5, and ones from 0 to 255 by tens
_TOO_OLD = (
    "Its boxes are in an older convention too, so they would be wrong. Pass one of the v1.0.0_models that mmdet3d "
    "lists beside its configs, or train anew."
)


def load_weights(model: PointPillars, path: Path, own: Config | None = None, to_train: bool = False) -> None:
    """`own` is the config that was stored with them. With `to_train`, a head that does not fit stays as it is."""
    config, wanted, (found, facts) = model.config, model.state_dict(), _read(path)
    _check_age(path, found, facts, model)
    classes = own.classes if own else _under(facts, "dataset_meta", "classes") or _under(facts, "CLASSES")
    classes = tuple(map(str, classes)) if isinstance(classes, list | tuple) else None
    head = {name: tensor for name, tensor in wanted.items() if "bbox_head." in name}
    if to_train and (reason := _misfit(head, found, classes, config)):
        _log.warning("%s %s, so the head is made anew. The other weights are kept.", path, reason)
        found = {name: tensor for name, tensor in found.items() if "bbox_head." not in name} | head
    elif classes is not None:
        check_same_classes(config, classes, path)
    _check_shapes(path, found, wanted)
    model.load_state_dict(found, strict=False)
    model._sensor = (own or config)._sensor
    if model._sensor.intensity == 1 and _has_wide_intensities(model):  # 1 may be only the default
        model._sensor = model._sensor._replace(intensity=255)
    new_anchors = config._from_labels or (own is not None and own._architecture.ground != config._architecture.ground)
    if new_anchors:  # they may suit a new sensor
        model._sensor = model._sensor._replace(ground=None)
    model._files = (path.absolute(), *(own._files if own else ()))


def _read(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        stored: Any = load_file(path) if path.suffix.lower() == ".safetensors" else read_checkpoint(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Copy it again.") from None
    weights = _under(stored, "state_dict") or stored
    if not isinstance(weights, Mapping) or not all(isinstance(value, torch.Tensor) for value in weights.values()):
        raise ValueError(f"{path} holds no state_dict of tensors. Pass an mmdet3d checkpoint.")
    return {str(name).removeprefix("module."): tensor for name, tensor in weights.items()}, _under(stored, "meta")


def _check_age(path: Path, found: Mapping[str, Tensor], facts: Any, model: PointPillars) -> None:
    """mmdet3d 1.0 added the offset in z to a pillar's features, swapped length and width, and reversed the yaw."""
    plan, (name, wanted) = (
        model.config._architecture,
        next(pair for pair in model.named_parameters() if pair[1].ndim == 2),
    )
    if (
        ".pfn_" in name
        and plan.encoder.from_centre
        and name in found
        and found[name].shape[1:] == (wanted.shape[1] - 1,)
    ):
        raise ValueError(
            f"{path} has {wanted.shape[1] - 1} features a point, and the config {wanted.shape[1]}. If the config's "
            f"in_channels is right, it is from before mmdet3d 1.0, which added one. {_TOO_OLD}"
        )
    if isinstance(text := _under(facts, "config"), str) and isinstance(plan.head, Anchors):
        text, sizes = "".join(text.split()), [size for size in plan.head.sizes if size[0] != size[1]]
        ours, swapped = ([f"[{size[at]},{size[1 - at]}," in text for size in sizes] for at in (0, 1))
        if sizes and all(swapped) and not any(ours):
            raise ValueError(f"{path} has anchors of width before length, so is from before mmdet3d 1.0. {_TOO_OLD}")


def _misfit(
    head: Mapping[str, Tensor], found: Mapping[str, Tensor], classes: Sequence[str] | None, config: Config
) -> str:
    if classes is not None and [name.lower() for name in classes] != [name.lower() for name in config.classes]:
        return f"was trained on {classes}, and the config has {config.classes}"
    same = all(name in found and found[name].shape == tensor.shape for name, tensor in head.items())
    return "" if same else "has no head for the config's classes and anchors"


def _check_shapes(path: Path, found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    for name in [*wanted, *found]:
        if name in wanted and name not in found and name.endswith("num_batches_tracked"):
            continue
        shapes = [list(tensors[name].shape) if name in tensors else "absent" for tensors in (found, wanted)]
        if shapes[0] != shapes[1]:
            other = " For other classes, start a run from it: lidar train, or to_train=True." * ("bbox_head." in name)
            raise ValueError(
                f"{path} does not fit its config: {name} is {shapes[0]} in the file, and {shapes[1]} by the config. "
                f"Pass the config that it was trained with.{other}"
            )
        if not found[name].isfinite().all():
            raise ValueError(f"{path}: {name} is not finite. Pass a checkpoint from before its training diverged.")


@torch.no_grad()
def _has_wide_intensities(model: PointPillars) -> bool:
    """A checkpoint does not say what it was trained on, but its first batch norm bounds how far each input spread.

    That tells of the intensity only under `legacy`, where the other inputs are small offsets.
    """
    encoder = model._parts.encoder
    first = encoder.layers[0]
    if not (encoder.settings.legacy and model.config._reading.has_intensity and first.norm.num_batches_tracked):
        return False
    return bool((first.norm.running_var.sqrt() / first.linear.weight[:, 3].abs()).min() > _WIDE_SPREAD)


def _under(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
