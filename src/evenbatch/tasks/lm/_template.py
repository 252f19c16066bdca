"""Give a conversation to a chat template in the form that this template reads.

Templates differ in where they look for reasoning, and in how they want a tool call. Each is tried once on a small
conversation. What it has no place for is refused, since the model would be taught a form that it is never prompted in.
"""

import json
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import jinja2

from evenbatch._support.reading.documents import Call, Message, Tools
from evenbatch._support.reading.text import Fault
from evenbatch.tasks.lm._tokenizer import chat_renderer

_PROBE = "zqprobeqz"
_HIDDEN = "zqhiddenqz"  # put inside the tags around reasoning, as some templates cut out what lies between them
QUESTION, ANSWER = Message("user", "?"), Message("assistant", "!")
_CALLING = Message("assistant", "", calls=(Call("tool", {"key": "value"}),))
OTHER_TEMPLATE = "Pass a --tokenizer whose template can"


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._render = tokenizer, chat_renderer(tokenizer)
        self._in_parts = self._arguments_as_text = False
        self._no_content: str | None = ""
        self._in_parts = not self._shows([Message("user", _PROBE), ANSWER])

        self.takes_calls = False
        calling = replace(_CALLING, calls=(Call("tool", {"key": _PROBE}),))
        for self._no_content, self._arguments_as_text in (("", False), ("", True), (None, False), (None, True)):
            if self._shows([QUESTION, calling]) and self._shows([QUESTION, _CALLING, Message("tool", _PROBE), ANSWER]):
                self.takes_calls = True
                break

    def adapted(self, messages: list[Message], tools: Tools) -> list[Message]:
        """The messages as the template must be given them."""
        if not self.takes_calls and any(message.calls for message in messages):
            raise Fault(
                f"the chat template cannot write tool calls. {OTHER_TEMPLATE}, or write each call in its answer's "
                "content, as the model should."
            )
        if tools and not self._takes_tools:
            raise Fault(
                f"the chat template cannot write tools. {OTHER_TEMPLATE}, or describe them in a system message and "
                "pass --ignore tools."
            )
        return list(map(self._with_reasoning, messages))

    def text(self, messages: list[Message], tools: Tools | None = None, prompting: bool = False) -> str:
        """`prompting` adds what comes before an answer when the model is asked for one."""
        try:
            turns = self._turns(messages)
            text = self._render(turns, tools=tools or None, add_generation_prompt=prompting)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
            raise Fault(f"the tokenizer's chat template refuses this ({error}). Correct the messages.") from None
        return text.replace(_HIDDEN, "")

    def mentions(self, name: str) -> bool:
        """Whether the template may read this field of a message."""
        return any(form in str(self._tokenizer.chat_template) for form in (f".{name}", f"'{name}'", f'"{name}"'))

    @cached_property
    def _takes_reasoning(self) -> bool:
        return self._shows([QUESTION, replace(ANSWER, reasoning=_PROBE)])

    @cached_property
    def _before_calls(self) -> str:
        """The reasoning's frame, in a template that shows reasoning only before a tool call. Otherwise ""."""
        reasoned = [QUESTION, replace(_CALLING, reasoning=_PROBE)]
        if not (self.takes_calls and self._shows(reasoned)):
            return ""
        start, text = self.text([QUESTION, replace(ANSWER, content=_PROBE)]).find(_PROBE), self.text(reasoned)
        frame = text[start:][: len(text) - len(self.text([QUESTION, _CALLING]))]
        return frame if _PROBE in frame else ""

    @cached_property
    def _takes_tools(self) -> bool:
        described = {"name": _PROBE, "description": "?", "parameters": {"type": "object", "properties": {}}}
        return self._shows([QUESTION, ANSWER], [{"type": "function", "function": described}])

    def _shows(self, messages: list[Message], tools: Tools | None = None) -> bool:
        try:
            return _PROBE in self.text(messages, tools)
        except Fault:
            return False

    def _with_reasoning(self, message: Message) -> Message:
        if not (message.reasoning or message.inline) or self._takes_reasoning or (message.calls and self._before_calls):
            return message
        if self._before_calls:
            content = self._before_calls.replace(_PROBE, message.reasoning) + message.content
        elif message.inline:
            content = message.inline
        elif not message.target:  # a template that had a place for it would not show it in an earlier turn either
            content = message.content
        else:
            raise Fault(
                f"the chat template cannot write reasoning. {OTHER_TEMPLATE}, or write it in the answer's content, as "
                "the model should. To leave it out, pass --ignore with its field's name, or reasoning for a part."
            )
        return replace(message, content=content.replace("<", f"<{_HIDDEN}"), reasoning="")

    def _turns(self, messages: list[Message]) -> list[dict[str, Any]]:
        turns, numbers = [], count()
        waiting: dict[str, str] = {}  # the names of the calls that have had no reply, by their ids
        for message in messages:
            content = [{"type": "text", "text": message.content}] if self._in_parts else message.content
            turn: dict[str, Any] = {**message.rest, "role": message.role, "content": content}
            if message.reasoning:
                turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
            if message.calls:
                ids = [call.id or f"call{next(numbers):05}" for call in message.calls]  # Mistral's have 9 characters
                waiting = {id: call.name for id, call in zip(ids, message.calls, strict=True)}
                turn["tool_calls"] = list(map(self._call, ids, message.calls))
                turn["content"] = content if message.content else self._no_content
            elif message.role == "tool" and waiting:
                answered = str(turn.setdefault("tool_call_id", next(iter(waiting))))
                turn.setdefault("name", waiting.pop(answered, ""))
            turns.append(turn)
        return turns

    def _call(self, id: str, call: Call) -> dict[str, Any]:
        arguments = _json(call.arguments) if self._arguments_as_text else call.arguments
        return {"id": id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
