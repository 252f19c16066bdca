"""Records of a conversation with images or audio, in the forms that transformers and TRL take."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

_COLUMNS = {"image": ("images", "image"), "audio": ("audios", "audio"), "video": ("videos", "video")}
_SOURCES = ("url", "path", "base64")  # a content part holds its file under one of these, or under its own type
_FILE_COLUMNS = {name for names in _COLUMNS.values() for name in names}
_READ_COLUMNS = {"messages", "prompt", "completion", "tools", "chat_template_kwargs", *_FILE_COLUMNS}
_FILE_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|wav|flac|mp3|ogg|opus|m4a|mp4|webm|mkv|avi|mov)$", re.I)
_BLOCK = 256
ANSWERS = ("chosen", "rejected")  # of a pair, in the order of its rows


class Conversation(NamedTuple):
    """Each part of the messages that is an image, a recording or a video holds its file under the name of its type."""

    messages: list[dict[str, Any]]
    template_options: dict[str, Any]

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
    if "messages" not in record and record.get("chosen") is not None:
        raise ValueError("The record is a pair of answers. Measure each of them as the completion of its prompt.")
    turns = record["messages"] if "messages" in record else record["prompt"] + (record.get("completion") or [])
    messages = [{**_set_fields(turn), "content": _parts_of(turn.get("content"))} for turn in turns]
    for kind, columns in _COLUMNS.items():
        files: Any = next((record[name] for name in columns if record.get(name) is not None), [])
        files = files if _is_list_of_files(files) else [files]
        _fill_in(messages, kind, [file for file in files if file is not None])
    tools = json.loads(tools) if isinstance(tools := record.get("tools") or None, str) else tools
    return Conversation(messages, {"tools": tools or None} | _set_fields(record.get("chat_template_kwargs") or {}))


def has_file_columns(record: Mapping[str, Any]) -> bool:
    return bool(_FILE_COLUMNS & record.keys())


def has_files(record: Mapping[str, Any]) -> bool:
    """In those columns."""
    values: list[Any] = [record.get(name) for name in _FILE_COLUMNS]
    return any(len(value) if _is_list_of_files(value) else value is not None for value in values)


def with_answer(record: Mapping[str, Any], answer: str) -> dict[str, Any]:
    """A pair of answers, as its prompt and one of them."""
    return {name: value for name, value in record.items() if name not in ANSWERS} | {"completion": record.get(answer)}


@dataclass(frozen=True)
class OneAnswer:
    """Pairs, each as `with_answer` gives it. Their files are not decoded."""

    pairs: Any
    answer: str

    def __len__(self) -> int:
        return len(self.pairs)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (with_answer(pair, self.answer) for pair in undecoded(self.pairs))


def unread_columns(record: Mapping[str, Any]) -> list[str]:
    """Those that `conversation_of` passes over. A collator may find files by them."""
    return [name for name in _set_fields(record) if name not in _READ_COLUMNS]


def check_no_file_is_unread(record: Mapping[str, Any], conversation: Conversation) -> None:
    """Where a record has files in their usual place, another column may well repeat their names."""
    if conversation.kinds() or has_file_columns(record):
        return
    for name in unread_columns(record):
        if _is_file(record[name]):
            raise ValueError(
                f"The record's {name!r} holds a file, which would not be counted. Rename that column to images, audio "
                "or videos, or remove it if the model is not to get it."
            )


def _is_file(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _is_file(value[0])
    if isinstance(value, Mapping):
        return "bytes" in value or "array" in value
    if isinstance(value, str | PathLike):
        return bool(_FILE_NAME.search(str(value)))
    return isinstance(value, bytes) or hasattr(value, "getpixel") or getattr(value, "ndim", 0) > 1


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
        if part["type"] == "image_url":  # OpenAI's form
            address = part.pop("image_url")
            part |= {"type": "image", "url": address["url"] if isinstance(address, Mapping) else address}
        if "audio_url" in part:  # Qwen2-Audio's
            part |= {"type": "audio", "url": part.pop("audio_url")}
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
        raise ValueError(f"The messages have {len(empty)} places for {kind} files, and the record has {len(files)}.")
    for part, file in zip(empty, files, strict=True):
        part[kind] = file


def undecoded(records: Any) -> Iterator[Any]:
    """A `datasets.Dataset` would decode each file as its record is read. Its Arrow table has the files as they are."""
    names = getattr(records, "column_names", None) or []
    files = [name for name in names if name in _FILE_COLUMNS]
    if not files or not hasattr(records, "format") or records.format["type"] == "custom":
        indexed = hasattr(records, "__getitem__") and hasattr(records, "__len__")
        yield from (records[index] for index in range(len(records))) if indexed else records
        return
    blocks = records.select_columns(files).with_format("arrow").iter(_BLOCK)
    stored = (row for block in blocks for row in block.to_pylist())
    for record, row in zip(records.remove_columns(files).with_format(None), stored, strict=True):
        yield record | row
