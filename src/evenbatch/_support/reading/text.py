"""Open a user's file, compressed or not, and give its faults the file's name."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from xopen import xopen

COMPRESSED_ENDINGS = (".gz", ".zst", ".bz2", ".xz")
LONGEST_LINE = 1 << 27  # characters
BLOCK = 1 << 20
_PEEKED = 4096  # bytes

Stream = io.BufferedReader


class Fault(Exception):
    """Something is wrong with the file. `where` is a place in it, such as "line 3"."""

    def __init__(self, problem: str, where: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.where = problem, where


@contextmanager
def named(source: object) -> Iterator[None]:
    """A `Fault` inside the block becomes a `ValueError` that names its source."""
    try:
        yield
    except Fault as fault:
        raise ValueError(f"{source}{f', {fault.where}' if fault.where else ''}: {fault.problem}") from None


@contextmanager
def placed(where: str) -> Iterator[None]:
    """A `Fault` inside the block is given this place."""
    try:
        yield
    except Fault as fault:
        fault.where = where
        raise


def uncompressed_name(name: str) -> str:
    """A file's name without an ending such as `.gz`."""
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED_ENDINGS) else name


class _Decompressed(io.RawIOBase):
    """Each decompressor has errors of its own, and this turns all into a `Fault`."""

    def __init__(self, decompressor: Any) -> None:
        self._decompressor = decompressor

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._decompressor.readinto(buffer)
        except Exception as error:
            raise Fault(f"the compressed data is damaged ({error}). Copy or compress the file again.") from None


@contextmanager
def opened(path: Path) -> Iterator[Stream]:
    """A `Fault` inside the block becomes a `ValueError`."""
    with (
        named(path),
        path.open("rb", buffering=0) as file,
        open(file.fileno(), "rb", closefd=False) as stored,  # with no name, so that xopen goes by the content
        xopen(stored, "rb", threads=0) as content,
    ):
        try:
            yield stored if content is stored else io.BufferedReader(_Decompressed(content))
        except UnicodeDecodeError as error:
            raise Fault(f"the text is not valid {error.encoding.upper()}. Save the file as UTF-8.") from None


def _encoding_of(stream: Stream) -> str:
    return json.detect_encoding(stream.peek(4)[:4])


def head_of(stream: Stream) -> str:
    """The start of the text, which stays unread."""
    text = stream.peek(_PEEKED)[:_PEEKED].decode(_encoding_of(stream), errors="replace")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def text_of(stream: Stream) -> io.TextIOWrapper:
    """Bytes that are not valid UTF-8 become lone surrogates, so that only the text that is used needs to be valid."""
    return io.TextIOWrapper(stream, _encoding_of(stream), errors="surrogateescape")


def checked_text(text: str, line: int, unit: str = "line") -> str:
    """Refuse text that was not valid. It starts on `line`, and is all on it unless `unit` is "lines"."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        where = f"line {line + text.count(chr(10), 0, error.start)}" if unit == "lines" else f"{unit} {line}"
        raise Fault("the text is not valid UTF-8. Save the file in that encoding.", where) from None
    return text


def blocks_of(text: io.TextIOWrapper, start: str = "") -> Iterator[str]:
    """The text, in blocks of whole lines. `start` is what has been read of it already."""
    line = 1
    while block := start or text.read(BLOCK):
        start = ""
        line += block.count("\n")
        if len(rest := text.readline(LONGEST_LINE)) == LONGEST_LINE:
            raise Fault(f"it is over {LONGEST_LINE:,} characters long. Give each sample a line.", f"line {line}")
        line += 1
        yield block + rest


def lines_of(blocks: Iterator[str]) -> Iterator[str]:
    return chain.from_iterable(map(io.StringIO, blocks))


def lines_in(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not empty, after its file and number."""
    with opened(path) as stream:
        for number, line in enumerate(lines_of(blocks_of(text_of(stream))), 1):
            if line.strip():
                yield f"{path}, line {number}", checked_text(line, number).strip()


def shown(value: object) -> str:
    """A piece of the file, made short and safe to print."""
    text = repr(value[:200] if isinstance(value, str) else value)
    return text if len(text) <= 62 else text[:59] + "..."
