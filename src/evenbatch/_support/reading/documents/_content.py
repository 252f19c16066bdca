"""Read a message's content, which is text or a list of parts, with the stretches of it that are not to be learnt."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from evenbatch._support.reading.documents._fields import Fields, decoded, fields_of, pop_mark
from evenbatch._support.reading.marks import refuse_unread_marks
from evenbatch._support.reading.text import Fault, shown

_REASONING, _TEXT, _CALL = range(3)  # in the order in which templates write them
_PART_TYPES = {
    **dict.fromkeys(("reasoning", "thinking", "reasoning_text"), _REASONING),
    **dict.fromkeys(("text", "input_text", "output_text"), _TEXT),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), _CALL),
}
_MEDIA = ("image", "audio", "video", "input_image", "input_audio")
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning")

Span = tuple[int, int]


@dataclass(frozen=True)
class Text:
    """`masked` has the spans of characters that are read but not learnt."""

    text: str = ""
    masked: tuple[Span, ...] = ()

    @property
    def is_all_masked(self) -> bool:
        return sum(stop - start for start, stop in self.masked) == len(self.text)

    def extended(self, text: str, learnt: bool) -> "Text":
        span = (len(self.text), len(self.text) + len(text))
        return Text(self.text + text, self.masked if learnt or not text else (*self.masked, span))


@dataclass(frozen=True)
class Content:
    reasoning: Text
    answer: Text
    calls: list[Any]


def is_parts(content: Any) -> bool:
    """Whether a tool's reply is a list of parts, and not data that happens to be a list."""
    if not (content and isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return False
    if any(str(part.get("type")).removesuffix("_url") in _MEDIA and len(part) <= 2 for part in content):
        return True
    return all(part.get("type") == "text" and fields_of(part).keys() <= {"type", *_TEXT_KEYS} for part in content)


def content_of(content: str | list[Any], ignored: Collection[str]) -> Content:
    if isinstance(content, str):
        return Content(Text(), Text(content), [])
    texts, calls, latest = [Text(), Text()], [], _REASONING
    for given in content:
        part = {"text": given} if isinstance(given, str) else fields_of(given, ignored)
        kind = _PART_TYPES.get(str(part.get("type", "text")).casefold())
        if kind is None:
            raise Fault(
                f"a part of a message has the type {shown(part['type'])}, and only text, reasoning and tool_call can "
                "be read. Remove the part, or the record."
            )
        if kind == _REASONING and "reasoning" in ignored:
            continue
        learnt = pop_mark(part) is not False
        refuse_unread_marks(part)
        if kind == _CALL:
            if not learnt:
                raise Fault('a tool call is marked as not to be learnt. Give it a message of its own, of "weight": 0.')
            calls.append(decoded(part.get("value", part.get("tool_call", part))))
        elif text := _text_of(part, given):
            if kind < latest:
                raise Fault("a template writes reasoning, then text, then tool calls. Put the parts in that order.")
            texts[kind] = texts[kind].extended(text, learnt)
        else:
            continue
        latest = kind
    return Content(texts[_REASONING], texts[_TEXT], calls)


def _text_of(part: Fields, given: Any) -> str:
    text = next((part[key] for key in _TEXT_KEYS if key in part), None)
    if not isinstance(text, str):
        raise Fault(f'the part {shown(given)} needs a "text". Correct it.')
    return text


def with_details(text: Text, details: Any) -> Text:
    """Follow axolotl's `train_detail`. Its last offsets are inclusive, and what it does not list is not learnt."""
    learnt = []
    for detail in map(fields_of, details if isinstance(details, list) else [None]):
        first, last = detail.get("begin_offset"), detail.get("end_offset")
        if not (isinstance(first, int) and isinstance(last, int) and 0 <= first <= last and first < len(text.text)):
            raise Fault(f'{shown(details)} is not a list of "begin_offset", "end_offset" and "train" in the content.')
        if pop_mark(detail):
            learnt.append((first, last + 1))
    return Text(text.text, tuple(without([(0, len(text.text))], without(sorted(learnt), list(text.masked)))))


def without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """What is left of the spans once the holes are cut out."""
    left = []
    for start, stop in spans:
        for hole_start, hole_stop in sorted(holes):
            if hole_start < stop and hole_stop > start:
                left.append((start, hole_start))
                start = hole_stop
        left.append((start, stop))
    return [(start, stop) for start, stop in left if start < stop]
