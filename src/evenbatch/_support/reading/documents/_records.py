"""Turn a record into documents, with the parts that are targets."""

import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from evenbatch._support.reading.documents._fields import (
    MARKS,
    Fields,
    decoded,
    fields_of,
    pop_mark,
    pop_string,
    refuse_unread_prompts,
    truth_of,
)
from evenbatch._support.reading.documents._messages import Message, messages_in, tools_in
from evenbatch._support.reading.documents._passages import Passage, Tokenized, passages_of
from evenbatch._support.reading.documents._token_records import tokenized
from evenbatch._support.reading.documents._vocabulary import Vocabulary
from evenbatch._support.reading.marks import is_blank, refuse_unread_marks
from evenbatch._support.reading.splits import is_held_out, is_training, mixed_splits
from evenbatch._support.reading.text import Fault, checked_text, named, placed, shown

_CONVERSATIONS = ("messages", "conversations", "conversation")
_USUAL_KINDS = (
    ("input_ids",),
    *((name,) for name in _CONVERSATIONS),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "instances"),
    ("segments",),
    ("text",),
)
# Other names for the fields of those: Dolly's, ms-swift's, and those of TRL's preference data.
_OTHER_NAMES: dict[tuple[str, ...], tuple[str, ...]] = {
    **{(asked, "response"): ("instruction", "output") for asked in ("instruction", "prompt", "query", "question")},
    ("question", "answer"): ("instruction", "output"),
    ("input", "output"): ("instruction", "output"),
    ("prompt", "chosen"): ("prompt", "completion"),
    ("chosen",): ("messages",),
}
KINDS = (*_USUAL_KINDS, *_OTHER_NAMES)  # the fields that make each kind of record
_RECORD_MARKS = ("label", "kto_tag", *MARKS)  # the first two are KTO's, in TRL and ms-swift, and in LLaMA-Factory
_SYSTEM = ("system", "system_prompt", "system_message")
_LAST_ANSWER = ("chosen", "completion", "response")
_MOST_NAMED = 100
_log = logging.getLogger("evenbatch")


class Record(NamedTuple):
    path: Path
    where: str
    value: Any


@dataclass
class Tally:
    """What was read and not used. `left_out` counts the records that say that they are not to be learnt."""

    left_out: int = 0
    unused: dict[str, None] = field(default_factory=dict)  # fields' names, in order
    splits: dict[str, str] = field(default_factory=dict)  # the place of each one's first record

    def note_unused(self, names: Collection[str]) -> None:
        if names and len(self.unused) < _MOST_NAMED:
            self.unused |= dict.fromkeys(list(names)[:_MOST_NAMED])

    def add(self, later: "Tally") -> None:
        self.left_out += later.left_out
        self.note_unused(later.unused)
        for split, where in later.splits.items():
            self.splits.setdefault(split, where)

    def check_splits(self) -> None:
        if mixed := mixed_splits(self.splits):
            raise ValueError(
                f'{[*self.splits.values()][-1]}: "split" is "{mixed[0]}" in some records and "{mixed[-1]}" in others, '
                "so held-out records would be learnt. Give each split a file of its own, or pass --ignore split."
            )

    def report(self) -> None:
        if self.left_out:
            _log.warning("Left out records that are marked as not to be learnt, or have no target: %d.", self.left_out)
        if self.unused:
            _log.warning("These fields were not used: %s.", ", ".join(map(shown, self.unused)))


class Records:
    """A field is taken out of its record when it is used, so what remains is what went unused."""

    def __init__(self, vocabulary: Vocabulary, column: str | None, as_chat: bool, ignored: Collection[str]) -> None:
        self.column, self.tally = column, Tally()
        self._vocabulary, self._as_chat = vocabulary, as_chat
        self._ignored = {name.casefold() for name in ignored}

    def passages(self, item: Passage | Record) -> list[Passage | Tokenized]:
        if isinstance(item, Passage):
            return [item]
        passages: list[Passage | Tokenized] = []
        with named(item.path), placed(item.where):
            for document in self._documents(item):
                if isinstance(document, Passage):
                    checked_text(document.text, 0)
                if isinstance(document, Passage) and document.targets is None:
                    passages += passages_of([document.text], None)
                else:
                    passages.append(document)
        return passages

    def _documents(self, record: Record) -> list[Passage | Tokenized]:
        value = record.value
        if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise Fault('this is not an object. Write each document as in {"text": "..."}.')
        fields = fields_of(value, self._ignored)
        split = str(fields.get("split", "")).strip().casefold()
        if (is_training(split) or is_held_out(split)) and split not in self.tally.splits:
            self.tally.splits[split] = f"{record.path}, {record.where}"
        documents = self._read(fields)
        self.tally.left_out += not documents
        self.tally.note_unused([name for name, value in fields.items() if not is_blank(value)])
        return documents

    def _read(self, fields: Fields) -> list[Passage | Tokenized]:
        kind = self._kind_of(fields)
        if self.column or kind == "text":
            return [_plain_text(fields, kind)]
        if kind == "input_ids":
            document = tokenized(fields, self._vocabulary)
            return [document] if document.targets.any() or not len(document.ids) else []
        if pop_mark(fields, _RECORD_MARKS) is False:
            fields.clear()
            return []
        refuse_unread_marks(fields)
        if kind in _CONVERSATIONS:
            passages = self._conversation(self._with_last_answer(fields, kind), fields)
        elif kind == "segments":
            passages = _segments(fields)
        else:
            passages = self._instructions(fields) if kind == "instruction" else self._completion(fields)
        documents = list(passages)
        if documents:
            refuse_unread_prompts(fields, "\n".join(document.text for document in documents))
        return [*documents]

    def _kind_of(self, fields: Fields) -> str:
        kinds = [(self.column.casefold(),)] if self.column else _USUAL_KINDS
        present = [kind for kind in kinds if fields.keys() >= set(kind)]
        if not self.column and not _are_segments(fields.get("segments")):  # a transcript's, beside its text
            present = [kind for kind in present if kind != ("segments",)]
        if not (present or self.column) and (renamed := _rename_to_usual(fields)):
            return renamed[0]
        if not present:
            wanted = '"text", no "prompt" and "completion", and no "messages"'
            raise Fault(
                f"there is no {shown(self.column) if self.column else wanted}, only {shown(list(fields))}. Add it, or "
                "name the text with --column."
            )
        # A table has every column in every row, and leaves those of other kinds empty.
        return next((kind for kind in present if any(fields[name] != "" for name in kind)), present[-1])[0]

    def _pop_messages(self, fields: Fields, name: str, role: str) -> list[Message]:
        """A field that is text, a message or a list of messages."""
        if isinstance(fields[name], list | dict):
            given = fields.pop(name)
            return messages_in(given if isinstance(given, list) else [given], self._ignored)
        return messages_in([{"role": role, "content": pop_string(fields, name)}])

    def _with_last_answer(self, fields: Fields, kind: str) -> list[Message]:
        """A conversation that ends with a question may have its answer in a field of its own."""
        messages = messages_in(fields.pop(kind), self._ignored)
        name = next((name for name in _LAST_ANSWER if not is_blank(fields.get(name))), None)
        if name is None or not messages or messages[-1].role == "assistant":
            return messages
        answer = self._pop_messages(fields, name, "assistant")
        return answer if answer[:-1] == messages else messages + answer

    def _conversation(self, messages: list[Message], fields: Fields) -> Iterator[Passage]:
        if not any(message.role == "assistant" for message in messages):
            raise Fault('no message has the role "assistant", so there is nothing to learn. Add one, or remove this.')
        if messages[0].role != "system" and (system := _pop_system(fields)):
            messages = [Message("system", system), *messages]
        tools = tools_in(fields.pop("tools", None) or fields.pop("functions", None))
        for message in messages:
            unread = {name: value for name, value in message.rest.items() if not self._vocabulary.chat.reads(name)}
            refuse_unread_prompts(unread, message.content)
            self.tally.note_unused([f"messages.{name}" for name in unread if name != "tool_call_id"])
        for text, targets in self._vocabulary.chat.documents(messages, tools):
            yield Passage(text, targets=targets, framed=True)

    def _completion(self, fields: Fields) -> Iterator[Passage]:
        has_messages = list in (type(fields["prompt"]), type(fields["completion"]))
        if isinstance(fields["prompt"], str):
            prompt = fields["prompt"]
            added = [text for text in _pop_inputs(fields) if not _is_filled_in(text, prompt)]
            fields["prompt"] = "\n\n".join([prompt, *added])
        if self._as_chat or has_messages:
            asked = [replace(message, target=False) for message in self._pop_messages(fields, "prompt", "user")]
            answer = self._pop_messages(fields, "completion", "assistant")
            repeats_prompt = len(answer) > len(asked) and all(map(_says_the_same, asked, answer))
            yield from self._conversation(asked + answer[len(asked) * repeats_prompt :], fields)
            return
        prompt, completion = pop_string(fields, "prompt"), pop_string(fields, "completion")
        if added:
            prompt += "\n\n"
        if (system := _pop_system(fields)) and not _is_filled_in(system, prompt):
            prompt = f"{system}\n\n{prompt}"
        yield Passage(prompt + completion, targets=[(len(prompt), len(prompt) + len(completion))])

    def _instructions(self, fields: Fields) -> Iterator[Passage]:
        instruction, history = pop_string(fields, "instruction"), decoded(fields.pop("history", None) or [])
        if not (isinstance(history, list) and all(map(_is_pair, history))):
            raise Fault(f'"history" is {shown(history)}. Make it a list of pairs, each a question and its answer.')
        system, inputs = _pop_system(fields), _pop_inputs(fields)
        tools = fields.pop("tools", None) if self._as_chat else None
        for case_inputs, output in self._cases(fields):
            turns = [*history, ("\n\n".join([instruction, *inputs, *case_inputs]), output)]
            if self._as_chat:
                roles = ("user", "assistant")
                given = [{"role": roles[at], "content": turn[at]} for turn in turns for at in (0, 1)]
                yield from self._conversation(messages_in(given), {"system": system, "tools": tools})
                continue
            text, targets = system + "\n\n" if system else "", []
            for number, (question, answer) in enumerate(turns, 1):
                is_last = number == len(turns)  # which gets its end as a token
                end, gap = ("", "") if is_last else (self._vocabulary.end_text, "\n\n")
                start = len(text) + len(question) + 2
                text += f"{question}\n\n{answer}{end}{gap}"
                targets.append((start, len(text) - len(gap)))
            yield Passage(text, targets=targets)

    def _cases(self, fields: Fields) -> Iterator[tuple[list[str], str]]:
        """Each output of an instruction, after the inputs that are its alone."""
        if "instances" not in fields or (is_blank(fields["instances"]) and "output" in fields):
            yield [], pop_string(fields, "output")
            return
        cases = decoded(fields.pop("instances"))
        if not (cases and isinstance(cases, list) and all(isinstance(case, dict) for case in cases)):
            raise Fault('"instances" is not a list of objects with an "output". Correct it, or remove the record.')
        for case in (fields_of(case, self._ignored) for case in cases):
            inputs, output = _pop_inputs(case), pop_string(case, "output")
            if pop_mark(case, _RECORD_MARKS) is not False:
                refuse_unread_marks(case)
                refuse_unread_prompts(case, "\n".join(inputs))
                yield inputs, output


def _plain_text(fields: Fields, name: str) -> Passage:
    """It has no answer to reject, so a "label" is its class. A "weight" may be a score, but hardly one of 0."""
    text = pop_string(fields, name)
    if mark := next((mark for mark in MARKS if truth_of(fields.get(mark)) is False), None):
        raise Fault(
            f'"{mark}" is {shown(fields[mark])}, which may mark this text as not to be learnt. Remove such records, '
            f"or pass --ignore {mark}."
        )
    return Passage(text)


def _rename_to_usual(fields: Fields) -> tuple[str, ...] | None:
    """If the fields are those of a kind under other names, give them its names, and return those."""
    for names, usual in _OTHER_NAMES.items():
        if fields.keys() >= set(names) and (len(names) > 1 or isinstance(fields[names[0]], list)):
            values = [fields.pop(name) for name in names]
            if len(names) > 1 and any(isinstance(value, list) for value in values):
                usual = ("prompt", "completion")  # the only pair that may hold messages
            fields.update(zip(usual, values, strict=True))
            return usual
    return None


def _are_segments(value: Any) -> bool:
    segments = decoded(value)
    return isinstance(segments, list) and bool(segments) and fields_of(segments[0]).keys() == {"label", "text"}


def _segments(fields: Fields) -> Iterator[Passage]:
    """axolotl's form with no template: the texts are joined as they are, and those with a true label are learnt."""
    text, targets = "", []
    for segment in map(fields_of, decoded(fields.pop("segments"))):
        start = len(text)
        text += pop_string(segment, "text")
        if (learnt := pop_mark(segment, ["label"])) is None:
            raise Fault('a segment has no "label". Make it true to learn the text, or false not to.')
        if learnt:
            targets.append((start, len(text)))
    if targets:
        yield Passage(text, targets=targets, framed=True)


def _pop_system(fields: Fields) -> str:
    return next((pop_string(fields, name) for name in _SYSTEM if not is_blank(fields.get(name))), "")


def _pop_inputs(fields: Fields) -> list[str]:
    return [pop_string(fields, name) for name in ("context", "input") if fields.get(name, "") not in ("", [])]


def _is_filled_in(text: str, prompt: str) -> bool:
    """Whether a prompt was made from this field. A short text must stand alone, or it could be there by chance."""
    text = text.strip()
    if len(text) > 20:
        return text in prompt
    return bool(re.search(rf"(^|: ){re.escape(text)} *$", prompt, re.MULTILINE))


def _is_pair(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)


def _says_the_same(first: Message, second: Message) -> bool:
    return (first.role, first.content) == (second.role, second.content)
