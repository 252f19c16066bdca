"""A batch's pillars as tensors: one flat run of points, or padded as mmdet3d has them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenbatch.tasks.lidar.config._internal import Config
from evenbatch.tasks.lidar.data._internal import Points, Sorted, sort, voxels_of


class Pillars(NamedTuple):
    """The pillars of one scan or of several."""

    points: Tensor  # (points, values)
    owners: Tensor  # each point's pillar
    counts: Tensor  # each pillar's points
    coors: Tensor  # each pillar's scan, z, y and x
    scans: int = 1


def pillars_of(scans: Sequence[Points], config: Config, training: bool = False) -> Pillars:
    return joined([(points, sort(points, config, training)) for points in scans])


def joined(scans: Sequence[tuple[Points, Sorted]]) -> Pillars:
    starts = np.cumsum([0, *(len(found.counts) for _, found in scans)])
    coors = np.concatenate([found.coors for _, found in scans])
    coors[:, 0] = np.repeat(np.arange(len(scans)), np.diff(starts))
    return Pillars(
        torch.from_numpy(np.concatenate([points.take(found.kept, axis=0) for points, found in scans])),
        torch.from_numpy(
            np.concatenate([found.owners + start for (_, found), start in zip(scans, starts, strict=False)])
        ),
        torch.from_numpy(np.concatenate([found.counts for _, found in scans])),
        torch.from_numpy(coors),
        len(scans),
    )


def padded(pillars: Pillars, config: Config) -> tuple[Tensor, Tensor, Tensor]:
    """mmdet3d's `voxels`, `num_points` and `coors`, on the CPU. A pillar's empty places are zeros."""
    points, owners, counts, coors = (part.cpu().numpy() for part in pillars[:4])
    in_order = Sorted(np.arange(len(points), dtype=np.int32), owners.astype(np.int32), counts, coors, 0)
    voxels = voxels_of(points, in_order, config._architecture.grid.places)
    return torch.from_numpy(voxels), torch.from_numpy(counts), torch.from_numpy(coors)


def unpadded(voxels: Tensor, counts: Tensor, coors: Tensor, scans: int) -> Pillars:
    owners, places = (torch.arange(voxels.shape[1], device=counts.device) < counts[:, None]).nonzero(as_tuple=True)
    return Pillars(voxels[owners, places], owners, counts, coors, scans)


def scans_in(coors: Tensor) -> int:
    """How many scans an exported file's inputs hold. With no pillars, it is one empty scan."""
    return int(coors[:, 0].max()) + 1 if len(coors) else 1
