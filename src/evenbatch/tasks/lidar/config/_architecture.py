"""The `model` part of an mmdet3d config, checked. Where a setting is left out, the default is mmdet3d 1.4's."""

import math
from dataclasses import dataclass, field

from evenbatch._support.reading.text import Fault
from evenbatch.tasks.lidar.config._section import Section

Row = tuple[float, ...]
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
class Norm:
    eps: float
    momentum: float = field(compare=False)
    kind: str = field(compare=False)


@dataclass(frozen=True)
class Encoder:
    values: int  # of a point
    widths: tuple[int, ...]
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
class Anchors:
    ranges: tuple[Row, ...]  # one for each size
    sizes: tuple[Row, ...]
    rotations: Row
    aligned: bool
    on_corners: bool
    direction_offset: float
    direction_limit: float

    def __len__(self) -> int:
        return len(self.sizes) * len(self.rotations)


@dataclass(frozen=True)
class Architecture:
    """All that gives weights their meaning."""

    grid: Grid
    encoder: Encoder
    blocks: tuple[Block, ...]
    norms: tuple[Norm, Norm]  # of the backbone and the neck
    anchors: Anchors
    classes: int

    @property
    def head_shape(self) -> tuple[int, int]:
        return _head_shapes(self.grid, self.blocks)[0]


def architecture_of(model: Section, head: Section) -> Architecture:
    encoder, grid = _encoder(model), _grid(model)
    with model.part("middle_encoder", "PointPillarsScatter") as scatter:
        scatter.choice("in_channels", encoder.widths[-1])
        scatter.choice("output_shape", list(grid.shape[1:]))
    with model.part("backbone", "SECOND") as backbone, model.part("neck", "SECONDFPN") as neck:
        backbone.choice("in_channels", encoder.widths[-1], default=128)
        blocks, norms = _blocks(backbone, neck), (_norm(backbone, "2d"), _norm(neck, "2d"))
    if len(set(shapes := _head_shapes(grid, blocks))) > 1 or not min(shapes[0]):
        raise Fault(f"model.neck.upsample_strides gives maps of {shapes}. Choose strides that make them the same.")
    head.unused("in_channels")
    head.choice("feat_channels", sum(block.neck_width for block in blocks), default=256)
    head.fixed(use_direction_classifier=True)
    with head.part("bbox_coder", "DeltaXYZWLHRBBoxCoder", {}) as coder:
        coder.fixed(code_size=7)
    return Architecture(grid, encoder, blocks, norms, _anchors(head), head.whole("num_classes", most=256))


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


def _encoder(model: Section) -> Encoder:
    with model.part("voxel_encoder", "PillarFeatureNet") as net:
        cell = net.numbers("voxel_size", 3, (0.2, 0.2, 4), least=1e-4)
        bounds = net.numbers("point_cloud_range", 6, (0, -40, -3, 70.4, 40, 1))
        return Encoder(
            values=net.whole("in_channels", 4, least=3, most=64),
            widths=net.wholes("feat_channels", _SOME, 2, _WIDEST, [64]),
            from_mean=net.flag("with_cluster_center", True),
            from_centre=net.flag("with_voxel_center", True),
            distance=net.flag("with_distance", False),
            legacy=net.flag("legacy", True),
            average=net.choice("mode", "max", "avg", default="max") == "avg",
            cell=cell,
            first_centre=tuple(size / 2 + least for size, least in zip(cell, bounds, strict=False)),
            norm=_norm(net, "1d"),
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


def _norm(owner: Section, axes: str) -> Norm:
    with owner.part("norm_cfg", default={"type": f"BN{axes}", "eps": 1e-3, "momentum": 0.01}) as norm:
        kind = norm.choice("type", f"BN{axes}", "BN", "SyncBN", f"naiveSyncBN{axes}")
        norm.fixed(requires_grad=True)
        return Norm(norm.number("eps", 1e-5, 1e-20, 1), norm.number("momentum", 0.1, 0, 1), kind)


def _anchors(head: Section) -> Anchors:
    with head.part("anchor_generator") as made:
        aligned = made.choice("type", "AlignedAnchor3DRangeGenerator", "Anchor3DRangeGenerator").startswith("Aligned")
        made.fixed(scales=[1], custom_values=[])
        made.unused("reshape_out", "size_per_range")
        sizes = made.listed("sizes", made.take("sizes", [[3.9, 1.6, 1.56]]), range(1, 257))
        ranges = made.listed("ranges", made.take("ranges"), range(1, 257))
        ranges = made.listed("ranges", ranges * len(sizes) if len(ranges) == 1 else ranges, len(sizes))
        return Anchors(
            ranges=tuple(made.row("ranges", row, 6) for row in ranges),
            sizes=tuple(made.row("sizes", row, 3, least=1e-4) for row in sizes),
            rotations=made.numbers("rotations", range(1, 33), [0, 1.5707963]),
            aligned=aligned,
            on_corners=aligned and made.flag("align_corner", False),
            direction_offset=head.number("dir_offset", -math.pi / 2),
            direction_limit=head.number("dir_limit_offset", 0),
        )
