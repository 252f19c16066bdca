"""Read a conversation, in OpenAI's form or ShareGPT's, into one form."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from evenbatch._support.reading.text import Fault, shown

_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "human": "user",
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_INLINE = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """`inline` is the content as it was written, where that began with the reasoning. `rest` is for the template."""

    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    target: bool = False
    inline: str = ""
    rest: dict[str, Any] = field(default_factory=dict)


def messages_in(given: Any) -> list[Message]:
    if not isinstance(given := decoded(given), list):
        raise Fault(f'"messages" is {shown(given)}. Make it a list of objects with a "role" and a "content".')
    messages: list[Message] = []
    for message in map(_message, given):
        before = messages[-1] if messages else Message("", "")
        # ShareGPT gives each call a message of its own, even after words of the same turn.
        only_calls = message.calls and not (message.content or message.reasoning)
        if only_calls and (before.role, before.target) == (message.role, message.target):
            messages[-1] = replace(before, calls=before.calls + message.calls)
        else:
            messages.append(message)
    return messages


def tools_in(given: Any) -> list[dict[str, Any]]:
    """Each tool as OpenAI describes one, which is what templates expect."""
    tools = [decoded(tool) for tool in tools] if isinstance(tools := decoded(given or []), list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise Fault(f'"tools" is {shown(given)}. Make it a list of objects, each with a "name".')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def decoded(value: Any) -> Any:
    """A list or an object may be held as JSON in a string, and in CSV it must be."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def fields_of(record: Any) -> dict[str, Any]:
    named = record.items() if isinstance(record, dict) else ()
    return {str(name).casefold(): value for name, value in named if value is not None}


def _message(given: Any) -> Message:
    fields = fields_of(given)
    speaker = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    reasoning = next(filter(None, [fields.pop(name, "") for name in _REASONING]), "")
    speaker = speaker.strip().casefold() if isinstance(speaker, str) else ""
    role = _ROLES.get(speaker, speaker)
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    elif isinstance(content, dict | list) and (role == "tool" or speaker.endswith("_call")):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif content is None and (calls or reasoning):
        content = ""
    if not (role and isinstance(content, str) and isinstance(reasoning, str)):
        raise Fault(f'the message {shown(given)} needs a "role" and a "content" that are text. Correct it.')
    if role != "assistant":
        if calls or reasoning:
            raise Fault(f'a message of {shown(speaker)} has tool calls or reasoning. Give it the role "assistant".')
        if fields.get("weight") == 0:
            del fields["weight"]
        return Message(role, content, rest=fields)

    if (weight := fields.pop("weight", 1)) not in (0, 1):
        raise Fault(f'"weight" is {shown(weight)}. Make it 1 to learn the turn, or 0 not to.')
    inline = ""
    if not reasoning and (thought := _INLINE.match(content)):
        inline, reasoning, content = content, thought[1], content[thought.end() :]
    if speaker.endswith("_call") and not calls:
        calls, content, inline = content, "", ""
    listed = [] if calls is None else made if isinstance(made := decoded(calls), list) else [made]
    return Message(role, content, reasoning.strip(), tuple(map(_call, listed)), bool(weight), inline, fields)


def _call(given: Any) -> Call:
    outer = fields_of(given)
    inner = fields_of(outer.get("function", outer))
    name, arguments = inner.get("name"), decoded(inner.get("arguments", inner.get("parameters")) or {})
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise Fault(f'the tool call {shown(given)} needs a "name", and "arguments" that are a JSON object. Correct it.')
    return Call(name, arguments, str(outer["id"]) if "id" in outer else None)
