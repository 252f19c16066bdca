"""The fields of records and messages: the marks that say what is learnt, and those that must not go unread."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from evenbatch._support.reading.marks import is_blank
from evenbatch._support.reading.text import Fault, shown

# OpenAI's, then ms-swift's and XTuner's, then LLaMA-Factory's, then axolotl's.
MARKS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training")
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_LIKE_A_PROMPT = re.compile(
    r"(system|user)([_ -]?(prompt|message|instruction|input))?|instructions?|inputs?|(retrieved[_ -]?)?contexts?"
    r"|question|query|prompt|(chat[_ -]?)?history|documents?|passages?|choices|options|schema|tools|functions"
    r"|images?|audios?|videos?|attachments|chat_template_kwargs"
)

Fields = dict[str, Any]


def decoded(value: Any) -> Any:
    """A list or an object may be held as JSON in a string, and in CSV it must be."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def fields_of(record: Any, ignored: Collection[str] = ()) -> Fields:
    """By their names in lower case, without those that are null."""
    items = record.items() if isinstance(record, dict) else ()
    fields = {str(name).casefold(): value for name, value in items if value is not None}
    return {name: value for name, value in fields.items() if name not in ignored} if ignored else fields


def pop_string(fields: Fields, name: str) -> str:
    if not isinstance(text := fields.pop(name, None), str):
        raise Fault(f"{shown(name)} is {shown(text)}. Make it a string.")
    return text


def truth_of(mark: Any) -> bool | None:
    return _TRUTH.get(str(mark).strip().casefold())


def pop_mark(fields: Fields, names: Sequence[str] = MARKS) -> bool | None:
    """Whether the marks say to learn this, which all must. None if there is none."""
    verdicts = []
    for name in names:
        if name not in fields or is_blank(value := fields.pop(name)):
            continue
        if (verdict := truth_of(value)) is None:
            raise Fault(
                f'"{name}" is {shown(value)}. Make it true or 1 to learn this, and false or 0 not to. If it means '
                f"something else, pass --ignore {name}."
            )
        verdicts.append(verdict)
    return all(verdicts) if verdicts else None


def refuse_unread_prompts(fields: Fields, text: str) -> None:
    """A field that only repeats a part of `text`, which is all that the model will read, does no harm."""
    for name, value in fields.items():
        if not (_LIKE_A_PROMPT.fullmatch(name) and isinstance(value, str | list | dict)) or is_blank(value):
            continue
        if not all(part is not None and _is_repeated(part.strip(), text) for part in _texts_in(value)):
            remedy = "Pass --chat" if name in ("tools", "functions") else "Write it into the prompt's text"
            raise Fault(
                f"{shown(name)} looks like part of the prompt, and the answer would be learnt without it. {remedy}, or "
                f"pass --ignore {shown(name)}."
            )


def _is_repeated(part: str, text: str) -> bool:
    """A few letters or digits inside a longer word are there by chance."""
    if len(part) > 3 or not (part.isascii() and part.isalnum()):
        return part in text
    return bool(re.search(rf"\b{part}\b", text, re.ASCII))


def _texts_in(value: Any) -> Iterator[str | None]:
    """The text of a string, a message or a list of those, with None for anything else."""
    if isinstance(value, str) and re.match(r"\s*\[\s*[{\[\"]", value):
        value = decoded(value)
    waiting = [value]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict):
            waiting.append(part.get("content", part.get("value", part.get("text"))))
        else:
            yield part if isinstance(part, str) else None
