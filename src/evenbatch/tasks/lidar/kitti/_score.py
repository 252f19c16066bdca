"""KITTI's average precision, at 40 levels of recall or at 11.

Few pairs of a label and a result overlap enough to match. They are found once, for all frames, and matching at a
threshold of score is then one pass over them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from evenbatch._support.kernels import kernel
from evenbatch._support.types import Flags, Floats, Ints
from evenbatch.tasks.lidar.data._internal import iou, overlaps, shared_lengths
from evenbatch.tasks.lidar.kitti._camera import AHEAD
from evenbatch.tasks.lidar.kitti._files import ALPHA, OCCLUDED, PICTURED, PLACE, SCORE, TRUNCATED, Objects, class_key

_LOOK_ALIKES = {"car": "van", "pedestrian": "person_sitting"}  # finding one is neither right nor wrong
# The height in pixels that a label must exceed, and the most occlusion and truncation that it may have.
_LEVELS = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
_VIEWS, _RECALLS, _LEAST_OVERLAP = ("2d", "bev", "3d"), 40, 0.25
_NO_ALPHA = -10  # in a file that gives no orientations


class _Pairs(NamedTuple):
    """In order of label, and then of result. Both are numbered across the frames."""

    labels: Ints
    results: Ints
    overlaps: Floats


def scored(labels: Sequence[Objects], results: Sequence[Objects], classes: Sequence[str]) -> dict[str, Any]:
    table: dict[str, Any] = {name: {view: {} for view in _VIEWS} for name in classes}
    for name, view, level, _, (precisions, _) in _curves(labels, results, classes, ("strict",)):
        table[name][view][level] = _mean(precisions, "AP40")
    return {"ap40": table, "frames": len(labels)}


def scored_in_full(labels: Sequence[Objects], results: Sequence[Objects], classes: Sequence[str]) -> dict[str, float]:
    """All that mmdet3d's `KittiMetric` returns, under its keys, and the orientation scores that it only prints."""
    found: defaultdict[str, list[float]] = defaultdict(list)
    oriented = all(any((frame.values[:, ALPHA] != _NO_ALPHA).any() for frame in side) for side in (labels, results))
    for name, view, level, rule, (precisions, likenesses) in _curves(labels, results, classes, ("strict", "loose")):
        curves = {view.upper(): precisions} | ({"AOS": likenesses} if oriented and view == "2d" else {})
        for (kind, curve), recalls in product(curves.items(), ("AP11", "AP40")):
            found[f"{name}_{kind}_{recalls}_{level}_{rule}"].append(_mean(curve, recalls))
            if rule == "strict" and len(classes) > 1:
                found[f"Overall_{kind}_{recalls}_{level}"].append(_mean(curve, recalls))
    return {key: float(np.mean(values)) for key, values in found.items()}


def have_2d_boxes(labels: Sequence[Objects], classes: Sequence[str]) -> bool:
    """False if KITTI's rules would mean nothing. Converters with no camera give every label zeros, or one same box."""
    names, values = _joined(labels)
    values = values[np.isin(names, [class_key(name) for name in classes])]
    if not len(values):
        return True
    placeholder = len(np.unique(values[:, PICTURED], axis=0)) == 1 < len(np.unique(values[:, PLACE], axis=0))
    return not placeholder and bool((_heights(values) > _LEVELS["hard"][0]).any())


def least_overlap(name: str, loose: bool) -> float:
    """The IoU that a match must exceed."""
    return ((0.5, 0.25), (0.7, 0.5))[name.lower() == "car"][loose]


def difficulties(values: Floats) -> Ints:
    """For each label, the first level that takes it, from 0 for easy to 2 for hard, or else -1."""
    return np.select([_within(values, level) for level in _LEVELS], range(len(_LEVELS)), -1)


def _within(values: Floats, level: str) -> Flags:
    height, occluded, truncated = _LEVELS[level]
    return (_heights(values) > height) & (values[:, OCCLUDED] <= occluded) & (values[:, TRUNCATED] <= truncated)


def _heights(values: Floats) -> Floats:
    return np.diff(values[:, PICTURED][:, 1::2])[:, 0]


def _mean(curve: Floats, recalls: str) -> float:
    return float(100 * (curve[:0:-1] if recalls == "AP40" else curve[::4]).mean())


def _curves(
    labels: Sequence[Objects], results: Sequence[Objects], classes: Sequence[str], rules: Sequence[str]
) -> Iterator[tuple[str, str, str, str, Floats]]:
    """Each class, view, level and rule of overlap, with its precision and its likeness of orientation by recall."""
    pairs, unlabelled = _overlapping(labels, results)
    (label_names, truth), (result_names, found) = _joined(labels), _joined(results)
    for name, (level, (height, _, _)) in product(classes, _LEVELS.items()):
        key = class_key(name)
        own, small = label_names == key, np.abs(_heights(found)) < height  # of any class, as in KITTI's own code
        related, wanted = own | (label_names == _LOOK_ALIKES.get(key, key)), own & _within(truth, level)
        counted = (result_names == key) & ~small
        for (view, near), rule in product(pairs.items(), rules):
            least = least_overlap(key, rule == "loose" and view != "2d")
            usable = (near.overlaps > least) & related[near.labels] & (counted | small)[near.results]
            near, excused = _Pairs(*(part[usable] for part in near)), (unlabelled > least) & (view == "2d")
            yield name, view, level, rule, _by_recall(near, wanted, counted, excused, truth[:, ALPHA], found)


def _joined(frames: Sequence[Objects]) -> tuple[Any, Floats]:
    names = np.array([class_key(name) for frame in frames for name in frame.names], object)
    return names, np.concatenate([frame.values for frame in frames])


def _overlapping(labels: Sequence[Objects], results: Sequence[Objects]) -> tuple[dict[str, _Pairs], Floats]:
    """Each view's pairs, and the largest share of each result that lies in a region marked DontCare."""
    found: dict[str, list[tuple[Ints, Ints, Floats]]] = {view: [] for view in _VIEWS}
    shares, first_label, first_result = [], 0, 0
    for truth, guess in zip(labels, results, strict=True):
        shared, label_areas, result_areas = _pictured_areas(truth.values, guess.values)
        by_view = overlaps(AHEAD.boxes_of(truth.values), AHEAD.boxes_of(guess.values))
        by_view["2d"] = iou(shared, label_areas, result_areas)
        for view, table in by_view.items():
            label, result = np.nonzero(table > _LEAST_OVERLAP)
            found[view].append((label + first_label, result + first_result, table[label, result]))
        regions = np.array([name.lower() == "dontcare" for name in truth.names], bool)
        shares.append(shared[regions].max(axis=0, initial=0) / np.maximum(result_areas, 1e-30))
        first_label, first_result = first_label + len(truth.names), first_result + len(guess.names)
    pairs = {view: _Pairs(*map(np.concatenate, zip(*parts, strict=True))) for view, parts in found.items()}
    return pairs, np.concatenate(shares)


def _pictured_areas(labels: Floats, results: Floats) -> tuple[Floats, Floats, Floats]:
    """In the picture: the area that each pair shares, that of each label, and that of each result."""
    left, top, right, bottom = labels[:, PICTURED].T
    other_left, other_top, other_right, other_bottom = results[:, PICTURED].T
    shared = shared_lengths(left, right, other_left, other_right) * shared_lengths(top, bottom, other_top, other_bottom)
    return shared, (right - left) * (bottom - top), (other_right - other_left) * (other_bottom - other_top)


def _by_recall(pairs: _Pairs, wanted: Flags, counted: Flags, excused: Flags, alphas: Floats, found: Floats) -> Floats:
    def hits(preference: Floats, least: float) -> tuple[Ints, Ints]:
        takers = _matched(pairs.labels, pairs.results, preference, scores >= least)
        return np.flatnonzero((takers >= 0) & counted & np.append(wanted, False)[takers]), takers

    curves, scores = np.zeros((2, _RECALLS + 1)), found[:, SCORE].copy()
    closest = np.where(counted[pairs.results], pairs.overlaps, 0)
    for level, least in enumerate(_thresholds(scores[hits(scores[pairs.results], -np.inf)[0]], int(wanted.sum()))):
        right, takers = hits(closest, least)
        wrong = int((counted & (scores >= least) & (takers < 0) & ~excused).sum())
        likeness = (1 + np.cos(alphas[takers[right]] - found[right, ALPHA])).sum() / 2
        curves[:, level] = np.array([len(right), likeness]) / max(len(right) + wrong, 1)
    return np.maximum.accumulate(curves[:, ::-1], axis=1)[:, ::-1]


def _thresholds(scores: Floats, labels: int) -> list[float]:
    """For each level of recall, the score of the hit that comes nearest to it. No hit serves two levels."""
    chosen: list[float] = []
    recall = 0.0
    for rank, score in enumerate(np.sort(scores)[::-1], 1):
        if rank == len(scores) or (rank + 1) / labels - recall >= recall - rank / labels:
            chosen.append(float(score))
            recall += 1 / _RECALLS
    return chosen


@kernel
def _matched(labels: Ints, results: Ints, preference: Floats, allowed: Flags) -> Ints:
    """Each label in turn takes the free result that it prefers. Return each result's label, or -1."""
    takers, best = np.full(len(allowed), -1), -1
    for pair in range(len(labels)):
        if allowed[results[pair]] and takers[results[pair]] < 0 and (best < 0 or preference[pair] > preference[best]):
            best = pair
        if best >= 0 and (pair + 1 == len(labels) or labels[pair + 1] != labels[pair]):
            takers[results[best]], best = labels[best], -1
    return takers
