"""Find the padding in rows of tokens that come with no mask."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Ints

_CHUNK = 1 << 24  # tokens
_LONG_RUN = 8  # of one token. Text does not begin or end a quarter of its rows with one.


@dataclass(frozen=True)
class SpecialTokens:
    end: int | None
    pad: int | None


def unpadded(rows: NDArray[Any], special: SpecialTokens) -> tuple[Ints, Ints]:
    """Where each row's document starts and stops. Of several end tokens, the one next to the document is its own."""
    starts, stops = _leading_padding(rows, special), rows.shape[1] - _leading_padding(rows[:, ::-1], special)
    return np.minimum(starts, stops), stops


def _leading_padding(rows: NDArray[Any], special: SpecialTokens) -> Ints:
    padding = np.maximum(_leading_run(rows, special.end) - 1, 0)
    if special.pad not in (None, special.end):
        pads = _leading_run(rows, special.pad)
        if len(rows) == 1 or pads.max() > 1:  # in full rows, it may be what separates documents
            padding = np.maximum(padding, pads)
    # Rows are often copied into an array of zeros, whatever the tokenizer means by 0. Text seldom has three in a row.
    if special.end != 0 and rows.shape[1] > 3 and rows[:, :3].any(axis=1).mean() < 0.75:
        padding = np.maximum(padding, _leading_run(rows, 0))
    return padding if padding.any() else _unknown_padding(rows)


def _unknown_padding(rows: NDArray[Any]) -> Ints:
    """Find padding by its look, for when there is no tokenizer, or it pads with another token than the file did."""
    start = rows[:, :_LONG_RUN]
    tokens, counts = np.unique(start[(start == start[:, :1]).all(axis=1), 0], return_counts=True)
    if rows.shape[1] <= _LONG_RUN or counts.max(initial=0) < max(len(rows) / 4, 2):
        return np.zeros(len(rows), np.int64)
    runs = _leading_run(rows, tokens[counts.argmax()])
    if runs[runs > 0].min() == runs.max():  # a heading that the documents share
        return np.zeros(len(rows), np.int64)
    padded = np.flatnonzero((runs > 0) & (runs < rows.shape[1]))
    has_end_token = len(padded) > 1 and len(np.unique(rows[padded, runs[padded]])) == 1
    return runs if has_end_token else np.maximum(runs - 1, 0)


def _leading_run(rows: NDArray[Any], token: int | None) -> Ints:
    runs = np.zeros(len(rows), np.int64)
    step = max(_CHUNK // rows.shape[1], 1)
    padded = np.flatnonzero(rows[:, 0] == token)
    for first in range(0, len(padded), step):
        chosen = padded[first : first + step]
        differs = rows[chosen] != token
        runs[chosen] = np.where(differs.any(axis=1), differs.argmax(axis=1), rows.shape[1])
    return runs
