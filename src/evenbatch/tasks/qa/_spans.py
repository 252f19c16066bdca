"""Run a model over every window, and list a window's spans from the best down.

A window's logits are kept, eight bytes a token, so the best span that avoids any others can be found exactly later.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from evenbatch._support.checks import whole
from evenbatch.tasks._pretrained import check_trained
from evenbatch.tasks.qa._model import WindowTask
from evenbatch.tasks.qa._squad import Question
from evenbatch.tasks.qa._windows import Encoded, Window, Windowing


class Logits(NamedTuple):
    """One window's output, as the start and as the end."""

    context: NDArray[np.float32]  # (tokens, 2)
    nothing: float  # the sum of the two, at the place that stands for no answer
    totals: tuple[float, float]  # the log of each softmax's denominator


class Span(NamedTuple):
    start: int  # in the context's characters
    end: int
    logit: float  # the start's plus the end's
    log_chances: tuple[float, float]  # of the start and of the end, within the window


@dataclass(frozen=True)
class ScoredWindow:
    encoded: Encoded
    window: Window
    logits: Logits
    longest: int  # tokens in a span

    def spans(self, avoiding: Iterable[Span] = ()) -> Iterator[Span]:
        """The best first, leaving out those that touch a token of `avoiding`."""
        (question, offset, _), (starts, ends) = self.window, self.logits.context.T
        if not len(starts):
            return
        longest = min(self.longest, len(starts))
        sums = starts[:, None] + sliding_window_view(np.append(ends, np.full(longest - 1, -np.inf)), longest)
        for span in avoiding:
            if tokens := self.encoded.tokens_of(question, span[:2]):
                for first in range(max(tokens[0] - offset - longest + 1, 0), min(tokens[1] - offset + 1, len(sums))):
                    sums[first, max(tokens[0] - offset - first, 0) :] = -np.inf
        while True:
            first, further = divmod(int(sums.argmax()), longest)
            if (logit := float(sums[first, further])) == -math.inf:
                return
            sums[first, further] = -np.inf
            start, end = self.encoded.characters_of(question, offset + first, offset + first + further)
            if start < end:
                totals = self.logits.totals
                yield Span(
                    start, end, logit, (float(starts[first]) - totals[0], float(ends[first + further]) - totals[1])
                )

    def loss(self) -> float:
        """As in training: of the gold answer if the window holds all of it, and otherwise of no answer."""
        (question, start, stop), logit = self.window, self.logits.nothing
        span = self.encoded.questions[question].span
        if (label := span and self.encoded.tokens_of(question, span)) and start <= label[0] and label[1] < stop:
            logit = float(self.logits.context[label[0] - start, 0] + self.logits.context[label[1] - start, 1])
        return (sum(self.logits.totals) - logit) / 2


class SpanTask(WindowTask):
    """Every window of some questions, to find spans of at most `answer_length` tokens in."""

    def __init__(
        self, questions: Sequence[Question], model: Any, tokenizer: Any, windowing: Windowing | None, answer_length: int
    ) -> None:
        super().__init__(questions, model, tokenizer, windowing)
        self._longest = whole("answer_length", answer_length, least=1)
        self._is_trained = False  # a validation task is made before its model is trained
        self._serve(self._encoded.every_window())

    def predict(self, batch: dict[str, Any]) -> list[Logits]:
        """Run the model, and return each window's logits for the answer's start and end."""
        if not self._is_trained:
            check_trained(self.model)
            self._is_trained = True
        logits = self._logits(batch).cpu()
        totals = logits.logsumexp(dim=1)
        if not totals.isfinite().all():
            raise ValueError("The model's output is not finite. Use a model whose training did not diverge.")
        found, windows = [], [self._windows[index] for index in batch["indices"]]
        rows = zip(logits.numpy(), totals.tolist(), windows, batch["begins"], batch["nothing"], strict=True)
        for row, (starts, ends), window, begins, nothing in rows:
            context = row[begins : begins + window.stop - window.start].copy()
            found.append(Logits(context, float(row[nothing].sum()), (starts, ends)))
        return found


def scored_windows(task: SpanTask, results: Sequence[Logits]) -> list[list[ScoredWindow]]:
    """Each question's windows, with what the task predicted for them."""
    by_question: list[list[ScoredWindow]] = [[] for _ in task._encoded.questions]
    for window, logits in zip(task._windows, results, strict=True):
        by_question[window.question].append(ScoredWindow(task._encoded, window, logits, task._longest))
    return by_question
