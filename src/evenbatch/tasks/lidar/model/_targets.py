"""Match anchors with labelled boxes, and give the loss, both by mmdet3d's rules."""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss, softplus

from evenbatch._support.types import Floats, Ints
from evenbatch.tasks.lidar.config._internal import Architecture, Config, Matcher, Objective
from evenbatch.tasks.lidar.data._internal import wrapped
from evenbatch.tasks.lidar.decoding._internal import Head, anchors_at, centres, encode

_TIE, _TRIED, _FEWEST_MISSED = 1e-7, 200, 4


class Targets(NamedTuple):
    """One scan's. An anchor that is neither positive nor ignored is negative."""

    positive: Tensor
    classes: Tensor
    codes: Tensor
    directions: Tensor
    ignored: Tensor


def targets_of(boxes: Floats, classes: Ints, config: Config) -> Targets:
    plan, objective, anchors = config._architecture, config._objective, config._architecture.anchors
    sizes, parts = range(len(anchors.sizes)), []
    for number, matcher in enumerate(objective.matchers):
        own = np.flatnonzero(classes == number) if objective.by_class else np.arange(len(boxes))
        group = sizes if len(objective.matchers) == 1 else sizes[number : number + 1]
        positive, matches, ignored = _matched([_overlaps(boxes[box], group, plan) for box in own], matcher)
        parts.append((positive, own[matches], ignored))
    positive, matches, ignored = map(np.concatenate, zip(*parts, strict=True))
    codes = encode(anchors_at(anchors, plan.head_shape, positive), boxes[matches]).astype(np.float32)
    turns = wrapped(boxes[matches, 6] - anchors.direction_offset, anchors.direction_limit, math.tau)
    directions = (turns >= math.pi).astype(np.int64)
    return Targets(*map(torch.from_numpy, (positive, classes[matches], codes, directions, ignored)))


def loss_of(head: Head[Tensor], targets: Targets, objective: Objective) -> Tensor:
    """The focal, box and direction losses, summed over the anchors."""
    logits, alpha, gamma = head.logits.float(), objective.alpha, objective.gamma
    negative = torch.ones_like(logits)
    negative[targets.ignored] = negative[targets.positive, targets.classes] = 0
    hits = logits[targets.positive, targets.classes]
    focal = (1 - alpha) * (_focal(logits, gamma) * negative).sum() + alpha * _focal(-hits, gamma).sum()

    codes, directions = (part.float() for part in head.at(targets.positive))
    errors = codes - targets.codes
    if objective.by_sine:
        errors = torch.cat([errors[:, :6], errors[:, 6:].sin()], dim=1)
    each = smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=objective.beta)
    box = (each * each.new_tensor(objective.code_weights)).sum()
    direction = cross_entropy(directions, targets.directions, reduction="sum")
    return objective.weights[0] * focal + objective.weights[1] * box + objective.weights[2] * direction


def _focal(logits: Tensor, gamma: float) -> Tensor:
    """For a class that is absent."""
    return softplus(logits) * logits.sigmoid() ** gamma


def _overlaps(box: Floats, sizes: range, plan: Architecture) -> tuple[Ints, Floats]:
    """The anchors that touch a box, and their IoU with it, with each turned to the nearest axis.

    Such an overlap is one along x times one along y, so only the rows and columns near the box are visited.
    """
    anchors, (rows, columns), own = plan.anchors, plan.head_shape, _extent(box[3], box[4], box[6])
    middles, numbers, overlaps = (centres(anchors, 0, columns), centres(anchors, 1, rows)), [], []
    for size in sizes:
        for turn, rotation in enumerate(anchors.rotations):
            other = _extent(anchors.sizes[size][0], anchors.sizes[size][1], rotation)
            along, across = (
                np.minimum(
                    (own[axis] + other[axis]) / 2 - abs(middles[axis][size] - box[axis]), min(own[axis], other[axis])
                )
                for axis in (0, 1)
            )
            column, row = np.flatnonzero(along > 0), np.flatnonzero(across > 0)
            shared, cells = np.outer(across[row], along[column]).ravel(), np.add.outer(row * columns, column).ravel()
            numbers.append(cells * len(anchors) + size * len(anchors.rotations) + turn)
            overlaps.append(shared / (math.prod(own) + math.prod(other) - shared))
    return np.concatenate(numbers), np.concatenate(overlaps)


def _extent(length: float, width: float, turn: float) -> tuple[float, float]:
    return (width, length) if abs(math.sin(turn)) > abs(math.cos(turn)) else (length, width)


def _matched(touched: list[tuple[Ints, Floats]], matcher: Matcher) -> tuple[Ints, Ints, Ints]:
    """The positive anchors, their boxes, and the ignored anchors. Each box also claims the anchors that fit it best."""
    near = np.unique(np.concatenate([np.zeros(0, np.int64), *(numbers for numbers, _ in touched)]))
    best, owners, claims = np.zeros(len(near)), np.zeros(len(near), np.int64), np.full(len(near), -1)
    for box, (numbers, overlaps) in enumerate(touched):
        places = np.searchsorted(near, numbers)
        better = overlaps > best[places]
        best[places[better]], owners[places[better]] = overlaps[better], box
        if (top := overlaps.max(initial=0)) >= matcher.least_best:
            claims[places[overlaps > top - _TIE]] = box
    positive = (best >= matcher.positive) | (claims >= 0)
    return near[positive], np.where(claims >= 0, claims, owners)[positive], near[~positive & (best >= matcher.negative)]


def check_anchors_fit(boxes: Floats, classes: Ints, config: Config) -> None:
    """A label that no anchor matches is never learnt, and the loss falls all the same.

    The config's `min_pos_iou` is there to leave out the odd label, so up to a fifth of a class may go unmatched.
    """
    for number, name in enumerate(config.classes):
        labels = boxes[classes == number]
        tried = labels[:: len(labels) // _TRIED + 1]
        missed = [box for box in tried if not len(targets_of(box[None], np.array([number]), config).positive)]
        if not missed:
            continue
        finding = f"{len(missed) / len(tried):.0%} of the {name} labels match no anchor"
        if len(missed) > len(tried) / 2 or len(missed) > max(len(tried) / 5, _FEWEST_MISSED):
            raise ValueError(
                f"{finding}, so they would not be learnt. Pass --from-labels, or give that class an anchor of their "
                f"size, {np.median(missed, axis=0)[3:6].round(2).tolist()}, in anchor_generator's sizes. Or set its "
                "assigner's min_pos_iou to 0, so that each label takes the anchor that fits it best."
            )
        logging.getLogger("evenbatch").info("%s by the config's min_pos_iou, so they are background.", finding)
