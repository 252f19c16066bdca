"""Read samples' sizes from a file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.sizes import read_shards
from evenbatch._support.reading.tokens import token_shards
from evenbatch._support.types import Source

__all__ = ["read_sizes"]


def read_sizes(
    path: Source | Sequence[Source], column: str | None = None, *, counts: str | None = None
) -> NDArray[Any]:
    """Return one size a sample, in the file's order: int64 if all are whole, and otherwise floats.

    The file is a list of numbers, CSV, TSV, JSON Lines, Parquet, Arrow, `.npy`, or a table of Kaldi, ESPnet, fairseq
    or Lhotse, compressed or not. Tokenized data gives each document's number of tokens: `input_ids` in any of those, a
    token file from `lm prepare`, or Megatron's `.idx`. A row with no valid size raises a `ValueError` that names it.

    Args:
        path: The file, a list or a folder of shards, or a folder that `datasets` saved.
        column: The name of the sizes' column, or its number from 1. Needed unless just one is plainly a size.
        counts: For a histogram, the column that says how many samples have each size.
    """
    paths = [Path(shard) for shard in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not paths:
        raise ValueError("path is an empty list. Name a file.")
    sizes = read_shards(token_shards(paths), column, counts).sizes
    return sizes.astype(np.int64 if sizes.dtype.kind == "u" else sizes.dtype)
