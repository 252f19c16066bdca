"""Put the spans that `tasks.qa` finds into Haystack's order, scores and metrics."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple, Self

from evenbatch._support.checks import whole
from evenbatch.compat._refuse import refuse
from evenbatch.tasks.qa import Question
from evenbatch.tasks.qa._internal import ScoredWindow, Span, language_in, matched

ANSWER_LENGTH = 1000  # tokens


class Candidate(NamedTuple):
    """No answer runs from 0 to 0."""

    start: int
    end: int
    logit: float
    score: float


def without_duplicates(documents: Sequence[Any], spans: list[list[Candidate]]) -> list[list[Candidate]]:
    """Of an answer in the text that two pieces of one document share, keep the copy with the higher score.

    Haystack's `PreProcessor` notes each neighbour of a piece under `_split_overlap`, with the characters shared.
    """
    numbers = {document.id: number for number, document in enumerate(documents)}
    copies = defaultdict(list)
    for number, document in enumerate(documents):
        for overlap in (document.meta or {}).get("_split_overlap", ()):
            if (neighbour := numbers.get(overlap["doc_id"])) is None:
                continue
            first, last = overlap["range"]
            for span in spans[number]:
                if first <= span.start and span.end <= last:
                    copies[frozenset([number, neighbour]), span.start - first, span.end - first].append((number, span))
    spare = {copy for same in copies.values() for copy in sorted(same, key=lambda copy: -copy[1].score)[1:]}
    return [[span for span in candidates if (number, span) not in spare] for number, candidates in enumerate(spans)]


@dataclass(frozen=True)
class Ranking:
    """The settings of Haystack's head, under its names and with its defaults."""

    n_best: int = 5
    n_best_per_sample: int = 5
    no_ans_boost: float = 0.0
    duplicate_filtering: int = -1
    use_confidence_scores: bool = True

    @classmethod
    def of(cls, head: Any) -> Self:
        """As they are now, since scripts set them on the head after it is built."""
        refuse("QuestionAnsweringHead", {"duplicate_filtering": max(head.duplicate_filtering, 0) or None})
        counts = whole("n_best", head.n_best, least=1), whole("n_best_per_sample", head.n_best_per_sample, least=1)
        return cls(*counts, head.no_ans_boost, head.duplicate_filtering, head.use_confidence_scores_for_ranking)

    def candidates(self, windows: Sequence[ScoredWindow]) -> tuple[list[Candidate], float]:
        """A document's `n_best`, among which no answer may be, and by how much the best span beats no answer."""
        leading = [(window, spans) for window in windows if (spans := list(self._leading(window)))]
        if not leading:
            return [self.no_answer(math.inf)], -math.inf
        gap = max(spans[0].logit - window.logits.nothing for window, spans in leading) - self.no_ans_boost
        rising = sorted((span for _, spans in leading for span in spans), key=lambda span: span.logit)
        found = [self.no_answer(rising[-1].logit - gap)]
        for span in {span[:2]: span for span in rising}.values():
            score = fmean(map(math.exp, span.log_chances)) if self.use_confidence_scores else span.logit
            found.append(Candidate(span.start, span.end, span.logit, score))
        return sorted(found, key=lambda one: -one.score)[: self.n_best], gap

    def no_answer(self, logit: float) -> Candidate:
        return Candidate(0, 0, logit, (1 + math.tanh(logit / 16)) / 2 if self.use_confidence_scores else logit)

    def metrics(self, questions: Sequence[Question], windows: Sequence[Sequence[ScoredWindow]]) -> dict[str, Any]:
        """Under Haystack's keys, as shares of 1."""
        parts: dict[str, list[dict[str, float]]] = {"": [], "_text_answer": [], "_no_answer": []}
        language = language_in(questions)
        for one, own in zip(questions, windows, strict=True):
            texts = [one.context[start:end] for start, end, *_ in self.candidates(own)[0]]
            exact, f1 = zip(*(matched(one.answers, text, language) for text in texts), strict=True)
            row = {"EM": exact[0], "f1": f1[0], "top_n_accuracy": float(any(f1))}
            for part in ("", "_text_answer" if one.answers else "_no_answer"):
                parts[part].append(row | {"top_n_EM": max(exact), "top_n_f1": max(f1)})
        result: dict[str, Any] = {}
        for part, rows in parts.items():
            for name in ("EM", "f1", "top_n_accuracy", *("top_n_EM", "top_n_f1") * (part == "_text_answer")):
                result[name + part] = fmean(row[name] for row in rows) if rows else 0.0 if "EM" in name else math.nan
            result |= {f"Total{part}": len(rows)} if part else {}
        return result

    def _leading(self, window: ScoredWindow) -> Iterator[Span]:
        starts, ends = set(), set()
        fresh = (span for span in window.spans() if span.start not in starts and span.end not in ends)
        for span in islice(fresh, self.n_best_per_sample):
            yield span
            if self.duplicate_filtering == 0:
                starts.add(span.start)
                ends.add(span.end)
