"""Write evenbatch's token file, which docs/formats.md specifies."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.outputs import OutputFile
from evenbatch._support.reading.formats import TOKENS_MAGIC
from evenbatch._support.reading.tokens import FORMAT, HEADER
from evenbatch._support.types import Ints


class Writer:
    """The tokens go straight to the file. What follows them in it waits in two others."""

    def __init__(self, out: IO[bytes], bounds: IO[bytes], edges: IO[bytes], dtype: np.dtype[Any]) -> None:
        self._out, self._bounds, self._edges, self._dtype = out, bounds, edges, dtype
        self.tokens = self.documents = self.edges = self.largest = 0
        self.digest = hashlib.sha256()
        self._put(bounds, np.zeros(1, "<i8"))

    def add(self, ids: NDArray[Any], edges: Ints | None = None) -> None:
        """`edges` are where, among these tokens, each stretch of those that are no targets starts and stops."""
        if not len(ids):
            return
        if edges is not None:
            self._put(self._edges, (self.tokens + edges).astype("<i8"))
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
        out.seek(HEADER.size)
        writer = Writer(out, bounds, edges, dtype)
        yield writer
        out.write(bytes(-out.tell() % 8))
        for waiting in (bounds, edges):
            waiting.seek(0)
            shutil.copyfileobj(waiting, out)
        out.write(json.dumps(described | {"largest": writer.largest, "digest": writer.digest.hexdigest()}).encode())
        out.seek(0)
        out.write(HEADER.pack(TOKENS_MAGIC, FORMAT, dtype.itemsize, writer.tokens, writer.documents, writer.edges))
