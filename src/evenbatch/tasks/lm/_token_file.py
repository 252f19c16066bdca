"""evenbatch's token file, which docs/formats.md specifies."""

import hashlib
import json
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.outputs import OutputFile
from evenbatch._support.types import Ints

MAGIC = b"EVENTOKS"
FORMAT = 1
_HEADER = struct.Struct("<8s5Q")  # the magic, the format, bytes a token, tokens, documents, edges


@dataclass(frozen=True, eq=False)
class Tokens:
    """A token file of any format, read in place."""

    path: Path
    ids: NDArray[Any]
    bounds: Ints | None  # document d is ids[bounds[d]:bounds[d + 1]]. None for a plain stream.
    edges: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # where tokens stop and start being targets
    described: dict[str, Any] = field(default_factory=dict)
    row_length: int | None = None  # where the documents are the rows of an array, which may be padded


class Writer:
    """The tokens go straight to the file. What follows them in it waits in two others."""

    def __init__(self, out: IO[bytes], bounds: IO[bytes], edges: IO[bytes], dtype: np.dtype[Any]) -> None:
        self._out, self._bounds, self._edges, self._dtype = out, bounds, edges, dtype
        self.tokens = self.documents = self.edges = self.largest = 0
        self.digest = hashlib.sha256()
        self._put(bounds, np.zeros(1, "<i8"))

    def add(self, ids: Sequence[int] | NDArray[Any], targets: NDArray[np.bool_] | None = None) -> None:
        if not len(ids):
            return
        if targets is not None:
            edges = self.tokens + np.flatnonzero(np.diff(targets, prepend=True, append=True))
            self._put(self._edges, edges.astype("<i8"))
            self.edges += len(edges)
        stored = np.asarray(ids, self._dtype)
        self._put(self._out, stored)
        self.tokens, self.largest = self.tokens + len(ids), max(self.largest, int(stored.max()))

    def end_document(self) -> None:
        self._put(self._bounds, np.array([self.tokens], "<i8"))
        self.documents += 1

    def _put(self, file: IO[bytes], values: NDArray[Any]) -> None:
        file.write(values.data)
        self.digest.update(values.data)


@contextmanager
def token_writer(output: OutputFile, largest_id: int, described: dict[str, Any]) -> Iterator[Writer]:
    dtype, folder = np.dtype("<u2" if largest_id < 1 << 16 else "<u4"), output.path.resolve().parent
    with (
        output.open() as out,
        tempfile.TemporaryFile(dir=folder) as bounds,
        tempfile.TemporaryFile(dir=folder) as edges,
    ):
        out.seek(_HEADER.size)
        writer = Writer(out, bounds, edges, dtype)
        yield writer
        out.write(bytes(-out.tell() % 8))
        for waiting in (bounds, edges):
            waiting.seek(0)
            shutil.copyfileobj(waiting, out)
        out.write(json.dumps(described | {"largest": writer.largest, "digest": writer.digest.hexdigest()}).encode())
        out.seek(0)
        out.write(_HEADER.pack(MAGIC, FORMAT, dtype.itemsize, writer.tokens, writer.documents, writer.edges))


def read_own(path: Path, stored: NDArray[np.uint8]) -> Tokens:
    try:
        _, number, width, tokens, documents, edges = _HEADER.unpack_from(stored.data)
        if number == FORMAT:
            ids = np.frombuffer(stored.data, {2: "<u2", 4: "<u4"}[width], tokens, _HEADER.size)
            start = _HEADER.size + (ids.nbytes + 7) // 8 * 8
            places = np.frombuffer(stored.data, "<i8", documents + 1 + edges, start)
            found = json.loads(stored[start + places.nbytes :][: 1 << 16].tobytes())
            described = {name: str(found[name]) for name in ("tokenizer", "vocabulary", "digest")}
            bounds = places[: documents + 1]
            if bounds[0] or bounds[-1] != tokens or (np.diff(bounds) < 0).any():
                raise ValueError
            return Tokens(path, ids, bounds, places[documents + 1 :], described | {"largest": int(found["largest"])})
    except (struct.error, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise ValueError(f"{path} is cut short or damaged. Copy it again, or make it again with lm prepare.") from None
    raise ValueError(f"{path} has format {number}, and this release reads {FORMAT}. Upgrade evenbatch.")
