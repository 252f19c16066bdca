"""Find the targets in a conversation: for each answer, what the model must write once it is prompted for one.

The conversation is rendered again with a mark on each part of each message, which shows where the parts went. An answer
starts where the text after the message before it stops following the template's generation prompt. It ends as it would
if it were the last. That holds for any template, and takes time in proportion to the text.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any

from evenbatch._support.reading.documents import Message, Span, Tools, without
from evenbatch._support.reading.text import Fault, shown
from evenbatch.tasks.lm._frames import Frame, Turns, plain_turns
from evenbatch.tasks.lm._template import ANSWER, OTHER_TEMPLATE, QUESTION, Template

_MARK = re.compile(r"zq(\d+)([a-z]\d*)qz")  # a message's number, and its part. Letters survive any template's escaping.
_START, _END, _REASONING, _CALL = "s", "e", "r", "c"
_PIECE = re.compile(r"<[^<>\s]+>|\w+|\S")
_OPENING = re.compile(r"\s*(?:<\w*think>\s*)?")
_MOST_REMEMBERED = 256
_LOST = 'the answers cannot be found in what the chat template gives. Use "prompt" and "completion".'


@dataclass(frozen=True)
class _Outline:
    """A rendered conversation, and for each message the places of its parts."""

    text: str
    places: list[dict[str, int]]

    def after(self, message: int) -> str:
        return self.text[max(self.places[message].values(), default=len(self.text)) :]


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._prompts: dict[tuple[str, str, bool], str] = {}
        self._frames: dict[Turns, Frame] = {}

    @cached_property
    def template(self) -> Template:
        return Template(self._tokenizer)

    def reads(self, field: str) -> bool:
        return self.template.mentions(field)

    def documents(self, messages: list[Message], tools: Tools) -> Iterator[tuple[str, list[Span]]]:
        """Yield the text with its targets' spans. Each answer that is a target is in one of them.

        Many templates keep the reasoning of the latest turn alone. An earlier answer is then learnt from a further
        document, which ends with it. Anything else that a template leaves out is refused.
        """
        messages = self.template.adapted(messages, tools)
        turns = plain_turns(messages, tools)
        if turns and turns in self._frames:
            text = self.template.text(messages)
            if targets := self._frames[turns].targets_in(text, messages):
                yield text, targets
                return
        wanted = [at for at, message in enumerate(messages) if message.target]
        while wanted:
            outline = self._outline(messages, tools)
            incomplete = _incomplete(messages, outline)
            if answers := [at for at in wanted if at not in incomplete]:
                text, spans = self._document(messages, tools, outline, answers)
                if turns and not incomplete and text == outline.text:
                    self._remember_frame(turns, outline, dict(zip(answers, spans, strict=True)))
                holes = [
                    hole for at, span in zip(answers, spans, strict=True) for hole in _holes(messages[at], text, span)
                ]
                yield text, without(spans, holes) if holes else spans
            wanted = [at for at in wanted if at in incomplete]
            messages, turns = messages[: max(wanted, default=0) + 1], None

    def _remember_frame(self, turns: Turns, outline: _Outline, targets: dict[int, Span]) -> None:
        if len(self._frames) < _MOST_REMEMBERED and all(_START in places for places in outline.places):
            contents = [(places[_START], places[_END]) for places in outline.places]
            if contents == sorted(contents):  # a template may move a system message
                self._frames.setdefault(turns, Frame.of(outline.text, contents, targets))

    def _document(
        self, messages: list[Message], tools: Tools, outline: _Outline, answers: list[int]
    ) -> tuple[str, list[Span]]:
        text, spans = outline.text, list[Span]()
        marks = sorted((place, at) for at, places in enumerate(outline.places) for place in places.values())
        for at in answers:
            if not outline.places[at]:
                raise Fault(_LOST)
            start = min(outline.places[at].values())
            if earlier := bisect_left(marks, (start, at)):  # by place, as a template may move a system message
                before, number = marks[earlier - 1]
                prompt = self._known_prompt(messages, at, tools, messages[number].role, text[before:start])
                start = min(start, _agreed(text, before, prompt, with_spaces=True))
            end, closed = self._end(messages, tools, outline, at)
            if not closed and not text[end:].strip():
                ending = self._ending(messages[at])
                text = text[:end] + ending
                end = len(text)
            spans.append((max(start, spans[-1][1] if spans else 0), end))
        real = self.template.text(messages, tools)
        if real != outline.text:  # the template looked at a text that had a mark on it
            real += text[_alike(text, outline.text) :]
            return real, _carried_over(spans, text, real)
        return text, spans

    def _known_prompt(self, messages: list[Message], at: int, tools: Tools, role: str, gap: str) -> str:
        """The prompt for an answer. It is the same wherever the template puts the same `gap` after the same `role`."""
        if (key := (role, gap, bool(tools))) not in self._prompts:
            if len(self._prompts) == _MOST_REMEMBERED:
                self._prompts.clear()
            self._prompts[key] = self._prompt(messages[:at], tools)
        return self._prompts[key]

    def _prompt(self, messages: list[Message], tools: Tools) -> str:
        """What follows the last message when the model is asked for an answer."""
        prompt = self._outline(messages, tools, prompting=True)
        if prompt.text != self._outline(messages, tools).text:
            return prompt.text[_last(prompt.places) :]
        answered = self._outline([*messages, ANSWER], tools)  # the template has no generation prompt
        return answered.text[_last(answered.places[:-1]) : answered.places[-1].get(_START)]

    def _end(self, messages: list[Message], tools: Tools, outline: _Outline, at: int) -> tuple[int, bool]:
        """Where an answer ends, and whether a token there ends its turn."""
        text, last, closing = outline.text, max(outline.places[at].values()), self._closing
        if messages[at].calls:
            for before in ([QUESTION], messages[:at]):  # the second is slow, and for templates that number their calls
                closing = self._outline([*before, messages[at]], tools if before[1:] else []).after(-1)
                closing = closing.removesuffix(self._unasked_prompt)
                if len(_PIECE.findall(text, last, _agreed(text, last, closing))) >= len(_PIECE.findall(closing)) - 1:
                    break
            else:
                raise Fault(_LOST)
        end = _agreed(text, last, closing)
        if end > last and self._closing.strip():
            return end, True
        token = self._token.match(text, end)  # such as the next turn's role, where that is what ends a turn
        return (token.end(), True) if token else (end, False)

    def _ending(self, answer: Message) -> str:
        """The token that would follow the last answer, if the conversation went on."""
        alone = self._outline([QUESTION, answer], []).after(1)
        followed = self._outline([QUESTION, answer, Message("tool" if answer.calls else "user", "?")], []).after(1)
        token = self._token.match(followed, _agreed(followed, 0, alone))
        return token[0] if token else self._tokenizer.eos_token or ""

    @cached_property
    def _closing(self) -> str:
        return self._outline([QUESTION, ANSWER], []).after(-1).removesuffix(self._unasked_prompt)

    @cached_property
    def _unasked_prompt(self) -> str:
        """The generation prompt of a template that ends every conversation with one. Otherwise ""."""
        closing = self._outline([QUESTION, ANSWER], []).after(-1)
        token = self._token.match(closing)
        return closing[token.end() :] if token and closing == self._prompt([QUESTION], []) else ""

    @cached_property
    def _token(self) -> re.Pattern[str]:
        special = sorted(filter(str.strip, self._tokenizer.get_added_vocab()), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join([*map(re.escape, special), '<[^<> ]+>'])})")

    def _outline(self, messages: list[Message], tools: Tools, prompting: bool = False) -> _Outline:
        parts = _MARK.split(self.template.text(list(map(_marked, messages, range(len(messages)))), tools, prompting))
        places: list[dict[str, int]] = [{} for _ in messages]
        for place, number, part in zip(accumulate(map(len, parts[::3])), parts[1::3], parts[2::3], strict=False):
            if int(number) >= len(messages):
                raise Fault(_LOST)
            places[int(number)].setdefault(part, place)  # a tool's reply may repeat the name in its call
        return _Outline("".join(parts[::3]), places)


def _last(places: list[dict[str, int]]) -> int:
    return max((place for parts in places for place in parts.values()), default=0)


def _marked(message: Message, number: int) -> Message:
    """The marks go inside the white space, which a template may trim, and after a <think>, which it may prompt."""
    if (content := message.content).strip() or not message.calls:
        end = len(content.rstrip())
        start = opening.end() if (opening := _OPENING.match(content, 0, end)) else 0
        content = f"{content[:start]}zq{number}{_START}qz{content[start:end]}zq{number}{_END}qz{content[end:]}"
    calls = tuple(replace(call, name=f"zq{number}{_CALL}{at}qz{call.name}") for at, call in enumerate(message.calls))
    reasoning = message.reasoning and f"zq{number}{_REASONING}qz{message.reasoning}"
    return Message(message.role, content, reasoning, calls, rest=message.rest)


def _incomplete(messages: list[Message], outline: _Outline) -> set[int]:
    """The earlier answers of which the template leaves out a part. It may do so to no other message."""
    answers = set()
    for at, (message, places) in enumerate(zip(messages, outline.places, strict=True)):
        if (missing := _missing(message, places)) is None:
            continue
        if message.role != "assistant" or (message.target and at == len(messages) - 1):
            raise Fault(f"the chat template does not write {missing}. {OTHER_TEMPLATE}, or remove that.")
        answers.add(at)
    return answers


def _missing(message: Message, places: dict[str, int]) -> str | None:
    if message.content.strip() and _END not in places:
        return "text beside a tool call" if message.calls else f"this message of the role {shown(message.role)}"
    if any(f"{_CALL}{at}" not in places for at in range(len(message.calls))):
        return "all of an answer's tool calls"
    return "this answer's reasoning" if message.reasoning and _REASONING not in places else None


def _holes(answer: Message, text: str, span: Span) -> Iterator[Span]:
    """The places in the text of what is masked inside an answer."""
    for part in answer.partly_masked:
        written = part.text.strip()
        if not written:
            continue
        if text.count(written, *span) != 1:
            raise Fault("the marked parts of an answer cannot be found in what the chat template gives. Mark it whole.")
        start = text.index(written, *span)
        offset = start - part.text.index(written)
        yield from (
            (max(offset + first, start), min(offset + stop, start + len(written))) for first, stop in part.masked
        )


def _agreed(text: str, start: int, expected: str, with_spaces: bool = False) -> int:
    """The place up to which `text`, from `start`, has the same words and tags as `expected`."""
    end, reached = start, 0
    for piece, wanted in zip(_PIECE.finditer(text, start), _PIECE.finditer(expected), strict=False):
        if piece[0] != wanted[0]:
            break
        end, reached = piece.end(), wanted.end()
    spaces = expected[reached:].removesuffix(expected[reached:].lstrip()) * with_spaces
    return end + _alike(spaces, text[end : end + len(spaces)])


def _alike(first: str, second: str) -> int:
    """The length of their common beginning."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _carried_over(spans: list[Span], text: str, real: str) -> list[Span]:
    """The same spans in a text that differs here and there."""
    pieces = [re.findall(rf"{_PIECE.pattern}|\s", either) for either in (text, real)]
    old, new = ([0, *accumulate(map(len, either))] for either in pieces)
    changes = SequenceMatcher(None, pieces[0], pieces[1]).get_opcodes()

    def moved(place: int, is_end: bool) -> int:
        number = bisect_right(changes, place - is_end, key=lambda change: old[change[1]]) - 1
        kind, first, _, start, stop = changes[number]
        return new[start] + place - old[first] if kind == "equal" else new[stop if is_end else start]

    return [(moved(start, False), moved(end, True)) for start, end in spans]
