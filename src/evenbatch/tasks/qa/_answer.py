"""Answer questions from many documents, or from a context each."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any, overload

from evenbatch._support.checks import number, whole
from evenbatch.tasks import _defaults
from evenbatch.tasks.qa._rank import Answer, Document, ranked
from evenbatch.tasks.qa._score import language_in, language_of, scores
from evenbatch.tasks.qa._spans import Logits, SpanTask, scored_windows
from evenbatch.tasks.qa._squad import Question, has_unanswerable
from evenbatch.tasks.qa._thresholds import best_thresholds
from evenbatch.tasks.qa._windows import LONGEST, Windowing
from evenbatch.training._internal import digest_of, predictions

_Context = str | Mapping[str, str] | Iterable[str]


class AnswerTask(SpanTask):
    """Questions to answer. Its metric is that of `scores`: exact match and F1, from 0 to 100.

    If some questions have no answer, it also has `best_f1` and `best_exact_match`, which the no-answer thresholds
    `best_f1_threshold` and `best_exact_match_threshold` would give.

    Args:
        questions: As from `read_questions`.
        model: A transformers model with a span head. It and `tokenizer` are as from `load`.
        windowing: How contexts are cut.
        answer_length: The most tokens in an answer.
        unanswerable: Whether the model may give no answer. By default it may if any labelled question has none.
        no_answer_threshold: It gives none where its `no_answer_score` is above this, which is 0 by default.
        language: As in `scores`.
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
        no_answer_threshold: float | None = None,
        language: str | None = None,
    ) -> None:
        self._language = language_of(language) or language_in(questions)
        super().__init__(questions, model, tokenizer, windowing, answer_length)
        self._threshold = threshold_of(unanswerable, no_answer_threshold, has_unanswerable(questions))

    def metric(self, results: list[Logits]) -> dict[str, Any]:
        """Choose each question's best answer from its windows' logits, and return their `scores`."""
        questions = self._encoded.questions
        metric = scores(questions, [best.answer for best in self._best(results)], language=self._language)
        if has_unanswerable(questions):
            metric |= best_thresholds(questions, self._ranked_first(results, None), self._language)
        return metric

    def merit(self, metric: dict[str, Any]) -> float:
        """The F1, by which `keep_best` compares two evaluations."""
        return metric["f1"]

    def identity(self) -> dict[str, Any]:
        """The questions and how they are scored, on which a run's validation figures rest."""
        data = digest_of(
            (question.question, question.context, question.answers) for question in self._encoded.questions
        )
        scoring: list[Any] = [self._language, self._longest, self._threshold is not None, *astuple(self._windowing)]
        if self._threshold:
            scoring.append(self._threshold)
        return {"data": data, "scoring": scoring}

    def _best(self, results: list[Logits]) -> list[Answer]:
        return self._ranked_first(results, self._threshold)

    def _ranked_first(self, results: list[Logits], threshold: float | None) -> list[Answer]:
        pairs = zip(self._encoded.questions, scored_windows(self, results), strict=True)
        return [ranked([Document(None, asked, windows)], 1, threshold)[0] for asked, windows in pairs]


def threshold_of(unanswerable: bool | None, threshold: float | None, by_default: bool = False) -> float | None:
    """None if the model may not decline."""
    if threshold is None:
        return 0.0 if (by_default if unanswerable is None else unanswerable) else None
    if unanswerable is not None and not unanswerable:
        raise ValueError("A no-answer threshold lets the model give no answer, which was turned off. Leave one out.")
    return number("no_answer_threshold", threshold, "Pass a finite number, such as 0.", least=-sys.float_info.max)


def predict(
    questions: Sequence[Question],
    model: Any,
    tokenizer: Any,
    windowing: Windowing | None = None,
    *,
    answer_length: int = 30,
    unanswerable: bool | None = None,
    no_answer_threshold: float | None = None,
    budget: int = _defaults.TOKENS,
    device: str = "auto",
) -> list[Answer]:
    """Return each question's best answer. The other arguments are as in `ask`."""
    threshold = threshold_of(unanswerable, no_answer_threshold)
    if not questions:
        return []
    task = AnswerTask(questions, model, tokenizer, windowing, answer_length=answer_length)
    return task._ranked_first(predictions(task, budget, None, device), threshold)


def answers_and_metric(task: AnswerTask, budget: int, device: str) -> tuple[list[Answer], dict[str, Any]]:
    results = predictions(task, budget, None, device)
    return task._best(results), task.metric(results)


@overload
def ask(
    question: str, context: _Context, model: Any, tokenizer: Any, windowing: Windowing | None = None, **options: Any
) -> list[Answer]: ...


@overload
def ask(
    question: Iterable[str],
    context: _Context,
    model: Any,
    tokenizer: Any,
    windowing: Windowing | None = None,
    **options: Any,
) -> list[list[Answer]]: ...


def ask(  # type: ignore[misc]
    question: str | Iterable[str],
    context: _Context,
    model: Any,
    tokenizer: Any,
    windowing: Windowing | None = None,
    *,
    top: int = 3,
    answer_length: int = 30,
    unanswerable: bool | None = None,
    no_answer_threshold: float | None = None,
    budget: int = _defaults.TOKENS,
    device: str = "auto",
) -> list[Answer] | list[list[Answer]]:
    """Return the `top` answers, the best first and none overlapping another. For many questions, a list of those each.

    `context` is one text, a list of texts, or a dict of texts by name, as from `read_documents`. Each is tokenized
    once, and the windows of all the questions go through one plan. The model may give no answer only with
    `unanswerable` or a `no_answer_threshold`. Those and the other arguments are `AnswerTask`'s and `evaluate`'s.
    """
    top, texts, questions = whole("top", top, least=1), _named(context), _checked_questions(question)
    threshold = threshold_of(unanswerable, no_answer_threshold)
    if not questions:
        return []
    asked = [Question(wording[:60], wording, text) for wording in questions for text in texts.values()]
    task = SpanTask(asked, model, tokenizer, windowing, answer_length)
    read = zip(asked, scored_windows(task, predictions(task, budget, None, device)), strict=True)
    answers = [ranked([Document(name, *next(read)) for name in texts], top, threshold) for _ in questions]
    return answers[0] if isinstance(question, str) else answers


def _checked_questions(question: str | Iterable[str]) -> list[str]:
    is_one = isinstance(question, str | bytes | Mapping) or not isinstance(question, Iterable)
    questions: list[Any] = [question] if is_one else list(question)
    for index, wording in enumerate(questions):
        label = "The question" if is_one else f"question[{index}]"
        if not isinstance(wording, str):
            raise TypeError(f"{label} is a {type(wording).__name__}. Pass a text, or a list of texts.")
        if not wording.strip():
            raise ValueError(f"{label} is empty. Give it some text.")
    return questions


def _named(context: Any) -> dict[Any, str]:
    one = isinstance(context, str | bytes) or not isinstance(context, Iterable)
    pairs = [(None, context)] if one else list(getattr(context, "items", lambda: enumerate(context))())
    if len(texts := dict(pairs)) < len(pairs):  # as the index of a pandas Series may
        ((name, count),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"context has {count} texts under the name {name!r}. Give each its own, or pass a list.")
    for name, text in texts.items():
        label = "context" if one else f"context[{name!r}]"
        if not isinstance(text, str):
            raise TypeError(f"{label} is a {type(text).__name__}. Pass text. For files, pass read_documents(paths).")
        if len(text) > LONGEST:
            raise ValueError(f"{label} has over {LONGEST:,} characters. Split it up.")
    if not any(text.strip() for text in texts.values()):
        raise ValueError("The context is empty. Give it some text.")
    return texts
