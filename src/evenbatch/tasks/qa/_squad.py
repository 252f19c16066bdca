"""Read SQuAD 1.1 and 2.0, nested as published, or flat as `datasets` and spreadsheets write it."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from evenbatch._support.reading.records import records_in
from evenbatch._support.reading.splits import check_one_split
from evenbatch._support.reading.text import Fault, Stream, checked_text, opened, placed, shown
from evenbatch._support.types import Source
from evenbatch.tasks.qa._gold import gold_in, is_impossible, is_possible
from evenbatch.tasks.qa._locate import nearest_characters, places_of

_log = logging.getLogger("evenbatch")
_MOVED, _LOST = "moved to the nearest occurrence of their text", "that are not in their context"
_GUESSED = 'with no "answer_start", taken to be the first of several occurrences'
# One object over several lines, and not JSON Lines. The second line decides where it can, as the first may be broken.
_ONE_OBJECT = re.compile(
    r"""\s*+\{(?:
        # The next line starts no record.
        .*+\n\s*+[^{\ufeff]
        # Or this one leaves a list of SQuAD's open, and the next two are not records with no comma between them.
        | (?=.*"(?:data|paragraphs|qas)"\s*:\s*\[) .*[\[,][ \t]*+\n (?!\s*+.*\}[ \t]*+\n\s*+\{)
        # Or no other line is in sight, and this one is not closed, though it ends well within the block that was read.
        | (?!.*\}\s*+\Z) .{0,500000}+\s*+\Z
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Question:
    """A question, the text that it is asked of, and its right answers.

    Attributes:
        answers: Every text that counts as right. It is empty if the context has no answer.
        span: Where the answer to train on starts and ends, in the context's characters. None if it is not there.
        labelled: False if nobody has given its answers. It can then be answered, but not scored or learnt.
    """

    id: str
    question: str
    context: str
    answers: tuple[str, ...] = ()
    span: tuple[int, int] | None = None
    labelled: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.answers, str) and self.answers:  # each of its letters would count as an answer
            raise TypeError(f"answers is the string {shown(self.answers)}. Pass a tuple of strings, even for one.")


def read_questions(path: Source, *, need_answers: bool = True) -> list[Question]:
    """Read a file of questions: SQuAD's JSON, or JSON Lines, Parquet or CSV with a question in each record.

    An answer whose offset is off or missing is found by its text, in whole words first. Such answers are logged.

    Without `need_answers`, a question with no field for its answers is read as not `labelled`. So are all of them if
    none has an answer or is marked `is_impossible`, which is how test sets are published.
    """
    return questions_in(path, need_answers)


def questions_in(path: Source, need_answers: bool = True, whole_words: bool = True) -> list[Question]:
    """Only a stored run that was begun without `whole_words` has a use for that."""
    questions: list[Question] = []
    doubts: dict[str, list[str]] = {_MOVED: [], _LOST: [], _GUESSED: []}
    marked, splits = False, set()
    with opened(Path(path)) as stream:
        for where, fields in _records(stream):
            with placed(where):
                question, found = _question(fields, where, whole_words)
            if need_answers and not question.labelled:
                remedy = "Add them, or only answer the questions, with qa evaluate --predictions FILE."
                raise Fault(f'the question has no "answers" or "answer", and is not "is_impossible". {remedy}', where)
            questions.append(question)
            splits.add(str(fields.get("split")))
            marked |= bool(question.answers) or is_impossible(fields)
            for doubt in found:
                doubts[doubt].append(question.id)
        if not questions:
            raise Fault("there are no questions in it. Pass a file in SQuAD's format.")
        if need_answers and not marked:
            raise Fault(
                'no question has an answer. Add the answers, or mark as "is_impossible" the questions that have none. '
                "To only answer them, use qa evaluate --predictions FILE, or need_answers=False in Python."
            )
    check_one_split(path, splits)
    for doubt, ids in doubts.items():
        if ids:
            _log.warning("%s: answers %s: %d (%s).", path, doubt, len(ids), listed(ids))
    return questions if marked else [replace(one, labelled=False) for one in questions]


def has_unanswerable(questions: Iterable[Question]) -> bool:
    return any(one.labelled and not one.answers for one in questions)


def question_keys(questions: Iterable[Question]) -> list[tuple[str, str]]:
    """Two are equal if they ask the same of the same context, whatever their spacing and letter case."""
    folded = cache(lambda text: " ".join(text.casefold().split()))
    return [(folded(question.question), folded(question.context)) for question in questions]


def listed(ids: list[str]) -> str:
    distinct = list(dict.fromkeys(ids))
    return "id " + ", ".join(map(shown, distinct[:20])) + ", and more" * (len(distinct) > 20)


def _records(stream: Stream) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, record in records_in(stream, ["question", "context"], _ONE_OBJECT):
        fields = _fields(record, where or None)
        if "data" in fields and "question" not in fields:
            above = "" if where in ("", "line 1") else f"{where}, "
            for number, article in enumerate(_list(fields, "data", where or None), 1):
                yield from _asked_in(article, f"{above}article {number}")
        else:
            yield from _asked_in(fields, where or "line 1")


def _asked_in(record: Any, where: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each question's place, and its fields together with its paragraph's."""
    if "paragraphs" not in (fields := _fields(record, where)):
        yield where, fields
        return
    for count, paragraph in enumerate(_list(fields, "paragraphs", where), 1):
        shared = _fields(paragraph, inner := f"{where}, paragraph {count}")
        for turn, asked in enumerate(_list(shared, "qas", inner), 1):
            yield f"{inner}, question {turn}", {"context": shared.get("context"), **_fields(asked, inner)}


def _question(fields: dict[str, Any], where: str, whole_words: bool) -> tuple[Question, list[str]]:
    """Also return what is in doubt about its answers' places."""
    question, context = _string(fields, "question"), _string(fields, "context")
    gold = gold_in(fields, context)
    texts, spans, doubts = [], [], []
    for text, start in gold or []:
        if bare := checked_text(text, 0).strip():
            start = start if start is None else start + len(text) - len(text.lstrip())
            texts.append(text)
            if not (places := (places_of if whole_words else nearest_characters)(bare, context, start)):
                doubts.append(_LOST)
                continue
            spans.append(places[0])
            if start is None and len(places) > 1:
                doubts.append(_GUESSED)
            elif start not in (None, places[0][0]):
                doubts.append(_MOVED)
    labelled = bool(texts) or (gold is not None and not is_possible(fields))
    name = where if fields.get("id") in (None, "") else str(fields["id"])
    return Question(name, question, context, tuple(texts), spans[0] if spans else None, labelled), doubts


def _fields(record: Any, where: str | None) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise Fault(f"{shown(record)} should be an object. Pass a file in SQuAD's format.", where)
    return {name.casefold(): value for name, value in record.items()}


def _list(fields: dict[str, Any], name: str, where: str | None) -> list[Any]:
    if not isinstance(value := fields.get(name), list):
        raise Fault(f'"{name}" is {shown(value)}. Make it a list, as SQuAD has it.', where)
    return value


def _string(fields: dict[str, Any], name: str) -> str:
    if not isinstance(value := fields.get(name), str):
        raise Fault(f'"{name}" is {shown(value)}. Make it a string.')
    if not value.strip():
        raise Fault(f'"{name}" is empty. Fill it in, in every row if cells were merged, or remove the question.')
    return checked_text(value, 0)
