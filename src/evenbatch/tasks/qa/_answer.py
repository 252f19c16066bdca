"""Find the best spans over all of a context's windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evenbatch._support.checks import whole
from evenbatch.tasks import _defaults
from evenbatch.tasks.qa._model import WindowTask
from evenbatch.tasks.qa._score import scores_of
from evenbatch.tasks.qa._squad import Question
from evenbatch.tasks.qa._windows import Windowing
from evenbatch.training._internal import predictions

_CANDIDATES = 20  # spans a window


@dataclass(frozen=True)
class Answer:
    """`answer` is `context[start:end]`, and empty for no answer. `score` is its probability among the best spans."""

    answer: str
    start: int
    end: int
    score: float


class _Found(NamedTuple):
    """One window's logits: of its best spans, by their first and last token in the context, and of no answer."""

    spans: list[tuple[float, int, int]]
    nothing: float


class AnswerTask(WindowTask):
    """Questions to answer. Its metric is SQuAD's exact match and F1, from 0 to 100.

    Args:
        questions: As from `read_questions`.
        model: A transformers model with a span head. It and `tokenizer` are as from `load`.
        windowing: How contexts are cut.
        answer_length: The most tokens in an answer.
        unanswerable: Whether the model may give no answer. By default it may if any of the questions has none.
    """

    def __init__(
        self,
        questions: Sequence[Question],
        model: Any,
        tokenizer: Any,
        windowing: Windowing | None = None,
        *,
        answer_length: int = 30,
        unanswerable: bool | None = None,
        _top: int = 1,
    ) -> None:
        super().__init__(questions, model, tokenizer, windowing)
        self._longest = min(whole("answer_length", answer_length, least=1), self._windowing.length)
        self._candidates = max(_CANDIDATES, _top)
        self._may_decline = any(not one.answers for one in questions) if unanswerable is None else unanswerable
        self._serve(self._encoded.every_window())

    def predict(self, batch: dict[str, Any]) -> list[_Found]:
        found = []
        places = zip(batch["indices"], batch["begins"], batch["nothing"], strict=True)
        for logits, (index, begins, nothing) in zip(self._logits(batch).cpu().numpy(), places, strict=True):
            window = self._windows[index]
            starts, ends = logits[begins : begins + window.stop - window.start].T
            beyond = np.full(self._longest, -np.inf)
            sums = (starts[:, None] + sliding_window_view(np.append(ends, beyond), self._longest)[:-1]).ravel()
            best = (
                np.argpartition(-sums, self._candidates)[: self._candidates]
                if len(sums) > self._candidates
                else np.arange(len(sums))
            )
            best = best[np.isfinite(sums[best])]
            firsts = window.start + best // self._longest
            spans = zip(sums[best].tolist(), firsts.tolist(), (firsts + best % self._longest).tolist(), strict=True)
            found.append(_Found(list(spans), float(logits[nothing].sum())))
        return found

    def metric(self, results: list[_Found]) -> dict[str, Any]:
        return scores_of(self._encoded.questions, [answers[0].answer for answers in self._answers(results, 1)])

    def merit(self, metric: dict[str, Any]) -> float:
        return metric["f1"]

    def _answers(self, results: list[_Found], top: int) -> list[list[Answer]]:
        by_question: list[list[_Found]] = [[] for _ in self._encoded.questions]
        for window, found in zip(self._windows, results, strict=True):
            by_question[window.question].append(found)
        return [self._ranked(number, found)[:top] for number, found in enumerate(by_question)]

    def _ranked(self, question: int, found: list[_Found]) -> list[Answer]:
        """No answer is as likely as it is in the window that most believes in one."""
        logits: dict[tuple[int, int], float] = {}
        spans = sorted((span for window in found for span in window.spans), reverse=True)
        for logit, first, last in spans[: 5 * self._candidates]:
            start, end = self._encoded.characters_of(question, first, last)
            if start < end:
                logits.setdefault((start, end), logit)
        if self._may_decline or not logits:
            logits[0, 0] = min(window.nothing for window in found)
        ranked = sorted(logits, key=lambda span: -logits[span])
        weights = np.exp(np.array([logits[span] for span in ranked]) - logits[ranked[0]])
        context, scores = self._encoded.questions[question].context, (weights / weights.sum()).tolist()
        return [
            Answer(context[start:end], start, end, score) for (start, end), score in zip(ranked, scores, strict=True)
        ]


def ask(
    question: str,
    context: str,
    model: Any,
    tokenizer: Any,
    windowing: Windowing | None = None,
    *,
    top: int = 3,
    answer_length: int = 30,
    unanswerable: bool = False,
    budget: int = _defaults.TOKENS,
    device: str = "auto",
) -> list[Answer]:
    """Return the `top` answers, the best first. The other arguments are `AnswerTask`'s and `evaluate`'s."""
    for name, text in (("question", question), ("context", context)):
        if not text.strip():
            raise ValueError(f"The {name} is empty. Give it some text.")
    task = AnswerTask(
        [Question(question[:60], question, context)],
        model,
        tokenizer,
        windowing,
        answer_length=answer_length,
        unanswerable=unanswerable,
        _top=whole("top", top, least=1),
    )
    return task._answers(predictions(task, budget, None, device), top)[0]
