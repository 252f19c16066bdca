"""Read SQuAD 1.1 and 2.0, nested as published or flat as `datasets` exports it."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenbatch._support.reading.records import records_in
from evenbatch._support.reading.text import Fault, Stream, checked_text, opened, placed, shown
from evenbatch._support.types import Source

_log = logging.getLogger("evenbatch")
_ONE_OBJECT = re.compile(r'\s*\{(?:.*"paragraphs"\s*:|.*"data"\s*:\s*\[|(?!.*\}[ \t]*(\n|$)))')  # not JSON Lines


@dataclass(frozen=True, slots=True)
class Question:
    """`answers` is empty if it has none. `span` is where the first answer that is in the context starts and ends."""

    id: str
    question: str
    context: str
    answers: tuple[str, ...] = ()
    span: tuple[int, int] | None = None


def read_questions(path: Source) -> list[Question]:
    """An answer whose offset is off moves to the nearest occurrence of its text. Moved and missing ones are logged."""
    questions, moved, lost = [], [], []
    with opened(Path(path)) as stream:
        for where, record in _records(stream):
            with placed(where):
                question, offsets = _question(record, where)
            questions.append(question)
            moved += [question.id for given, found in offsets if found not in (None, given)]
            lost += [question.id for _, found in offsets if found is None]
        if not questions:
            raise Fault("there are no questions in it. Pass a file in SQuAD's format.")
    if moved:
        _log.warning(
            "%s: answers moved to the nearest occurrence of their text: %d (%s).", path, len(moved), listed(moved)
        )
    if lost:
        _log.warning("%s: answers that are not in their context: %d (%s).", path, len(lost), listed(lost))
    return questions


def listed(ids: list[str]) -> str:
    return "id " + ", ".join(map(shown, ids[:20])) + ", and more" * (len(ids) > 20)


def _records(stream: Stream) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, record in records_in(stream, ["question", "context"], _ONE_OBJECT):
        if where:
            yield from _asked_in(record, where)
        else:
            for number, article in enumerate(_list(_fields(record, None), "data", None), 1):
                yield from _asked_in(article, f"article {number}")


def _asked_in(record: Any, where: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each question's place, and its fields together with its paragraph's."""
    if "paragraphs" not in (fields := _fields(record, where)):
        yield where, fields
        return
    for count, paragraph in enumerate(_list(fields, "paragraphs", where), 1):
        shared = _fields(paragraph, inner := f"{where}, paragraph {count}")
        for turn, asked in enumerate(_list(shared, "qas", inner), 1):
            yield f"{inner}, question {turn}", {"context": shared.get("context"), **_fields(asked, inner)}


def _question(fields: dict[str, Any], where: str) -> tuple[Question, list[tuple[int | None, int | None]]]:
    """Also return each answer's offset as given, and as found."""
    question, context = _string(fields, "question"), _string(fields, "context")
    impossible = str(fields.get("is_impossible")).lower() in ("true", "1")
    answers = [] if impossible else fields.get("answers")
    if isinstance(answers, dict):
        texts = _list(columns := _fields(answers, None), "text", None)
        starts = _list(columns, "answer_start", None) if "answer_start" in columns else [None] * len(texts)
        if len(starts) != len(texts):
            raise Fault(f"there are {len(texts)} answers and {len(starts)} offsets. Give each answer one.")
        answers = [{"text": text, "answer_start": start} for text, start in zip(texts, starts, strict=True)]
    if not isinstance(answers, list):
        raise Fault(f'"answers" is {shown(answers)}. Make it a list, and an empty one if there is no answer.')

    texts, spans, offsets = [], [], []
    for answer in (_fields(answer, None) for answer in answers):
        text, start = _string(answer, "text"), _offset(answer.get("answer_start"))
        if text.strip():
            start = start if start is None else start + len(text) - len(text.lstrip())
            span = _nearest(context, text.strip(), start or 0)
            texts.append(text)
            spans += [span] if span else []
            offsets.append((start, span[0] if span else None))
    return Question(str(fields.get("id", where)), question, context, tuple(texts), spans[0] if spans else None), offsets


def _nearest(context: str, text: str, start: int) -> tuple[int, int] | None:
    if found := [at for at in (context.find(text, start), context.rfind(text, 0, start + len(text))) if at >= 0]:
        at = min(found, key=lambda at: abs(at - start))
        return at, at + len(text)
    loosely = re.finditer(r"\s+".join(map(re.escape, text.split())), context)  # its line ends may have been changed
    return min((match.span() for match in loosely), key=lambda span: abs(span[0] - start), default=None)


def _offset(value: Any) -> int | None:
    try:
        return None if value is None else min(max(int(value), 0), 1 << 40)
    except (ValueError, TypeError, OverflowError):
        raise Fault(f'"answer_start" is {shown(value)}. Make it a count of characters, or leave it out.') from None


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
    return checked_text(value, 0)
