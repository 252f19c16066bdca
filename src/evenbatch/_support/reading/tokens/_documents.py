"""Divide a token file into its documents."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.tokens._file import Tokens
from evenbatch._support.reading.tokens._padding import SpecialTokens, unpadded
from evenbatch._support.types import Ints

_CHUNK = 1 << 24  # tokens
_PADDING_RUN = 8  # end tokens in a row. Fewer may be empty documents.


def documents_in(tokens: Tokens, special: SpecialTokens, end: int | None) -> tuple[Ints, Ints]:
    """Where each document starts and stops, without its padding.

    A plain stream is cut at `end`. That token closes one document and opens the next, whichever the file meant it for.
    """
    if tokens.spans is not None:
        return tokens.spans
    if tokens.row_length:
        starts, stops = unpadded(tokens.ids.reshape(-1, tokens.row_length), special)
        rows = np.arange(len(starts)) * tokens.row_length
        return rows + starts, rows + stops
    if tokens.bounds is not None:
        return tokens.bounds[:-1], tokens.bounds[1:]
    ends = np.empty(0, np.int64) if end is None else places_of(tokens.ids, end)
    cuts = np.union1d([0, len(tokens.ids) - 1], ends)
    starts, stops = cuts[:-1], cuts[1:] + 1
    if (ends[_PADDING_RUN - 1 :] - ends[: 1 - _PADDING_RUN] == _PADDING_RUN - 1).any():
        is_padding = (tokens.ids[starts] == end) & (tokens.ids[starts + 1] == end)
        return starts[~is_padding], stops[~is_padding]
    return starts, stops


def places_of(ids: NDArray[Any], token: int) -> Ints:
    places = [start + np.flatnonzero(ids[start : start + _CHUNK] == token) for start in range(0, len(ids), _CHUNK)]
    return np.concatenate(places)
