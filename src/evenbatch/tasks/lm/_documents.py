"""Read text files and records as passages of text, with the parts that are targets."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from evenbatch._support.reading.parquet import is_parquet
from evenbatch._support.reading.records import records_in
from evenbatch._support.reading.text import BLOCK, Fault, checked_text, opened, placed, shown, text_of
from evenbatch.tasks.lm._chat import Chat

_PASSAGE = 1 << 15  # characters. The tokenizer needs some hundred bytes for each.
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Passage:
    """A document, or part of a long one."""

    text: str
    first: bool = True
    last: bool = True
    targets: list[tuple[int, int]] | None = None  # spans of characters, or None for all
    framed: bool = False  # a chat template has put in the special tokens


def passages_in(path: Path, chat: Chat, column: str | None, separator: str | None) -> Iterator[Passage]:
    with opened(path) as stream:
        looks_like_json = re.match(rb'\W{0,8}\{\s*"\w+"\s*:', stream.peek(256))
        if not (column or looks_like_json or _JSON_NAME.search(path.name) or is_parquet(stream)):
            yield from _in_text(_chunks(text_of(stream)), separator)
            return
        for where, record in records_in(stream, [column or "text"]):
            with placed(where):
                for passage in _in_record(record, chat, column):
                    checked_text(passage.text, 0)
                    yield passage


def _chunks(text: io.TextIOWrapper) -> Iterator[str]:
    line = 1
    while chunk := text.read(BLOCK):
        if line == 1 and "\0" in chunk[:1024]:
            raise Fault("it is not text. Pass text files, or JSON Lines.")
        yield checked_text(chunk, line, "lines")
        line += chunk.count("\n")


def _in_text(chunks: Iterator[str], separator: str | None) -> Iterator[Passage]:
    """Split at each separator. A long document is cut between words, where that does not change its tokens."""
    held, first, margin = "", True, len(separator or "")
    for chunk in chain(chunks, [None]):
        *ended, held = (held + (chunk or "")).split(separator) if separator else [held + (chunk or "")]
        for number, text in enumerate([*ended, held]):
            last, start = number < len(ended) or chunk is None, 0
            while len(text) - start > _PASSAGE + margin:
                gap = _LAST_WORD_GAP.match(text, start, start + _PASSAGE)
                end = gap.end() if gap else start + _PASSAGE
                yield Passage(text[start:end], first, last=False)
                start, first = end, False
            held = text[start:]
            if last:
                if held.strip() or not first or not separator:  # blank text between separators is no document
                    yield Passage(held, first)
                held, first = "", True


def _in_record(record: Any, chat: Chat, column: str | None) -> Iterator[Passage]:
    if not isinstance(record, dict):
        raise Fault('this is not an object. Write each document as in {"text": "..."}.')
    fields = {name.casefold(): value for name, value in record.items() if value is not None}
    if column is None and "messages" in fields:
        text, targets = chat.rendered(fields["messages"], tools=fields.get("tools"))
        yield Passage(text, targets=targets, framed=True)
    elif column is None and isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
        text, targets = chat.rendered(fields["prompt"] + fields["completion"], skip=len(fields["prompt"]))
        yield Passage(text, targets=targets, framed=True)
    elif column is None and {"prompt", "completion"} <= fields.keys():
        yield _answered(_string(fields, "prompt"), _string(fields, "completion"))
    elif column is None and "instruction" in fields and fields.keys() & {"output", "instances"}:
        cases = fields.get("instances", [fields])
        if not (cases and isinstance(cases, list) and all(isinstance(case, dict) for case in cases)):
            raise Fault('"instances" is not a list of objects with an "output". Correct it, or remove the record.')
        for case in cases:
            asked = [_string(fields, "instruction"), *([_string(case, "input")] if case.get("input") else [])]
            yield _answered("".join(part + "\n\n" for part in asked), _string(case, "output"))
    elif (column or "text").casefold() in fields:
        yield from _in_text(iter([_string(fields, (column or "text").casefold())]), None)
    else:
        wanted = shown(column) if column else '"text", no "prompt" and "completion", and no "messages"'
        raise Fault(f"there is no {wanted}, only {shown(list(fields))}. Add it, or name the text with --column.")


def _answered(prompt: str, completion: str) -> Passage:
    return Passage(prompt + completion, targets=[(len(prompt), len(prompt) + len(completion))])


def _string(fields: dict[str, Any], name: str) -> str:
    if not isinstance(text := fields.get(name), str):
        raise Fault(f"{shown(name)} is {shown(text)}. Make it a string.")
    return text
