"""Read a conversation, in OpenAI's form, ShareGPT's or XTuner's, into one form."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from evenbatch._support.reading.documents._content import Text, content_of, is_parts, with_details
from evenbatch._support.reading.documents._fields import Fields, decoded, fields_of, pop_mark
from evenbatch._support.reading.marks import is_blank, refuse_unread_marks
from evenbatch._support.reading.text import Fault, shown

_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "human": "user",
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_DETAILS = ("train_detail", "training_detail")
_INLINE = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)

Tools = list[dict[str, Any]]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """`inline` is the content as it was written, where that began with the reasoning. `rest` is for the template.

    `partly_masked` has the reasoning or the content of a target, where only some of the target is to be learnt.
    """

    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    target: bool = False
    inline: str = ""
    rest: dict[str, Any] = field(default_factory=dict)
    partly_masked: tuple[Text, ...] = ()


def messages_in(given: Any, ignored: Collection[str] = ()) -> list[Message]:
    if not isinstance(given := decoded(given), list):
        raise Fault(f'"messages" is {shown(given)}. Make it a list of objects with a "role" and a "content".')
    if all(map(_is_plain, given)):  # as most are, which spares them the search for marks, parts and calls
        return [Message(item["role"], item["content"], target=item["role"] == "assistant") for item in given]
    messages: list[Message] = []
    for fields in _turns(given, ignored):
        message = _message(fields, ignored)
        before = messages[-1] if messages else Message("", "")
        # ShareGPT gives each call a message of its own, even after words of the same turn.
        only_calls = message.calls and not (message.content or message.reasoning)
        if only_calls and (before.role, before.target) == (message.role, message.target):
            messages[-1] = replace(before, calls=before.calls + message.calls)
        else:
            messages.append(message)
    return messages


def tools_in(given: Any) -> Tools:
    """Each tool as OpenAI describes one, which is what templates expect."""
    tools = [decoded(tool) for tool in tools] if isinstance(tools := decoded(given or []), list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise Fault(f'"tools" is {shown(given)}. Make it a list of objects, each with a "name".')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def is_message(record: Any) -> bool:
    return any(fields_of(record).keys() >= names for names in ({"role", "content"}, {"from", "value"}))


def _is_plain(item: Any) -> bool:
    if not (isinstance(item, dict) and len(item) == 2 and item.get("role") in ("system", "user", "assistant")):
        return False
    return isinstance(item.get("content"), str) and "<think>" not in item["content"]


def _turns(given: list[Any], ignored: Collection[str]) -> Iterator[Any]:
    """XTuner gives a question and its answer as one item."""
    for item in given:
        fields = fields_of(item, ignored)
        if "role" in fields or "from" in fields or not (fields.get("input") and "output" in fields):
            yield item
            continue
        if system := fields.pop("system", None):
            yield {"role": "system", "content": system}
        yield {"role": "user", "content": fields.pop("input")}
        yield {"role": "assistant", "content": fields.pop("output"), "loss": fields.pop("output_with_loss", 1)} | fields


def _message(given: Any, ignored: Collection[str]) -> Message:
    fields = fields_of(given, ignored)
    speaker = fields.pop("role" if "role" in fields else "from", None)
    speaker = speaker.strip().casefold() if isinstance(speaker, str) else ""
    role = _ROLES.get(speaker, speaker)
    written = fields.pop("content" if "content" in fields else "value", None)
    calls = _listed(fields.pop("tool_calls", None) or fields.pop("function_call", None))
    thoughts = next(filter(None, [fields.pop(name, "") for name in _REASONING]), "")

    if speaker.endswith("_call") and not calls:
        calls, written = _listed(written), ""
    if written is None and (calls or thoughts):
        written = ""
    if isinstance(written, int | float) or (
        role == "tool" and isinstance(written, dict | list) and not is_parts(written)
    ):
        written = json.dumps(written, ensure_ascii=False, default=str)
    if not (role and isinstance(written, str | list) and isinstance(thoughts, str | list)):
        raise Fault(f'the message {shown(given)} needs a "role" and a "content" that are text. Correct it.')
    content, in_field = content_of(written, ignored), content_of(thoughts, ignored)
    reasonings = [text for text in (content.reasoning, in_field.reasoning, in_field.answer) if text.text]
    if len(set(reasonings)) > 1:
        raise Fault("the message has reasoning both in a part and in a field. Keep one of the two.")
    reasoning = next(iter(reasonings), Text())

    if role == "assistant":
        return _answer(reasoning, content.answer, calls + [call for call in content.calls if call not in calls], fields)
    if calls or content.calls or reasoning.text:
        raise Fault(f'a message of {shown(speaker)} has tool calls or reasoning. Give it the role "assistant".')
    details = [with_details(content.answer, details) for details in _pop_details(fields)]
    if pop_mark(fields) or not all(text.is_all_masked for text in details):
        raise Fault(f"a message of {shown(speaker)} is marked to be learnt, and only answers are. Remove the mark.")
    refuse_unread_marks(fields)
    return Message(role, content.answer.text, rest=fields)


def _answer(reasoning: Text, answer: Text, calls: list[Any], fields: Fields) -> Message:
    for details in _pop_details(fields):
        answer = with_details(answer, details)
    masked = tuple(text for text in (reasoning, answer) if text.masked)
    all_masked = bool(masked) and not calls and reasoning.is_all_masked and answer.is_all_masked
    target = pop_mark(fields) is not False and not all_masked
    refuse_unread_marks(fields)
    inline, thought, content = "", reasoning.text, answer.text
    if not thought and (tagged := _INLINE.match(content)):
        inline, thought, content = content, tagged[1], content[tagged.end() :]
    return Message("assistant", content, thought.strip(), tuple(map(_call, calls)), target, inline, fields, masked)


def _pop_details(fields: Fields) -> list[Any]:
    return [details for name in _DETAILS if not is_blank(details := fields.pop(name, None))]


def _listed(calls: Any) -> list[Any]:
    if calls is None:
        return []
    return made if isinstance(made := decoded(calls), list) else [made]


def _call(given: Any) -> Call:
    outer = fields_of(given)
    inner = fields_of(outer.get("function", outer))
    name = inner.get("name")
    arguments = decoded(next((inner[key] for key in ("arguments", "parameters", "input") if inner.get(key)), {}))
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise Fault(f'the tool call {shown(given)} needs a "name", and "arguments" that are a JSON object. Correct it.')
    return Call(name, arguments, str(outer["id"]) if "id" in outer else None)
