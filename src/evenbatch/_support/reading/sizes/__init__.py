"""Open a file, hand it to its format's reader, and check the sizes that come back.

A text file is read once, from the top, so a pipe works too.
"""

from collections.abc import Sequence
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
from evenbatch._support.reading.sizes._choice import Choice, NoSizes, unit_of
from evenbatch._support.reading.sizes._delimited import read_delimited
from evenbatch._support.reading.sizes._json import read_json
from evenbatch._support.reading.sizes._table import Table
from evenbatch._support.reading.text import Fault, Stream, blocks_of, lines_of, named, opened, text_of
from evenbatch._support.reading.tokens import holds_tokens, stored_sizes
from evenbatch._support.types import Ints

_DOCUMENT = "document"
_EMPTY = "there are no sizes in it. Give each sample a line with its size."


class NoSizesError(ValueError):
    """The file has no column of sizes. If `may_be_text`, it looks like no table at all."""

    def __init__(self, message: str, may_be_text: bool = False) -> None:
        super().__init__(message)
        self.may_be_text = may_be_text


@dataclass(frozen=True, eq=False)
class _SizesFile:
    path: Path
    sizes: NDArray[Any]
    table: Table
    ends: Ints | None  # in a histogram, the number of samples up to and including each row


@dataclass(frozen=True, eq=False)
class Sizes:
    sizes: NDArray[Any]
    column: str | None
    unit: str | None  # where the file says
    _files: list[_SizesFile]

    def where(self, sample: int) -> str:
        """The file and line that a sample came from."""
        for file in self._files:
            if sample < len(file.sizes):
                break
            sample -= len(file.sizes)
        row = sample if file.ends is None else int(np.searchsorted(file.ends, sample, side="right"))
        return f"{file.path}, {file.table.where(row)}"


def read_shards(paths: Sequence[Path], column: str | None, counts: str | None) -> Sizes:
    """The sizes of all the files, end to end. One of several may be empty."""
    files = [file for path in paths if len((file := _read_file(path, Choice(column, counts))).sizes)]
    if not files:
        raise ValueError(f"{paths[0]}: {_EMPTY}")
    first = files[0]
    if other := next((file for file in files if file.table.name != first.table.name), None):
        raise ValueError(
            f"{first.path} and {other.path} have their sizes in different columns, {first.table.name!r} and "
            f"{other.table.name!r}. Name only the files of one dataset, or one column with --column."
        )
    unit = "tokens" if first.table.unit == _DOCUMENT else unit_of(first.table.name)
    sizes = np.concatenate([file.sizes for file in files]) if len(files) > 1 else first.sizes
    return Sizes(sizes, first.table.name, unit, files)


def _read_file(path: Path, choice: Choice) -> _SizesFile:
    if holds_tokens(path):
        with named(path):
            return _checked(path, _token_table(path, choice))
    with opened(path) as stream:
        try:
            return _checked(path, _table(stream, path, choice))
        except NoSizes as fault:
            raise NoSizesError(f"{path}: {fault.problem}", fault.may_be_text) from None


def _token_table(path: Path, choice: Choice) -> Table:
    if choice.column or choice.counts:
        raise Fault("it is a token file, which has no columns. Leave --column and --counts out.")
    if (sizes := stored_sizes(path)) is None:
        raise Fault("only the end token says where its documents end. Run evenbatch plan on it with --tokenizer.")
    return Table(None, [sizes], _DOCUMENT, range(1, len(sizes) + 1))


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
        return Table(None, [np.empty(0)], "line", ())
    return read_delimited(head, lines_of(chain([head], blocks)), path, choice)


def _checked(path: Path, table: Table) -> _SizesFile:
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
    return _SizesFile(path, sizes, table, ends)
