"""Answer one question from many documents, or many questions from a context each."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any

from evenbatch._support.checks import whole
from evenbatch.tasks import _defaults
from evenbatch.tasks.qa._rank import Answer, Document, ranked
from evenbatch.tasks.qa._score import language_in, language_of, scores
from evenbatch.tasks.qa._spans import Logits, SpanTask, scored_windows
from evenbatch.tasks.qa._squad import Question, has_unanswerable
from evenbatch.tasks.qa._windows import LONGEST, Windowing
from evenbatch.training._internal import digest_of, predictions


class AnswerTask(SpanTask):
    """Questions to answer. Its metric is that of `scores`: exact match and F1, from 0 to 100.

    Args:
        questions: As from `read_questions`.
        model: A transformers model with a span head. It and `tokenizer` are as from `load`.
        windowing: How contexts are cut.
        answer_length: The most tokens in an answer.
        unanswerable: Whether the model may give no answer. By default it may if any labelled question has none.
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
        language: str | None = None,
    ) -> None:
        self._language = language_of(language) or language_in(questions)
        super().__init__(questions, model, tokenizer, windowing, answer_length)
        self._may_decline = has_unanswerable(questions) if unanswerable is None else unanswerable

    def metric(self, results: list[Logits]) -> dict[str, Any]:
        """Choose each question's best answer from its windows' logits, and return their `scores`."""
        return scores(self._encoded.questions, [one.answer for one in self._best(results)], language=self._language)

    def merit(self, metric: dict[str, Any]) -> float:
        """The F1, by which `keep_best` compares two evaluations."""
        return metric["f1"]

    def identity(self) -> dict[str, Any]:
        """The questions and how they are scored, on which a run's validation figures rest."""
        data = digest_of(
            (question.question, question.context, question.answers) for question in self._encoded.questions
        )
        scoring = [self._language, self._longest, self._may_decline, *astuple(self._windowing)]
        return {"data": data, "scoring": scoring}

    def _best(self, results: list[Logits]) -> list[Answer]:
        pairs = zip(self._encoded.questions, scored_windows(self, results), strict=True)
        return [ranked([Document(None, asked, windows)], 1, self._may_decline)[0] for asked, windows in pairs]


def predict(
    questions: Sequence[Question],
    model: Any,
    tokenizer: Any,
    windowing: Windowing | None = None,
    *,
    answer_length: int = 30,
    unanswerable: bool = False,
    budget: int = _defaults.TOKENS,
    device: str = "auto",
) -> list[Answer]:
    """Return each question's best answer. The other arguments are as in `ask`."""
    if not questions:
        return []
    task = AnswerTask(questions, model, tokenizer, windowing, answer_length=answer_length, unanswerable=unanswerable)
    return task._best(predictions(task, budget, None, device))


def ask(
    question: str,
    context: str | Mapping[str, str] | Iterable[str],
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
    """Return the `top` answers, the best first and none overlapping another.

    `context` is one text, a list of texts, or a dict of texts by name, as from `read_documents`. All their windows go
    through one plan. The other arguments are `AnswerTask`'s and `evaluate`'s.
    """
    top, texts = whole("top", top, least=1), _named(context)
    if not question.strip():
        raise ValueError("The question is empty. Give it some text.")
    asked = [Question(question[:60], question, text) for text in texts.values()]
    task = SpanTask(asked, model, tokenizer, windowing, answer_length)
    windows = scored_windows(task, predictions(task, budget, None, device))
    return ranked([Document(*parts) for parts in zip(texts, asked, windows, strict=True)], top, unanswerable)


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
