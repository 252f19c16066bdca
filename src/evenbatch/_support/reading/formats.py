"""Tell what a file holds from its first bytes, since names mislead. Nothing is consumed, so a pipe works too."""

import re
import struct
from enum import Enum, auto
from pathlib import Path

from evenbatch._support.reading.text import Stream, head_of

TOKENS_MAGIC, MEGATRON_MAGIC = b"EVENTOKS", b"MMIDIDX\0\0"
LLM_C_GPT2, LLM_C_LLAMA3 = 20240520, 20240801
_FREE_OF_NULLS = 1024  # characters at the start of any text


class Format(Enum):
    NPY = auto()
    PARQUET = auto()
    ARROW = auto()
    ARROW_STREAM = auto()
    TOKENS = auto()
    MEGATRON_INDEX = auto()
    LLM_C = auto()
    PDF = auto()
    HTML = auto()
    JSON = auto()  # of objects
    BRACKETED = auto()  # other JSON, such as a list of numbers, or else prose that begins like it
    TEXT = auto()
    BINARY = auto()

    @property
    def is_columnar(self) -> bool:
        return self in (Format.PARQUET, Format.ARROW, Format.ARROW_STREAM)

    @property
    def may_be_json(self) -> bool:
        return self in (Format.JSON, Format.BRACKETED)

    @property
    def is_text(self) -> bool:
        return self.may_be_json or self in (Format.HTML, Format.TEXT)


_MAGIC = {
    b"\x93NUMPY": Format.NPY,
    b"PAR1\x15": Format.PARQUET,
    b"ARROW1\0\0": Format.ARROW,
    b"\xff\xff\xff\xff": Format.ARROW_STREAM,
    TOKENS_MAGIC: Format.TOKENS,
    MEGATRON_MAGIC: Format.MEGATRON_INDEX,
    struct.pack("<i", LLM_C_GPT2): Format.LLM_C,
    struct.pack("<i", LLM_C_LLAMA3): Format.LLM_C,
    b"%PDF-": Format.PDF,
}
_OPENINGS = {
    re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype\s+html|html)[\s>]", re.IGNORECASE): Format.HTML,
    re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:'): Format.JSON,
    re.compile(r'\s*+([\[{]|.*\n\{"[^"])'): Format.BRACKETED,  # the second is JSON under a title, which is no table
}


def format_of(stream: Stream) -> Format:
    start = stream.peek(max(map(len, _MAGIC)))
    for magic, file_format in _MAGIC.items():
        if start.startswith(magic):
            return file_format
    text = head_of(stream)
    if "\0" in text[:_FREE_OF_NULLS]:
        return Format.BINARY
    return next((file_format for opening, file_format in _OPENINGS.items() if opening.match(text)), Format.TEXT)


def stored_format(path: Path) -> Format:
    """That of a file as it lies on the disk, for a reader that maps it. A compressed file is binary."""
    with path.open("rb") as stream:
        return format_of(stream)
