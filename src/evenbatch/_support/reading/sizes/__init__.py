"""Open a file, hand it to its format's reader, and check the sizes that come back.

A text file is read once, from the top, so a pipe works too.
"""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.checks import MOST_SAMPLES, checked_sizes
from evenbatch._support.errors import SampleError
from evenbatch._support.reading.formats import Format, format_of
from evenbatch._support.reading.sizes._binary import read_columnar, read_npy
from evenbatch._support.reading.sizes._choice import Choice
from evenbatch._support.reading.sizes._delimited import read_delimited
from evenbatch._support.reading.sizes._json import read_json
from evenbatch._support.reading.sizes._table import Table
from evenbatch._support.reading.text import Fault, Stream, blocks_of, lines_of, opened, text_of
from evenbatch._support.types import Ints

_EMPTY = "there are no sizes in it. Give each sample a line with its size."


@dataclass(frozen=True, eq=False)
class SizesFile:
    path: Path
    sizes: NDArray[Any]
    table: Table
    ends: Ints | None  # in a histogram, the number of samples up to and including each row

    def where(self, sample: int) -> str:
        """The file and line that a sample came from."""
        row = sample if self.ends is None else int(np.searchsorted(self.ends, sample, side="right"))
        return f"{self.path}, {self.table.where(row)}"


def read_file(path: Path, column: str | None, counts: str | None) -> SizesFile:
    with opened(path) as stream:
        return _checked(path, _table(stream, path, Choice(column, counts)))


def _table(stream: Stream, path: Path, choice: Choice) -> Table:
    file_format = format_of(stream)
    if file_format is Format.NPY:
        return read_npy(stream, choice)
    if file_format.is_columnar:
        return read_columnar(stream, choice)
    if not file_format.is_text:
        raise Fault("it is not text, Parquet, Arrow or .npy. Save the sizes as one of those, such as CSV.")
    if file_format.may_be_json:
        return read_json(text_of(stream), choice)
    blocks = blocks_of(text_of(stream))
    if not (head := next(blocks, "")).strip():
        raise Fault(_EMPTY)
    return read_delimited(head, lines_of(chain([head], blocks)), path, choice)


def _checked(path: Path, table: Table) -> SizesFile:
    try:
        sizes = checked_sizes(table.columns[0])[:, 0]
    except SampleError as error:
        raise Fault(error.problem, table.where(error.sample)) from None
    if sizes.dtype.kind == "f" and (sizes == np.floor(sizes)).all():
        sizes = sizes.astype(np.min_scalar_type(int(sizes.max(initial=0))))

    ends = None
    if len(table.columns) > 1:
        counts = table.columns[1].astype(np.float64)
        if (bad := ~((counts >= 0) & (counts == np.floor(counts)))).any():
            row = int(bad.argmax())
            raise Fault(f"the count is {counts[row]:g}. Make it a whole number, zero or more.", table.where(row))
        if counts.max(initial=0) > MOST_SAMPLES or counts.sum() > MOST_SAMPLES:
            raise Fault(f"the counts add up to more than the limit of {MOST_SAMPLES:,} samples. Scale them down.")
        sizes, ends = np.repeat(sizes, counts.astype(np.int64)), np.cumsum(counts.astype(np.int64))
    if not len(sizes):
        raise Fault(_EMPTY)
    return SizesFile(path, sizes, table, ends)
