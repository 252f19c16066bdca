"""KITTI's average precision at 40 levels of recall.

Few pairs of a label and a result overlap enough to match. They are found once, for all frames, and matching at a
threshold of score is then one pass over them.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from evenbatch._support.kernels import kernel
from evenbatch._support.types import Flags, Floats, Ints
from evenbatch.tasks.lidar.data._internal import intersections
from evenbatch.tasks.lidar.kitti._files import OCCLUDED, PICTURED, SCORE, TRUNCATED, Objects, one_word

_LOOK_ALIKES = {"car": "van", "pedestrian": "person_sitting"}  # finding one is neither right nor wrong
# The height in pixels that a label must exceed, and the most occlusion and truncation that it may have.
_LEVELS = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
_VIEWS, _RECALLS, _LEAST_OVERLAP, _CAR_OVERLAP = ("2d", "bev", "3d"), 40, 0.5, 0.7


class _Pairs(NamedTuple):
    """In order of label, and then of result. Both are numbered across the frames."""

    labels: Ints
    results: Ints
    overlaps: Floats


def scored(labels: Sequence[Objects], results: Sequence[Objects], classes: Sequence[str]) -> dict[str, Any]:
    pairs, unlabelled = _overlapping(labels, results)
    (label_names, truth), (result_names, found) = _joined(labels), _joined(results)
    label_heights, result_heights = (np.diff(values[:, PICTURED][:, 1::2])[:, 0] for values in (truth, found))
    scores = found[:, SCORE].copy()
    named, shortest = np.isin(label_names, [one_word(name).lower() for name in classes]), _LEVELS["hard"][0]
    if named.any() and not (label_heights[named] > shortest).any():
        logging.getLogger("evenbatch").warning(
            "No label's 2D box is over %d pixels tall, so KITTI's rules leave all of them out, and every score is 0. "
            "Give labels and results their 2D boxes. With no pictures, any tall box, such as 0 0 100 100, makes the "
            "bev and 3d scores right.",
            shortest,
        )
    table: dict[str, Any] = {name: {view: {} for view in _VIEWS} for name in classes}
    for name in classes:
        key = one_word(name).lower()
        own, least = label_names == key, _CAR_OVERLAP if key == "car" else _LEAST_OVERLAP
        related = own | (label_names == _LOOK_ALIKES.get(key, key))
        for level, (height, occluded, truncated) in _LEVELS.items():
            wanted = (
                own & (label_heights > height) & (truth[:, OCCLUDED] <= occluded) & (truth[:, TRUNCATED] <= truncated)
            )
            small = np.abs(result_heights) < height  # of any class, as in KITTI's own code
            counted = (result_names == key) & ~small
            for view, near in pairs.items():
                usable = (near.overlaps > least) & related[near.labels] & (counted | small)[near.results]
                excused = (unlabelled > least) & (view == "2d")
                near = _Pairs(*(part[usable] for part in near))
                table[name][view][level] = _average_precision(near, wanted, counted, excused, scores)
    return {"ap40": table, "frames": len(labels)}


def _joined(frames: Sequence[Objects]) -> tuple[Any, Floats]:
    names = np.array([name.lower() for frame in frames for name in frame.names], object)
    return names, np.concatenate([frame.values for frame in frames])


def _overlapping(labels: Sequence[Objects], results: Sequence[Objects]) -> tuple[dict[str, _Pairs], Floats]:
    """Each view's pairs, and the largest share of each result that lies in a region marked DontCare."""
    found: dict[str, list[tuple[Ints, Ints, Floats]]] = {view: [] for view in _VIEWS}
    shares, first_label, first_result = [], 0, 0
    for truth, guess in zip(labels, results, strict=True):
        measures = _measures(truth.values, guess.values)
        for view, (shared, ones, others) in zip(_VIEWS, measures, strict=True):
            overlaps = shared / np.maximum(ones[:, None] + others - shared, 1e-30)
            label, result = np.nonzero(overlaps > _LEAST_OVERLAP)
            found[view].append((label + first_label, result + first_result, overlaps[label, result]))
        (shared, _, areas), regions = measures[0], np.array([name.lower() == "dontcare" for name in truth.names], bool)
        shares.append(shared[regions].max(axis=0, initial=0) / np.maximum(areas, 1e-30))
        first_label, first_result = first_label + len(truth.names), first_result + len(guess.names)
    pairs = {view: _Pairs(*map(np.concatenate, zip(*parts, strict=True))) for view, parts in found.items()}
    return pairs, np.concatenate(shares)


def _measures(ones: Floats, others: Floats) -> list[tuple[Floats, Floats, Floats]]:
    """For each view: what each pair shares, and the area or volume of each of the ones and of the others."""

    def sides(values: Floats) -> tuple[list[tuple[Floats, Floats]], Floats, list[Floats]]:
        left, top, right, bottom, height, width, length, x, y, z, turn = values[:, PICTURED.start : SCORE].T
        sizes = [(right - left) * (bottom - top), length * width, length * width * height]
        return [(left, right), (top, bottom), (y - height, y)], np.column_stack([x, z, length, width, -turn]), sizes

    (spans, ground, sizes), (other_spans, other_ground, other_sizes) = sides(ones), sides(others)
    across, down, upright = (
        (np.minimum.outer(end, other_end) - np.maximum.outer(start, other_start)).clip(0)
        for (start, end), (other_start, other_end) in zip(spans, other_spans, strict=True)
    )
    floor = intersections(np.ascontiguousarray(ground), np.ascontiguousarray(other_ground))
    return list(zip((across * down, floor, floor * upright), sizes, other_sizes, strict=True))


def _average_precision(pairs: _Pairs, wanted: Flags, counted: Flags, excused: Flags, scores: Floats) -> float:
    def hits(preference: Floats, least: float) -> tuple[Ints, Flags]:
        takers = _matched(pairs.labels, pairs.results, preference, scores >= least)
        return np.flatnonzero((takers >= 0) & counted & np.append(wanted, False)[takers]), takers >= 0

    precisions = np.zeros(_RECALLS + 1)
    closest = np.where(counted[pairs.results], pairs.overlaps, 0)
    for level, least in enumerate(_thresholds(scores[hits(scores[pairs.results], -np.inf)[0]], int(wanted.sum()))):
        right, taken = hits(closest, least)
        wrong = int((counted & (scores >= least) & ~taken & ~excused).sum())
        precisions[level] = len(right) / max(len(right) + wrong, 1)
    return float(100 * np.maximum.accumulate(precisions[::-1])[:-1].mean())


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
