"""What a config says of training a model: its losses, and how anchors are matched with labels."""

from dataclasses import dataclass

from evenbatch.tasks.lidar.config._heads import Anchors, Centres
from evenbatch.tasks.lidar.config._section import Section


@dataclass(frozen=True)
class Matcher:
    """How overlap with a labelled box makes an anchor positive or negative."""

    positive: float
    negative: float
    least_best: float


@dataclass(frozen=True)
class Objective:
    matchers: tuple[Matcher, ...]  # one for all anchors, or one for each size. With none, the config cannot train
    by_class: bool  # size i is matched with class i alone
    gamma: float
    alpha: float
    beta: float
    weights: tuple[float, float, float]  # of the class, box and direction losses
    code_weights: tuple[float, ...]
    by_sine: bool


def no_objective(model: Section, head: Section, settings: Anchors | Centres) -> Objective:
    """For a model that is only run here. Of all these settings, only the kind of its scores bears on that."""
    if isinstance(settings, Anchors):
        head.part("loss_cls").choice("use_sigmoid", True)
    model.unused("train_cfg")
    head.unused("loss_cls", "loss_bbox", "loss_dir", "assigner_per_size", "assign_per_class", "diff_rad_by_sin")
    return Objective((), False, 0, 0, 0, (0, 0, 0), (), False)


def objective_of(model: Section, head: Section, anchors: Anchors) -> Objective:
    head.fixed(assigner_per_size=False)
    with (
        model.part("train_cfg", default={}) as train,
        head.part("loss_cls", "FocalLoss") as focal,
        head.part("loss_bbox", "SmoothL1Loss", {"beta": 1 / 9, "loss_weight": 2}) as box,
        head.part("loss_dir", "CrossEntropyLoss", {"loss_weight": 0.2}) as direction,
    ):
        focal.choice("use_sigmoid", True)
        direction.fixed(use_sigmoid=False)
        for loss in (focal, box, direction):
            loss.fixed(reduction="mean")
        train.fixed(pos_weight=-1)
        train.unused("allowed_border", "debug")
        assigners = train.take("assigner", [])
        several = isinstance(assigners, list | tuple) and len(assigners) > 0
        if several:
            train.listed("assigner", assigners, len(anchors.sizes))
        return Objective(
            matchers=tuple(map(_matcher, assigners if several or not assigners else [assigners])),
            by_class=head.flag("assign_per_class", False) and several,
            gamma=focal.number("gamma", 2, 0, 100),
            alpha=focal.number("alpha", 0.25, 0, 1),
            beta=box.number("beta", 1, 0),
            weights=(_weight(focal), _weight(box), _weight(direction)),
            code_weights=train.numbers("code_weight", 7, [1] * 7, least=0),
            by_sine=head.flag("diff_rad_by_sin", True),
        )


def _weight(loss: Section) -> float:
    return loss.number("loss_weight", 1, 0)


def _matcher(values: object) -> Matcher:
    with Section("model.train_cfg.assigner", values) as assigner:
        assigner.choice("type", "Max3DIoUAssigner", "MaxIoUAssigner")
        with assigner.part("iou_calculator", "BboxOverlapsNearest3D") as overlap:
            overlap.fixed(coordinate="lidar")
        assigner.fixed(ignore_iof_thr=-1, gt_max_assign_all=True, match_low_quality=True)
        return Matcher(
            assigner.number("pos_iou_thr", least=1e-6, most=1),
            assigner.number("neg_iou_thr", least=1e-6, most=1),
            assigner.number("min_pos_iou", 0, 0, 1),
        )
