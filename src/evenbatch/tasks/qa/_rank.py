"""Choose one question's answers from the windows of all its documents.

Within a document, spans go by their logits. Logits compare poorly between documents, so each document's are shifted
until its best span stands at the log odds of its confidence. Answers are then taken from the top, skipping any span
that overlaps an earlier one. A heap holds each window's best span, so an answer costs only the windows that it touches.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from evenbatch.tasks.qa._confidence import confidence_in, log_odds
from evenbatch.tasks.qa._markup import PAGE_END
from evenbatch.tasks.qa._spans import ScoredWindow, Span
from evenbatch.tasks.qa._squad import Question

_CANDIDATES = 20  # spans a window, among which a score is a probability


@dataclass(frozen=True)
class Answer:
    """The words of a document that answer a question, with their place and how far to trust them.

    Attributes:
        answer: The document's characters from `start` to `end`. It is empty for no answer.
        score: Its probability among the best spans of all the documents that were asked.
        confidence: From 0 to 1, how likely it is to be right. It does not depend on the other documents.
        document: The key or index of its document. None if one text was asked, and for no answer.
        page: Where it starts, from 1, in a text whose pages end in form feeds, as a PDF's do. Otherwise None.
        no_answer_score: The logit of no answer, less that of the best span. It is the same in all of a question's
            answers. The model declines where it is above the threshold. None if there was no text to read.
    """

    answer: str
    start: int
    end: int
    score: float
    confidence: float = 0.0
    document: str | int | None = None
    page: int | None = None
    no_answer_score: float | None = None


@dataclass(frozen=True)
class Document:
    name: str | int | None
    asked: Question
    windows: Sequence[ScoredWindow]


def ranked(documents: Sequence[Document], top: int, threshold: float | None) -> list[Answer]:
    """No answer is as likely as it is in the document, and there in the window, that most believes in one.

    It comes first if its score is over `threshold`. With None it never comes.
    """
    shifts, margins, heads = {}, [], []
    pool: dict[tuple[int, int, int], float] = {}  # the shifted logit of each candidate, by its document and place
    for number, document in enumerate(documents):
        leading = [list(islice(window.spans(), _CANDIDATES)) for window in document.windows]
        if spans := sorted((span for some in leading for span in some), key=lambda span: span.logit):
            shift = shifts[number] = log_odds(document.asked, spans[-1]) - spans[-1].logit
            margins.append(min(window.logits.nothing for window in document.windows) - spans[-1].logit)
            heads += [(-some[0].logit - shift, number, at, some[0]) for at, some in enumerate(leading) if some]
            pool |= {(number, span.start, span.end): span.logit + shift for span in spans}
    if not heads:
        return [Answer("", 0, 0, 1.0, 1.0)]

    chosen = list(islice(_apart(documents, shifts, heads), top))
    pool = {(number, span.start, span.end): key for key, number, span in chosen} | pool
    margin = min(margins)
    nothing = -math.inf if threshold is None else chosen[0][0] + (margin - threshold)
    total = float(np.logaddexp.reduce([nothing, *pool.values()]))
    answers = []
    for key, number, span in chosen:
        asked, name = documents[number].asked, documents[number].name
        text = asked.context[span.start : span.end]
        page = asked.context.count(PAGE_END, 0, span.start) + 1 if PAGE_END in asked.context else None
        score, confidence = math.exp(key - total), confidence_in(asked, span)
        answers.append(Answer(text, span.start, span.end, score, confidence, name, page, margin))
    if threshold is not None:
        declined = Answer("", 0, 0, math.exp(nothing - total), 1 - answers[0].confidence, no_answer_score=margin)
        answers.insert(0 if margin > threshold else sum(key >= nothing for key, _, _ in chosen), declined)
    return answers[:top]


def _apart(
    documents: Sequence[Document], shifts: dict[int, float], heads: list[tuple[float, int, int, Span]]
) -> Iterator[tuple[float, int, Span]]:
    """Spans that do not overlap, the best first, each after its shifted logit and its document's number."""
    taken: dict[int, list[Span]] = defaultdict(list)

    def is_free(number: int, span: Span) -> bool:
        return all(span.end <= other.start or other.end <= span.start for other in taken[number])

    heapq.heapify(heads)
    while heads:
        negated, number, at, span = heapq.heappop(heads)
        if is_free(number, span):
            taken[number].append(span)
            yield -negated, number, span
        rest = documents[number].windows[at].spans(avoiding=taken[number])
        if following := next((span for span in rest if is_free(number, span)), None):
            heapq.heappush(heads, (-following.logit - shifts[number], number, at, following))
