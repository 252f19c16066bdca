"""Average precision of 3D boxes alone, from above and in 3D, with no pictures and no levels of difficulty.

Results are taken by falling score, and each claims the free label of its class that it overlaps most. AP40 is the mean,
over the recalls 1/40 to 40/40, of the best precision at that recall or a higher one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evenbatch._support.types import Flags, Floats
from evenbatch.tasks.lidar.data._internal import Boxes, overlaps
from evenbatch.tasks.lidar.folders._labels import numbers_among
from evenbatch.tasks.lidar.kitti._internal import least_overlap

_RECALLS = 40


def scored_in_3d(labels: Sequence[Boxes], results: Sequence[Boxes], classes: Sequence[str]) -> dict[str, Any]:
    """A class with no labels has no AP."""
    found: dict[str, Any] = {"ap40": {}, "ap40_loose": {}, "labels": {}, "frames": len(labels)}
    numbers = [[numbers_among(boxes.names, classes) for boxes in side] for side in (labels, results)]
    for number, name in enumerate(classes):
        truths = [boxes.rows[own == number] for boxes, own in zip(labels, numbers[0], strict=True)]
        guesses = [_best_first(boxes, own == number) for boxes, own in zip(results, numbers[1], strict=True)]
        tables = [overlaps(rows, truth) for (rows, _), truth in zip(guesses, truths, strict=True)]
        scores, count = np.concatenate([scores for _, scores in guesses]), sum(map(len, truths))
        found["labels"][name] = count
        for key, loose in (("ap40", False), ("ap40_loose", True)):
            least = least_overlap(name, loose)
            hits = {view: np.concatenate([_hits(own[view], least) for own in tables]) for view in ("bev", "3d")}
            found[key][name] = {view: _average(scores, own, count) if count else None for view, own in hits.items()}
    return found


def _best_first(boxes: Boxes, chosen: Flags) -> tuple[Floats, Floats]:
    order = np.argsort(-boxes.scores[chosen], kind="stable")
    return boxes.rows[chosen][order], boxes.scores[chosen][order]


def _hits(overlaps: Floats, least: float) -> Flags:
    hits, free = np.zeros(len(overlaps), bool), np.ones(overlaps.shape[1], bool)
    for result in np.flatnonzero((overlaps > least).any(axis=1)):
        label = (own := overlaps[result] * free).argmax()
        if own[label] > least:
            hits[result], free[label] = True, False
    return hits


def _average(scores: Floats, hits: Flags, labels: int) -> float:
    order = np.argsort(-scores, kind="stable")
    last = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # no threshold parts results of one score
    right = np.cumsum(hits[order])[last]
    best = np.append(np.maximum.accumulate((right / (last + 1))[::-1])[::-1], 0)
    return float(100 * best[np.searchsorted(right * _RECALLS, np.arange(1, _RECALLS + 1) * labels)].mean())
