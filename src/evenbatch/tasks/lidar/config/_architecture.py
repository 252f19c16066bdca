"""The `model` part of an mmdet3d config, checked. Where a setting is left out, the default is mmdet3d 1.4's."""

import math
from dataclasses import dataclass, field

from evenbatch._support.reading.text import Fault
from evenbatch.tasks.lidar.config._heads import Anchors, Centres, anchors_of, centres_of
from evenbatch.tasks.lidar.config._norm import Norm, norm_of
from evenbatch.tasks.lidar.config._section import NEEDED, Row, Section

_WIDEST, _MOST_CELLS, _SOME = 2048, 1 << 23, range(1, 9)


@dataclass(frozen=True)
class Grid:
    bounds: Row  # the least x, y and z, then the greatest
    cell: Row
    places: int  # for points, in a pillar
    most_pillars: tuple[int, ...] = field(compare=False)  # in training, and otherwise

    @property
    def shape(self) -> tuple[int, ...]:
        """The cells along z, y and x."""
        return tuple(round((self.bounds[axis + 3] - self.bounds[axis]) / self.cell[axis]) for axis in (2, 1, 0))


@dataclass(frozen=True)
class Encoder:
    layers: str  # their name in a checkpoint
    values: int  # of a point
    widths: tuple[int, ...]  # of each layer's output. The next layer gets it beside its pillar's maximum
    from_mean: bool
    from_centre: bool
    distance: bool
    legacy: bool
    average: bool
    cell: Row
    first_centre: Row
    norm: Norm


@dataclass(frozen=True)
class Block:
    """Convolutions of the backbone, and the layer of the neck that brings their output to the head's grid."""

    width: int
    layers: int  # after the first
    stride: int
    neck_width: int
    up: int  # the stride of a transposed convolution, or 0 if the neck has a plain one
    down: int  # the stride of that plain one


@dataclass(frozen=True)
class Architecture:
    """All that gives weights their meaning."""

    prefix: str  # of the names of its parts: "pts_" in the detectors that could have a camera branch
    grid: Grid
    encoder: Encoder
    blocks: tuple[Block, ...]
    norms: tuple[Norm, Norm]  # of the backbone and the neck
    head: Anchors | Centres

    @property
    def anchors(self) -> Anchors:
        assert isinstance(self.head, Anchors)
        return self.head

    @property
    def trainable(self) -> bool:
        return not self.prefix and self.head.values == 7

    @property
    def ground(self) -> float | None:
        """The z on which the lowest anchors stand, if there are any."""
        return min(bounds[2] for bounds in self.head.ranges) if isinstance(self.head, Anchors) else None

    @property
    def head_shape(self) -> tuple[int, int]:
        return _head_shapes(self.grid, self.blocks)[0]


def architecture_of(model: Section, head: Section, coder: Section, prefix: str) -> Architecture:
    encoder, grid = _encoder(model.part(f"{prefix}voxel_encoder")), _grid(model)
    with model.part(f"{prefix}middle_encoder", "PointPillarsScatter") as scatter:
        scatter.choice("in_channels", encoder.widths[-1])
        scatter.choice("output_shape", list(grid.shape[1:]))
    with model.part(f"{prefix}backbone", "SECOND") as backbone, model.part(f"{prefix}neck", "SECONDFPN") as neck:
        backbone.choice("in_channels", encoder.widths[-1], default=128)
        blocks, norms = _blocks(backbone, neck), (norm_of(backbone, "2d"), norm_of(neck, "2d"))
    if len(set(shapes := _head_shapes(grid, blocks))) > 1 or not min(shapes[0]):
        raise Fault(f"{neck.name}.upsample_strides gives maps of {shapes}. Choose strides that make them the same.")
    kind = head.choice("type", "Anchor3DHead", *["CenterHead"] * bool(prefix), default="Anchor3DHead")
    read = anchors_of if kind == "Anchor3DHead" else centres_of
    width = sum(block.neck_width for block in blocks)
    return Architecture(prefix, grid, encoder, blocks, norms, read(head, coder, width))


def _grid(model: Section) -> Grid:
    with model.part("data_preprocessor", "Det3DDataPreprocessor") as before, before.part("voxel_layer") as layer:
        before.choice("voxel", True)
        before.fixed(voxel_type="hard", batch_first=True)
        layer.unused("deterministic")  # it always is
        most = layer.take("max_voxels", 20_000)
        most = layer.listed("max_voxels", most, 2) if isinstance(most, list | tuple) else [most, most]
        grid = Grid(
            layer.numbers("point_cloud_range", 6),
            layer.numbers("voxel_size", 3, least=1e-4),
            layer.whole("max_num_points", most=1024),
            tuple(int(layer.checked("max_voxels", count, 1, 1 << 24, whole=True)) for count in most),
        )
    if grid.shape[0] != 1 or min(grid.shape) < 1 or math.prod(grid.shape) > _MOST_CELLS:
        wanted = f"one that cuts point_cloud_range into one layer of up to {_MOST_CELLS:,} pillars, not {grid.shape}"
        raise layer.wrong("voxel_size", list(grid.cell), wanted)
    return grid


def _encoder(net: Section) -> Encoder:
    """The two kinds differ only in their defaults, their weights' names, and how they count a layer's width."""
    with net:
        hard = net.choice("type", "PillarFeatureNet", "HardVFE", default="PillarFeatureNet") == "HardVFE"
        net.fixed(**{"return_point_feats": False} if hard else {})
        cell = net.numbers("voxel_size", 3, (0.2, 0.2, 4), least=1e-4)
        bounds = net.numbers("point_cloud_range", 6, (0, -40, -3, 70.4, 40, 1))
        *inner, last = net.wholes("feat_channels", _SOME, 2, _WIDEST, NEEDED if hard else [64])
        return Encoder(
            layers="vfe_layers" if hard else "pfn_layers",
            values=net.whole("in_channels", 4, least=3, most=64),
            widths=(*(width if hard else width // 2 for width in inner), last),
            from_mean=net.flag("with_cluster_center", not hard),
            from_centre=net.flag("with_voxel_center", not hard),
            distance=net.flag("with_distance", False),
            legacy=not hard and net.flag("legacy", True),
            average=net.choice("mode", "max", "avg", default="max") == "avg" and not hard,  # HardVFE never reads it
            cell=cell,
            first_centre=tuple(size / 2 + least for size, least in zip(cell, bounds, strict=False)),
            norm=norm_of(net, "1d"),
        )


def _blocks(backbone: Section, neck: Section) -> tuple[Block, ...]:
    widths = backbone.wholes("out_channels", _SOME, 1, _WIDEST, [128, 128, 256])
    count, plain = len(widths), neck.flag("use_conv_for_no_stride", False)
    neck.choice("in_channels", list(widths), default=[128, 128, 256])
    for owner, key, kind in (
        (backbone, "conv_cfg", "Conv2d"),
        (neck, "conv_cfg", "Conv2d"),
        (neck, "upsample_cfg", "deconv"),
    ):
        with owner.part(key, kind, {"bias": False}) as layer:
            layer.choice("bias", False, default=True)
    scales = neck.numbers("upsample_strides", count, [1, 2, 4], least=1 / 32)
    if any(scale > 32 or (scale > 1 and not scale.is_integer()) for scale in scales):
        raise neck.wrong("upsample_strides", list(scales), "whole numbers up to 32, or their inverses")
    return tuple(
        Block(width, layers, stride, neck_width, *((0, round(1 / up)) if up < 1 or up == plain else (int(up), 1)))
        for width, layers, stride, neck_width, up in zip(
            widths,
            backbone.wholes("layer_nums", count, 0, 64, [3, 5, 5]),
            backbone.wholes("layer_strides", count, 1, 32, [2, 2, 2]),
            neck.wholes("out_channels", count, 1, _WIDEST, [256, 256, 256]),
            scales,
            strict=True,
        )
    )


def _head_shapes(grid: Grid, blocks: tuple[Block, ...]) -> list[tuple[int, int]]:
    shapes, (_, rows, columns) = [], grid.shape
    for block in blocks:
        rows, columns = -(-rows // block.stride), -(-columns // block.stride)
        shapes.append((rows * (block.up or 1) // block.down, columns * (block.up or 1) // block.down))
    return shapes
