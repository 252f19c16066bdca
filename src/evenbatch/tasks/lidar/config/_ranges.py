"""An mmdet3d config states its range and its cell several times. Check that each copy agrees with the voxel layer's.

mmdet3d does not, and a copy that was left behind moves the boxes or drops the points, with no error.
"""

from typing import NoReturn

import numpy as np

from evenbatch._support.reading.text import Fault
from evenbatch.tasks.lidar.config._architecture import Architecture, Grid
from evenbatch.tasks.lidar.config._heads import Anchors, Centres
from evenbatch.tasks.lidar.config._section import Row

CHECK_RANGES_KEY = "evenbatch_check_ranges"
_ROUNDING = 1e-3  # metres
_X_AND_Y = [0, 1, 3, 4]


def check_model_ranges(plan: Architecture) -> None:
    """The encoder measures points from their cell's centre, and the head turns cells back into places."""
    grid, encoder, name = plan.grid, plan.encoder, f"model.{plan.prefix}voxel_encoder"
    if encoder.from_centre:
        if not np.allclose(encoder.cell, grid.cell, rtol=1e-4):
            _refuse(f"{name}.voxel_size", encoder.cell, "voxel_size", grid.cell)
        corner = np.subtract(encoder.first_centre, np.divide(encoder.cell, 2))
        if not np.allclose(corner, grid.bounds[:3], rtol=0, atol=_ROUNDING):
            _refuse(f"the start of {name}.point_cloud_range", tuple(corner), "point_cloud_range", grid.bounds)
    head_cell = np.subtract(grid.bounds[3:5], grid.bounds[:2]) / plan.head_shape[::-1]
    if isinstance(plan.head, Anchors):
        _check_anchors(plan.head, grid, tuple(head_cell), f"model.{plan.prefix}bbox_head.anchor_generator.ranges")
    else:
        _check_centres(plan.head, grid, tuple(head_cell), f"model.{plan.prefix}bbox_head.bbox_coder")


def check_filter(name: str, bounds: Row, grid: Grid, axes: int = 3) -> None:
    """A filter may be wider than the grid, as in mmdet3d's own guide, since the grid drops the rest."""
    cut = np.maximum(np.subtract(bounds[:3], grid.bounds[:3]), np.subtract(grid.bounds[3:], bounds[3:]))
    if (cut[:axes] > min(grid.cell[:2]) + _ROUNDING).any():
        _refuse(f"the point_cloud_range of {name}", bounds, "point_cloud_range", grid.bounds)


def _check_anchors(anchors: Anchors, grid: Grid, head_cell: Row, name: str) -> None:
    """Their range may end at the outer cells' centres, and that of mmdet3d's nuScenes config is 0.8 of a cell short."""
    for bounds in anchors.ranges:
        gaps = np.abs(np.subtract(bounds, grid.bounds))[_X_AND_Y]
        if (gaps > np.tile(head_cell, 2) + _ROUNDING).any():
            _refuse(f"a row of {name}", bounds, "point_cloud_range", grid.bounds)


def _check_centres(centres: Centres, grid: Grid, head_cell: Row, name: str) -> None:
    if not np.allclose(centres.origin, grid.bounds[:2], rtol=0, atol=_ROUNDING):
        _refuse(f"{name}.pc_range", centres.origin, "point_cloud_range", grid.bounds)
    if not np.allclose(centres.cell, head_cell, rtol=1e-2):
        _refuse(f"{name}.voxel_size × out_size_factor", centres.cell, "voxel_size × the network's stride", head_cell)


def _refuse(name: str, values: Row, key: str, wanted: Row) -> NoReturn:
    raise Fault(
        f"{name} is {_listed(values)}, and model.data_preprocessor.voxel_layer.{key} is {_listed(wanted)}. Make them "
        f"agree. If the weights were trained with them as they are, set {CHECK_RANGES_KEY} to False in the config."
    )


def _listed(values: Row) -> str:
    return f"[{', '.join(f'{round(value, 6):g}' for value in values)}]"
