"""Read samples' sizes from a file."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.sizes import read_file

__all__ = ["read_sizes"]


def read_sizes(path: str | os.PathLike[str], column: str | None = None, *, counts: str | None = None) -> NDArray[Any]:
    """Return one size a sample, in the file's order: int64 if all are whole, and otherwise floats.

    The file is a list of numbers, CSV, TSV, JSON Lines, Parquet, Arrow, `.npy`, or a table of Kaldi, ESPnet, fairseq
    or Lhotse, compressed or not. A row with no valid size raises a `ValueError` that names its line.

    Args:
        path: The file.
        column: The name of the sizes' column, or its number from 1. Needed unless just one is plainly a size.
        counts: For a histogram, the column that says how many samples have each size.
    """
    sizes = read_file(Path(path), column, counts).sizes
    return sizes.astype(np.int64 if sizes.dtype.kind == "u" else sizes.dtype)
