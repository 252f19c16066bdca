"""SQuAD's exact match and F1. They compare words, in lower case and with no ASCII punctuation or English articles."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from evenbatch.tasks.qa._squad import Question

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def scores_of(questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Any]:
    """Over all the questions, and over the answerable and the unanswerable ones where there are any."""
    scored = [(bool(one.answers), *_best(one.answers, answer)) for one, answer in zip(questions, answers, strict=True)]
    parts = {
        name: [row for row in scored if row[0] is wanted]
        for name, wanted in (("answerable", True), ("unanswerable", False))
    }
    return _means(scored) | {name: _means(rows) for name, rows in parts.items() if rows}


def _means(rows: list[tuple[bool, float, float]]) -> dict[str, Any]:
    _, exact, f1 = zip(*rows, strict=True)
    return {"exact_match": 100 * fmean(exact), "f1": 100 * fmean(f1), "questions": len(rows)}


def _best(gold: Sequence[str], answer: str) -> tuple[float, float]:
    given, wanted = _words(answer), [words for words in map(_words, gold) if words] or [[]]
    return float(given in wanted), max(_f1(given, words) for words in wanted)


def _f1(given: list[str], wanted: list[str]) -> float:
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if given or wanted else 1.0


def _words(text: str) -> list[str]:
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
