"""Hand a PyTorch model's outputs over to NumPy, which decodes them."""

from typing import Any

import torch
from accelerate.utils import send_to_device
from numpy.typing import NDArray
from torch import Tensor

from evenbatch.tasks.lidar.data._internal import Detections
from evenbatch.tasks.lidar.decoding._internal import Head, detections_of
from evenbatch.tasks.lidar.model._pillars import Pillars


def boxes_in(pillars: Pillars, model: Any) -> list[Detections]:
    """Each scan's, from a module that has a `config` and `_heads`."""
    counts = [pillars.counts[pillars.coors[:, 0] == scan] for scan in range(pillars.scans)]
    heads = model._heads(send_to_device(pillars, next(model.parameters(), torch.empty(0)).device))
    return [
        detections_of(_as_arrays(head), model.config, len(scan_counts), int(scan_counts.sum()))
        for head, scan_counts in zip(heads, counts, strict=True)
    ]


def _as_arrays(head: Head[Tensor]) -> Head[NDArray[Any]]:
    """Of the boxes' values, only those that are asked for leave the device."""

    def at(numbers: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        codes, turns = head.at(torch.as_tensor(numbers, device=head.logits.device))
        return codes.float().numpy(force=True), turns.float().numpy(force=True)

    return Head(head.shape, head.logits.float().numpy(force=True), at)
