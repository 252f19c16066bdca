"""The two kinds of head, and how each picks its boxes. Where a setting is left out, the default is mmdet3d 1.4's.

Either head gives three maps: scores, box values, and two values for each direction. Each cell has `len(head)` boxes.
"""

import math
from dataclasses import dataclass

from evenbatch.tasks.lidar.config._norm import Norm, norm_of
from evenbatch.tasks.lidar.config._section import Row, Section

_MOST_CLASSES, MOST_BOXES = 256, 5000
_BRANCHES = {"reg": 2, "height": 1, "dim": 3, "vel": 2, "rot": 2}  # and their outputs, in an exported file's order


@dataclass(frozen=True)
class Anchors:
    """`Anchor3DHead`. Each cell has a box for each size and rotation, with a score for each class."""

    ranges: tuple[Row, ...]  # one for each size
    sizes: tuple[Row, ...]
    rotations: Row
    aligned: bool
    on_corners: bool
    direction_offset: float
    direction_limit: float
    classes: int
    values: int  # of a box: 7, or 9 with its velocity

    def __len__(self) -> int:
        return len(self.sizes) * len(self.rotations)

    @property
    def channels(self) -> tuple[int, int, int]:
        return len(self) * self.classes, len(self) * self.values, len(self) * 2


@dataclass(frozen=True)
class Branch:
    name: str
    outputs: int
    layers: int


@dataclass(frozen=True)
class Centres:
    """`CenterHead`. Its classes are in groups, called tasks. Each cell has a box for each task."""

    tasks: tuple[int, ...]  # each one's count of classes
    branches: tuple[Branch, ...]  # those of a task that give its box, with the direction last
    score_layers: int
    widths: tuple[int, int]  # of the shared layer, and inside a branch
    kernel: int
    norms: tuple[Norm, Norm]
    logarithmic: bool  # the outputs are the logarithms of the sizes
    origin: Row
    cell: Row

    def __len__(self) -> int:
        return len(self.tasks)

    @property
    def classes(self) -> int:
        return sum(self.tasks)

    @property
    def values(self) -> int:
        return sum(branch.outputs for branch in self.branches) - 1

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.classes, len(self) * (self.values - 1), len(self) * 2


@dataclass(frozen=True)
class Selection:
    """Which boxes are kept. Under `Centres`, the counts are for each task."""

    candidates: int | None
    least_score: float
    most_overlap: float
    rotated: bool
    most_boxes: int
    # The rest is for `Centres`.
    bounds: tuple[Row, ...] = ()  # a box's centre must be in the first before suppression, and in any other after it
    most_compared: int | None = None
    distances: Row | None = None  # squared, for each task. With them, boxes are suppressed by distance, not overlap


def anchors_of(head: Section, coder: Section, width: int) -> Anchors:
    head.unused("in_channels")
    head.choice("feat_channels", width, default=256)
    head.fixed(use_direction_classifier=True)
    coder.fixed(type="DeltaXYZWLHRBBoxCoder")
    values = int(coder.choice("code_size", 7, 9, default=7))
    with head.part("anchor_generator") as made:
        aligned = made.choice("type", "AlignedAnchor3DRangeGenerator", "Anchor3DRangeGenerator").startswith("Aligned")
        made.fixed(scales=[1])
        made.choice("custom_values", [0] * (values - 7), default=[])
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
            classes=head.whole("num_classes", most=_MOST_CLASSES),
            values=values,
        )


def centres_of(head: Section, coder: Section, width: int) -> Centres:
    head.choice("in_channels", width)
    with head.part("common_heads") as common:
        named = [name for name in _BRANCHES if name != "vel" or name in common.left()]
        branches = tuple(_branch(common, name) for name in named)
    with head.part("separate_head", "SeparateHead", {"final_kernel": 3}) as separate:
        separate.unused("init_bias", "in_channels", "heads", "num_cls")  # CenterHead overwrites the last three
        for owner in (head, separate):
            owner.fixed(bias="auto")
            with owner.part("conv_cfg", "Conv2d", {}):
                pass
        widths = head.whole("share_conv_channel", 64, most=2048), separate.whole("head_conv", 64, most=2048)
        norms = norm_of(head, "2d", 1e-5, 0.1), norm_of(separate, "2d", 1e-5, 0.1)
        kernel = int(separate.choice("final_kernel", 1, 3, 5, default=1))
    coder.choice("type", "CenterPointBBoxCoder")
    coder.choice("code_size", 7 + 2 * ("vel" in named), default=9)
    factor = coder.number("out_size_factor", least=1e-3)
    return Centres(
        tasks=tuple(map(_classes_in, head.listed("tasks", head.take("tasks"), range(1, 65)))),
        branches=branches,
        score_layers=head.whole("num_heatmap_convs", 2, most=8),
        widths=widths,
        kernel=kernel,
        norms=norms,
        logarithmic=head.flag("norm_bbox", True),
        origin=coder.numbers("pc_range", range(2, 7))[:2],
        cell=tuple(factor * size for size in coder.numbers("voxel_size", range(2, 4), least=1e-4)[:2]),
    )


def selection_of(test: Section, coder: Section, settings: Anchors | Centres) -> Selection:
    if isinstance(settings, Anchors):
        test.fixed(min_bbox_size=0)
        test.unused("nms_across_levels")  # there is one level
        return Selection(
            candidates=max(test.whole("nms_pre", -1, least=-1), 0) or None,
            least_score=test.number("score_thr", 0, 0, 1),
            most_overlap=test.number("nms_thr", least=0, most=1),
            rotated=test.flag("use_rotate_nms", True),
            most_boxes=test.whole("max_num", most=MOST_BOXES),
        )
    candidates, bounds = coder.whole("max_num", 100, most=MOST_BOXES), coder.numbers("post_center_range", 6)
    least, most = coder.number("score_threshold", 0, 0, 1), test.whole("post_max_size", most=MOST_BOXES)
    test.unused("max_per_img", "max_pool_nms", "pc_range", "point_cloud_range", "out_size_factor", "voxel_size")
    if test.choice("nms_type", "circle", "rotate") == "circle":
        test.unused("post_center_limit_range", "score_threshold", "pre_max_size", "nms_thr")
        distances = test.numbers("min_radius", range(len(settings), 65), least=0)
        return Selection(candidates, least, 0, False, most, (bounds,), distances=distances)
    test.unused("min_radius")
    least, overlap = (
        max(least, test.number("score_threshold", least=0, most=1)),
        test.number("nms_thr", least=0, most=1),
    )
    after = test.numbers("post_center_limit_range", 6)
    return Selection(candidates, least, overlap, True, most, (bounds, after), test.whole("pre_max_size", MOST_BOXES))


def _branch(common: Section, name: str) -> Branch:
    outputs, layers = common.wholes(name, 2, 1, 8)
    if outputs != _BRANCHES[name]:
        raise common.wrong(name, [outputs, layers], f"[{_BRANCHES[name]}, {layers}]")
    return Branch(name, outputs, layers)


def _classes_in(values: object) -> int:
    with Section("model.pts_bbox_head.tasks", values) as task:
        task.unused("num_class")
        return len(task.listed("class_names", task.take("class_names"), range(1, _MOST_CLASSES + 1)))
