"""Read SQuAD 1.1 and 2.0, nested as published or flat as `datasets` exports it."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from evenbatch._support.reading.records import document_of, records_of
from evenbatch._support.reading.text import Fault, blocks_of, checked_text, opened, shown, text_of
from evenbatch._support.types import Source

_log = logging.getLogger("evenbatch")
_RECORD_ON_A_LINE = re.compile(r'\s*\{(?!.*"paragraphs"\s*:)(?!.*"data"\s*:\s*\[).*\}[ \t]*(\n|$)')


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
        for where, record in _records(blocks_of(text_of(stream))):
            try:
                question, offsets = _question(record, where)
            except Fault as fault:
                raise Fault(fault.problem, where) from None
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


def _records(blocks: Iterator[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each question's place, and its fields together with its paragraph's."""
    head = next(blocks, "")
    blocks = chain([head], blocks)
    if head.lstrip().startswith("{") and not _RECORD_ON_A_LINE.match(head):
        records, unit = enumerate(_list(_fields(document_of(blocks), None), "data", None), 1), "article"
    else:
        records, unit = records_of(blocks)  # type: ignore[assignment]
    for number, record in records:
        fields = _fields(record, where := f"{unit} {number}")
        if "paragraphs" not in fields:
            yield where, fields
            continue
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
