"""Fit a token file's documents to the context.

A sample is a run of input tokens, and its targets are the same run one token later. So the last token of a document is
only a target, and where a long text is split, no target falls between the pieces. A document with a prompt is never
split, as its answers would be learnt without their questions.
"""

import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.checks import MOST_SAMPLES
from evenbatch._support.types import Ints
from evenbatch.tasks.lm._formats import places_of
from evenbatch.tasks.lm._token_file import Tokens

_log = logging.getLogger("evenbatch")


@dataclass(frozen=True, eq=False)
class Pieces:
    """Each sample's first input and number of inputs, and the counts of the chats that did not fit."""

    starts: Ints
    sizes: Ints
    shortened: int
    left_out: int


def pieces_of(tokens: Tokens, context: int, end: int | None, whole_turns: bool) -> Pieces:
    starts, lengths = _documents(tokens, end)
    chats, fitting, shortened = _long_chats(tokens.edges, starts, lengths, context)
    counts = (0, 0)
    if whole_turns:
        lengths[chats] = fitting
        counts = int(np.count_nonzero(shortened & (fitting > 0))), int(np.count_nonzero(fitting == 0))
    elif len(chats):
        _log.warning("%s: chats that are split like text, so that answers lack questions: %d.", tokens.path, len(chats))
    if any(counts):
        words = "%s has chats of over %d tokens. Cut after the last answer that fits: %d. Left out, as none fits: %d."
        _log.warning(words, tokens.path, context, *counts)
    if counts[1] and not lengths.any():
        raise ValueError(f"No answer in {tokens.path} ends within {context:,} tokens. Raise the context.")

    pieces = -(-lengths // context)
    if not 0 < pieces.sum() <= MOST_SAMPLES:
        raise ValueError(f"{tokens.path} gives {pieces.sum():,} samples. Pass a file and a context that give some.")
    within = (np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)) * context
    return Pieces(np.repeat(starts, pieces) + within, np.minimum(np.repeat(lengths, pieces) - within, context), *counts)


def _documents(tokens: Tokens, end: int | None) -> tuple[Ints, Ints]:
    """Each document's first input and its number of inputs."""
    if tokens.bounds is not None:
        lengths = np.maximum(np.diff(tokens.bounds) - 1, 0)
        if short := np.count_nonzero(lengths == 0):
            _log.warning("Documents with one token or none, so with nothing to predict: %d.", short)
        return tokens.bounds[:-1], lengths
    # An end token closes one document and opens the next, whichever of them the file meant it for.
    last = len(tokens.ids) - 1
    cuts = np.union1d([0, last], [last] if end is None else places_of(tokens.ids, end))
    return cuts[:-1], np.diff(cuts)


def _long_chats(edges: Ints, starts: Ints, lengths: Ints, context: int) -> tuple[Ints, Ints, NDArray[np.bool_]]:
    """The long documents with a prompt, the inputs of each one's whole turns that fit, and whether targets are lost.

    A turn ends where a stretch of tokens that are no targets begins.
    """
    begins, ends = edges[::2], np.append(edges[1::2], np.iinfo(np.int64).max)
    long = np.flatnonzero(lengths > context)
    first, stop = starts[long], starts[long] + lengths[long] + 1
    # A document's first token is never predicted, so a mask on it alone is no prompt.
    prompted = np.searchsorted(begins, stop) > np.searchsorted(ends, first + 1, side="right")
    first, stop = first[prompted], stop[prompted]
    last = np.searchsorted(begins, first + context + 1, side="right") - 1
    fitting = np.where(last < 0, 0, np.maximum(begins[last] - first - 1, 0))
    return long[prompted], fitting, ends[last] < stop
