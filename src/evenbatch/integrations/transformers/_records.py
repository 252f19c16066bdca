"""Records of a conversation with images or audio, in the forms that transformers and TRL take."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

_COLUMNS = {"image": ("images", "image"), "audio": ("audios", "audio"), "video": ("videos", "video")}
_SOURCES = ("url", "path", "base64")  # a content part holds its file under one of these, or under its own type
_BLOCK = 256


class Conversation(NamedTuple):
    """Each part of the messages that is an image, a recording or a video holds its file under the name of its type."""

    messages: list[dict[str, Any]]
    tools: Any

    def files(self, kind: str) -> list[Any]:
        return [part[kind] for message in self.messages for part in message["content"] if part["type"] == kind]

    def kinds(self) -> frozenset[str]:
        return frozenset(kind for kind in _COLUMNS if self.files(kind))

    def with_files(self, kind: str, change: Callable[[Any], Any]) -> "Conversation":
        def changed(part: dict[str, Any]) -> dict[str, Any]:
            return part | {kind: change(part[kind])} if part["type"] == kind else part

        messages = [message | {"content": list(map(changed, message["content"]))} for message in self.messages]
        return self._replace(messages=messages)


def is_conversation(record: Any) -> bool:
    return isinstance(record, Mapping) and isinstance(record.get("messages", record.get("prompt")), list)


def conversation_of(record: Any) -> Conversation:
    """A part with no file takes the next of its column. With no such parts, the files open the first question."""
    if not is_conversation(record):
        raise ValueError("The record has no list of messages. Give it messages, or a prompt and a completion.")
    turns = record["messages"] if "messages" in record else record["prompt"] + (record.get("completion") or [])
    messages = [{**_set_fields(turn), "content": _parts_of(turn.get("content"))} for turn in turns]
    for kind, columns in _COLUMNS.items():
        files = next((record[name] for name in columns if record.get(name) is not None), [])
        _fill_in(messages, kind, list(files) if _is_list_of_files(files) else [files])
    return Conversation(messages, record.get("tools") or None)


def _is_list_of_files(value: Any) -> bool:
    return isinstance(value, list | tuple) and not (value and isinstance(value[0], float))


def _set_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every part each field that any part has."""
    return {name: value for name, value in fields.items() if value is not None}


def _parts_of(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    parts = list(map(_set_fields, content or []))
    for part in parts:
        if part["type"] in _COLUMNS and (source := next((name for name in _SOURCES if name in part), None)):
            part[part["type"]] = part.pop(source)
    return parts


def _fill_in(messages: list[dict[str, Any]], kind: str, files: list[Any]) -> None:
    parts = [part for message in messages for part in message["content"] if part["type"] == kind]
    if files and not parts:
        parts = [{"type": kind} for _ in files]
        next((message for message in messages if message["role"] == "user"), messages[0])["content"][:0] = parts
    empty = [part for part in parts if kind not in part]
    if len(empty) != len(files):
        raise ValueError(f"The messages have {len(empty)} places for an {kind}, and the record has {len(files)}.")
    for part, file in zip(empty, files, strict=True):
        part[kind] = file


def undecoded(records: Any) -> Iterator[Any]:
    """A `datasets.Dataset` would decode each file as its record is read. Its Arrow table has the files as they are."""
    names = getattr(records, "column_names", None) or []
    files = [name for name in names if any(name in columns for columns in _COLUMNS.values())]
    if not files or not hasattr(records, "format") or records.format["type"] == "custom":
        indexed = hasattr(records, "__getitem__") and hasattr(records, "__len__")
        yield from (records[index] for index in range(len(records))) if indexed else records
        return
    blocks = records.select_columns(files).with_format("arrow").iter(_BLOCK)
    stored = (row for block in blocks for row in block.to_pylist())
    for record, row in zip(records.remove_columns(files).with_format(None), stored, strict=True):
        yield record | row
