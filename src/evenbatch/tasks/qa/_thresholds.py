"""Find the no-answer threshold that would have scored best, as SQuAD 2.0's official script does.

A model answers where its no-answer score is at most the threshold. So the questions are sorted by that score, and
answered one more at a time, starting from none.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch.tasks.qa._rank import Answer
from evenbatch.tasks.qa._score import matched
from evenbatch.tasks.qa._squad import Question

_PRINTED = 10_000  # a threshold is printed to four decimals
_NOISE = 2e-5  # by which another batch may change a score


def best_thresholds(questions: Sequence[Question], spans: Sequence[Answer], language: str) -> dict[str, Any]:
    """`spans` has each question's best answer, from a model that may not decline."""
    pairs = [(question, span) for question, span in zip(questions, spans, strict=True) if question.labelled]
    declined = np.array([matched(question.answers, "", language) for question, _ in pairs])
    gains = np.array([matched(question.answers, span.answer, language) for question, span in pairs]) - declined
    scored = [at for at, (_, span) in enumerate(pairs) if span.no_answer_score is not None]
    if not scored:
        return {}
    levels, level_of = np.unique(np.array([pairs[at][1].no_answer_score for at in scored]), return_inverse=True)
    result = {}
    for column, name in enumerate(("exact_match", "f1")):
        running = np.append(0, np.bincount(level_of, gains[scored, column]).cumsum())
        answered = int(running.round(9).argmax())
        result[f"best_{name}"] = float(100 * (declined[:, column].sum() + running[answered]) / len(pairs))
        result[f"best_{name}_threshold"] = _threshold(levels, answered)
    return result


def _threshold(levels: NDArray[np.float64], answered: int) -> float:
    """One that the first `answered` levels are within. It is rounded up where it can be, so that it can be typed."""
    if not answered:
        return float(math.floor(levels[0]) - 1)
    last = float(levels[answered - 1])
    rounded = math.ceil((last + _NOISE) * _PRINTED) / _PRINTED
    return rounded if answered == len(levels) or rounded < levels[answered] else last
