"""How likely a span is to be the answer, on a scale that does not depend on the other spans or documents.

A span's probability cannot say so alone: it is near 1 wherever a text has only one candidate, and a model that never
saw an unanswerable question gives "Bananas." a high logit for "Who signed the contract?". So the odds also rest on how
much of the question is found around the span. The weights are those of a logistic regression, rounded.
docs/benchmarks-tasks.md has the data that they were fitted to, and how they do on others.
"""

import math
import re

from evenbatch.tasks.qa._scripts import UNSPACED
from evenbatch.tasks.qa._spans import Span
from evenbatch.tasks.qa._squad import Question

_BIAS, _PER_LOGIT, _PER_COVERAGE = -5.5, 0.16, 7.0
_REACH = 300  # characters on each side of the span
_STEM = 5  # letters of a word that must match
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


def log_odds(asked: Question, span: Span) -> float:
    around = asked.context[max(span.start - _REACH, 0) : span.end + _REACH]
    return _BIAS + sum(span.log_chances) + _PER_LOGIT * span.logit + _PER_COVERAGE * _coverage(asked.question, around)


def confidence_in(asked: Question, span: Span) -> float:
    return (1 + math.tanh(log_odds(asked, span) / 2)) / 2


def _coverage(question: str, text: str) -> float:
    """The share of the question's words that the text has. A word counts by its length, as short ones say little."""
    stems = {word[:length] for word in _WORD.findall(text.casefold()) for length in range(1, _STEM + 1)}
    words = set(_WORD.findall(question.casefold()))
    return sum(len(word) for word in words if word[:_STEM] in stems) / max(sum(map(len, words)), 1)
