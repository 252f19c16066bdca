"""Render a conversation with the tokenizer's chat template, and find the assistant's answers in the result.

Rendering it again with a marker for each answer gives the text that lies between the answers. That holds for any
template, including those that render a turn differently once a later one follows.
"""

import re
from functools import cached_property
from typing import Any

import jinja2

from evenbatch._support.reading.text import Fault, shown
from evenbatch.tasks.lm._tokenizer import chat_text

_MARKER = "\U0010fffd\U0010fffc"  # private-use characters


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def rendered(self, given: Any, skip: int = 0, tools: Any = None) -> tuple[str, list[tuple[int, int]]]:
        """The text, and each answer's span with the token that ends its turn. The first `skip` messages have none."""
        if not isinstance(given, list):
            raise Fault(f'"messages" is {shown(given)}. Make it a list of objects with a "role" and a "content".')
        messages = [_checked(message) for message in given]
        answers = [at for at, message in enumerate(messages) if at >= skip and message["role"] == "assistant"]
        if not answers:
            raise Fault('no message has the role "assistant", so there is nothing to learn. Add one, or remove this.')
        marked = [message | {"content": _MARKER} if at in answers else message for at, message in enumerate(messages)]
        try:
            text, outline = (chat_text(self._tokenizer, turns, tools=tools) for turns in (messages, marked))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Fault(f"the tokenizer's chat template refuses this ({error}). Correct the messages.") from None

        opening, *between = outline.split(_MARKER)
        start, spans = len(opening), []
        for at, after in zip(answers, between, strict=False):
            answer = messages[at]["content"].strip()  # it may quote the text that follows it
            quoted = text.find(answer, start, start + len(messages[at]["content"]))
            end = text.find(after, start if quoted < 0 else quoted + len(answer)) if after else len(text)
            if end < 0:
                break
            closing = self._end_of_turn.match(text, end)
            spans.append((start, closing.end() if closing else end))
            start = end + len(after)
        if not text.startswith(opening) or not len(spans) == len(answers) == len(between):
            raise Fault('the answers cannot be found in what the chat template gives. Use "prompt" and "completion".')
        return text, spans

    @cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        special = sorted(self._tokenizer.get_added_vocab(), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, special)) or '(?!)'})")


def _checked(message: Any) -> dict[str, Any]:
    fields = {name.casefold(): value for name, value in message.items()} if isinstance(message, dict) else {}
    role, content = fields.get("role"), fields.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if fields.get("tool_calls"):
        raise Fault('a message has "tool_calls", which are not supported. Write the call into its "content".')
    if not isinstance(role, str) or not isinstance(content, str):
        raise Fault(f'the message {shown(message)} needs a "role" and a "content" that are text. Correct it.')
    return fields | {"role": role.strip().casefold(), "content": content}
