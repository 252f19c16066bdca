"""Train a model to point at the answer in each window, or at no answer."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from evenbatch._support.checks import whole
from evenbatch._support.random import key_of
from evenbatch.tasks._pretrained import short_name
from evenbatch.tasks.qa._model import WindowTask
from evenbatch.tasks.qa._squad import Question, listed
from evenbatch.tasks.qa._windows import Encoded, Window, Windowing
from evenbatch.training._internal import digest_of, mean_loss

_log = logging.getLogger("evenbatch")
_UNUSABLE = "whose answer is not in the context, or is longer than a window"
_Label = tuple[int, int] | None  # the answer's first and last token in the context


class QuestionTask(WindowTask):
    """Questions to train on. `left_out` has the ids of those whose answer is not in the context, or fits no window.

    Args:
        questions: As from `read_questions`.
        model: A transformers model with a span head. It and `tokenizer` are as from `load`.
        windowing: How contexts are cut.
        answerless: The most windows without the answer that a question keeps, or None for all.
        skip_unusable: Leave out, and do not refuse, the questions of `left_out`.
    """

    unit = "tokens"

    def __init__(
        self,
        questions: Sequence[Question],
        model: Any,
        tokenizer: Any,
        windowing: Windowing | None = None,
        *,
        answerless: int | None = 2,
        skip_unusable: bool = False,
    ) -> None:
        super().__init__(questions, model, tokenizer, windowing)
        cap = None if answerless is None else whole("answerless", answerless, least=0)
        windows, self._labels, self.left_out, capped = labelled(self._encoded, cap)
        _check_usable(self._labels, self.left_out, skip_unusable)
        self._serve(windows)
        self._answerless, self._whole_words = cap, True
        if self.left_out:
            _log.warning(
                "Left out %d of %d questions, %s (%s).",
                len(self.left_out),
                len(questions),
                _UNUSABLE,
                listed(self.left_out),
            )
        if capped:
            _log.info("Left out %d windows without the answer, to keep at most %d a question.", capped, cap)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> dict[str, Any]:
        """The model's inputs for the windows at `indices`, and where the answer starts and ends in each."""
        batch = super().batch(indices, rng)
        places = [
            [nothing] * 2
            if (label := self._labels[index]) is None
            else [at - self._windows[index].start + begins for at in label]
            for index, begins, nothing in zip(indices, batch["begins"], batch["nothing"], strict=True)
        ]
        return batch | {"places": torch.tensor(places)}

    def loss(self, batch: dict[str, Any]) -> tuple[Tensor, int]:
        """A window is one target: the mean of the losses of its start and its end."""
        return self._losses(batch).sum(), len(batch["places"])

    def predict(self, batch: dict[str, Any]) -> list[tuple[float, int]]:
        """Each window's loss, and its count of targets."""
        return [(loss, 1) for loss in self._losses(batch).tolist()]

    def metric(self, results: list[tuple[float, int]]) -> dict[str, Any]:
        """The mean `loss` of a window, and the count of windows as `targets`."""
        return mean_loss(results)

    def identity(self) -> dict[str, Any]:
        """The questions, the model's name and the windowing, which must be unchanged for a run to resume."""
        data = digest_of((one.question, one.context, one.span) for one in self._encoded.questions)
        windows = asdict(self._windowing)
        if windows["question_length"] is None:  # stored runs have the limit that would have cut none
            windows["question_length"] = max(min(64, windows["length"] // 2), self._encoded.longest_question)
        identity = {"data": data, "model": short_name(self.model), "windows": windows}
        return identity | {"answerless": self._answerless, "whole words": self._whole_words}

    def export(self, folder: Path) -> None:
        """Write the model and its tokenizer, so that `load` and transformers can read the folder."""
        self.model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def _losses(self, batch: dict[str, Any]) -> Tensor:
        return cross_entropy(self._logits(batch), batch["places"], reduction="none").mean(dim=1)


def labelled(encoded: Encoded, cap: int | None) -> tuple[list[Window], list[_Label], list[str], int]:
    """Return the windows to train on, their labels, the ids of questions left out, and the count of windows capped."""
    windows: list[Window] = []
    labels: list[_Label] = []
    left_out, capped = [], 0
    for number, question in enumerate(encoded.questions):
        if not question.labelled:
            raise ValueError(f"Question {question.id!r} is not labelled. Give it its answers, or leave it out.")
        label = encoded.tokens_of(number, question.span) if question.span else None
        if question.answers and (label is None or label[1] - label[0] >= encoded.room(number)):
            left_out.append(question.id)
            continue
        every = encoded.windows(number)
        holding = [window for window in every if label and window.start <= label[0] and label[1] < window.stop]
        others = sorted(set(every) - set(holding))
        if label and not holding:  # it is longer than the overlap, and lies across two windows
            holding = [encoded.window_at(number, label[0])]
        kept = others
        if cap is not None and len(others) > (most := max(cap, not holding)):
            kept = sorted(sorted(others, key=lambda window: key_of(*window))[:most])
        windows += holding + kept
        labels += [label] * len(holding) + [None] * len(kept)
        capped += len(others) - len(kept)
    return windows, labels, left_out, capped


def _check_usable(labels: list[_Label], left_out: list[str], skip_unusable: bool) -> None:
    if left_out and not skip_unusable:
        raise ValueError(
            f"There are {len(left_out):,} questions {_UNUSABLE} ({listed(left_out)}). Copy each answer from its "
            "context, or pass --skip-unusable (skip_unusable=True in Python) to leave those questions out."
        )
    if not any(labels):
        raise ValueError("No question has an answer to learn, so the model would learn never to answer. Add some.")


def held_out(questions: Sequence[Question], share: float) -> tuple[list[Question], list[Question]]:
    """Split off the last contexts, with at least `share` of the questions. No context is on both sides."""
    counts, held, wanted = Counter(one.context for one in questions), set(), share * len(questions)
    for context in reversed(counts):
        if wanted > 0:
            held.add(context)
            wanted -= counts[context]
    if len(held) == len(counts):
        raise ValueError(f"Holding out {share} of {len(counts)} contexts leaves none to train on. Hold out less.")
    return [one for one in questions if one.context not in held], [one for one in questions if one.context in held]
