"""Turn a record into documents, with the parts that are targets."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.text import Fault, shown
from evenbatch._support.types import Ints
from evenbatch.tasks.lm._chat import Chat
from evenbatch.tasks.lm._messages import Message, decoded, fields_of, messages_in, tools_in
from evenbatch.tensors._internal import IGNORED

_CONVERSATIONS = ("messages", "conversations", "conversation")
# The fields that make each kind of record.
KINDS = (
    ("input_ids",),
    *((name,) for name in _CONVERSATIONS),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "instances"),
    ("text",),
)
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_MOST_NAMED = 100
_log = logging.getLogger("evenbatch")


@dataclass(frozen=True)
class Passage:
    """A document, or part of a long one."""

    text: str
    first: bool = True
    last: bool = True
    targets: list[tuple[int, int]] | None = None  # spans of characters, or None for all
    framed: bool = False  # a chat template has put in the special tokens


@dataclass(frozen=True)
class Tokenized:
    """A document that came as tokens."""

    ids: Ints
    targets: NDArray[np.bool_]


class Records:
    """A field is taken out of its record when it is used, so what remains is what went unused.

    `left_out` counts the records that say that they are not to be learnt.
    """

    def __init__(self, tokenizer: Any, column: str | None, as_chat: bool) -> None:
        self.column, self.left_out = column, 0
        self._chat, self._as_chat, self._end = Chat(tokenizer), as_chat, tokenizer.eos_token or ""
        self._largest = max(tokenizer.get_vocab().values())
        self._unused: dict[str, None] = {}
        self._calls_as_text = False

    def documents(self, record: Any) -> list[Passage | Tokenized]:
        if not isinstance(record, dict):
            raise Fault('this is not an object. Write each document as in {"text": "..."}.')
        fields = fields_of(record)
        if (label := str(fields.get("label")).strip().casefold()) in ("true", "false") and self.column != "label":
            del fields["label"]
            if label == "false":
                self.left_out += 1
                return []
        documents = list(self._read(fields))
        self.left_out += not documents
        self._note([name for name, value in fields.items() if value not in ("", [], {})])
        return documents

    def report(self) -> None:
        if self.left_out:
            _log.warning('Left out records with "label": false, or with no target: %d.', self.left_out)
        if self._unused:
            _log.warning("These fields were not used: %s.", ", ".join(map(shown, self._unused)))
        if self._calls_as_text:
            _log.warning("The chat template has no form for tool calls, so they were written as <tool_call> text.")
        for kind, count in self._chat.dropped.items():
            _log.warning("The chat template left out %s: %d.", kind, count)

    def _note(self, unused: list[str]) -> None:
        if len(self._unused) < _MOST_NAMED:
            self._unused |= dict.fromkeys(unused[:_MOST_NAMED])

    def _read(self, fields: dict[str, Any]) -> Iterator[Passage | Tokenized]:
        kinds = [(self.column.casefold(),)] if self.column else KINDS
        present = [kind for kind in kinds if fields.keys() >= set(kind)]
        if not present:
            wanted = '"text", no "prompt" and "completion", and no "messages"'
            raise Fault(
                f"there is no {shown(self.column) if self.column else wanted}, only {shown(list(fields))}. Add it, or "
                "name the text with --column."
            )
        # A table has every column in every row, and leaves those of other kinds empty.
        name = next((kind for kind in present if any(fields[name] != "" for name in kind)), present[-1])[0]
        if self.column or name == "text":
            yield Passage(_string(fields, name))
        elif name == "input_ids":
            if (document := self._tokenized(fields)).targets.any() or not len(document.ids):
                yield document
        elif name in _CONVERSATIONS:
            yield from self._conversation(messages_in(fields.pop(name)), fields)
        elif name == "instruction":
            yield from self._instructions(fields)
        elif self._as_chat or list in (type(fields["prompt"]), type(fields["completion"])):
            asked = [replace(message, target=False) for message in _side(fields, "prompt", "user")]
            yield from self._conversation(asked + _side(fields, "completion", "assistant"), fields)
        else:
            prompt, completion = _string(fields, "prompt"), _string(fields, "completion")
            yield Passage(prompt + completion, targets=[(len(prompt), len(prompt) + len(completion))])

    def _conversation(self, messages: list[Message], fields: dict[str, Any]) -> Iterator[Passage]:
        if not any(message.role == "assistant" for message in messages):
            raise Fault('no message has the role "assistant", so there is nothing to learn. Add one, or remove this.')
        if fields.get("system") and messages[0].role != "system":
            messages = [Message("system", _string(fields, "system")), *messages]
        tools, template = tools_in(fields.pop("tools", None) or fields.pop("functions", None)), self._chat.template
        others = {name for message in messages for name in message.rest} - {"tool_call_id"}
        self._note([f"messages.{name}" for name in sorted(others) if not template.mentions(name)])
        self._calls_as_text |= not template.takes_calls and any(message.calls for message in messages)
        for text, targets in self._chat.documents(messages, tools):
            yield Passage(text, targets=targets, framed=True)

    def _instructions(self, fields: dict[str, Any]) -> Iterator[Passage]:
        instruction, history = _string(fields, "instruction"), decoded(fields.pop("history", None) or [])
        if not (isinstance(history, list) and all(map(_is_pair, history))):
            raise Fault(f'"history" is {shown(history)}. Make it a list of pairs, each a question and its answer.')
        cases = [fields_of(case) for case in _instances(fields)] if "instances" in fields else [fields]
        shared = {name: fields.pop(name) for name in ("system", "tools")[: 1 + self._as_chat] if fields.get(name)}
        for case in cases:
            asked = "\n\n".join([instruction, *([_string(case, "input")] if case.get("input") else [])])
            turns = [*history, (asked, _string(case, "output"))]
            if self._as_chat:
                roles = ("user", "assistant")
                given = [{"role": roles[at], "content": turn[at]} for turn in turns for at in (0, 1)]
                yield from self._conversation(messages_in(given), dict(shared))
                continue
            text, targets = _string(dict(shared), "system") + "\n\n" if shared else "", []
            for number, (question, answer) in enumerate(turns, 1):
                end, gap = ("", "") if number == len(turns) else (self._end, "\n\n")  # the last gets its end as a token
                start = len(text) + len(question) + 2
                text += f"{question}\n\n{answer}{end}{gap}"
                targets.append((start, len(text) - len(gap)))
            yield Passage(text, targets=targets)

    def _tokenized(self, fields: dict[str, Any]) -> Tokenized:
        ids = _numbers(fields, "input_ids", None)
        real = (
            _numbers(fields, "attention_mask", len(ids)) != 0 if "attention_mask" in fields else np.ones(len(ids), bool)
        )
        targets = real.copy()
        if "labels" in fields:
            labels = _numbers(fields, "labels", len(ids))
            targets &= labels != IGNORED
            if (labels != ids)[targets].any():
                raise Fault(f'"labels" differ from "input_ids". Make each the same id, not shifted, or {IGNORED}.')
        for name in _MASKS:
            if name in fields:
                targets &= _numbers(fields, name, len(ids)) != 0
        if len(wrong := ids[real & ((ids < 0) | (ids > self._largest))]):
            raise Fault(f'"input_ids" has {wrong[0]}, which the tokenizer lacks. Pass the one that made them.')
        return Tokenized(ids[real], targets[real])


def _side(fields: dict[str, Any], name: str, role: str) -> list[Message]:
    if isinstance(fields[name], list):
        return messages_in(fields.pop(name))
    return messages_in([{"role": role, "content": _string(fields, name)}])


def _is_pair(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)


def _instances(fields: dict[str, Any]) -> list[Any]:
    cases = decoded(fields.pop("instances"))
    if not (cases and isinstance(cases, list) and all(isinstance(case, dict) for case in cases)):
        raise Fault('"instances" is not a list of objects with an "output". Correct it, or remove the record.')
    return cases


def _string(fields: dict[str, Any], name: str) -> str:
    if not isinstance(text := fields.pop(name, None), str):
        raise Fault(f"{shown(name)} is {shown(text)}. Make it a string.")
    return text


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63 and value % 1 == 0


def _numbers(fields: dict[str, Any], name: str, length: int | None) -> Ints:
    given = decoded(fields.pop(name))
    if not (isinstance(given, list | tuple) and all(map(_is_whole, given))):
        raise Fault(f"{shown(name)} is {shown(given)}. Make it one list of whole numbers.")
    if length not in (None, len(given)):
        raise Fault(f'{shown(name)} has {len(given)} values, and "input_ids" {length}. Give it one for each token.')
    return np.array(given, np.int64)
