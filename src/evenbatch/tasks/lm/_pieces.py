"""Fit a token file's documents to the context.

A sample is a run of input tokens, and its targets are the same run one token later. So the last token of a document is
only a target, and where a long text is split, no target falls between the pieces. A document with a prompt is never
split, as its answers would be learnt without their questions. Padding is no part of any sample.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.checks import MOST_SAMPLES
from evenbatch._support.types import Ints
from evenbatch.tasks.lm._formats import places_of
from evenbatch.tasks.lm._padding import SpecialTokens, unpadded
from evenbatch.tasks.lm._token_file import Tokens

_PADDING_RUN = 8  # end tokens in a row. Fewer may be empty documents.
_log = logging.getLogger("evenbatch")


@dataclass(frozen=True, eq=False)
class Pieces:
    """Each sample's first input and number of inputs, and the counts of the chats that did not fit."""

    starts: Ints
    sizes: Ints
    continued: NDArray[np.bool_]  # whether a sample goes on from the one before it
    shortened: int
    left_out: int


def pieces_of(
    tokens: Tokens, documents: tuple[Ints, Ints], context: int, longest_chat: int, whole_turns: bool
) -> Pieces:
    """Texts are split at `context`, and chats are cut at `longest_chat`, which is no less."""
    starts, lengths = documents[0], documents[1].copy()
    limits = np.full(len(starts), context)
    chats = _long_chats(tokens.edges, starts, lengths, context)[0]
    shortened = left_out = 0
    if whole_turns:
        limits[chats] = longest_chat
        too_long, fitting, loses_targets = _long_chats(tokens.edges, starts, lengths, longest_chat)
        lengths[too_long] = fitting
        shortened, left_out = int((loses_targets & (fitting > 0)).sum()), int((fitting == 0).sum())
    elif len(chats):
        _log.warning("%s: chats that are split like text, so that answers lack questions: %d.", tokens.path, len(chats))

    counts = -(-lengths // limits)
    if not (counts.any() or left_out) or counts.sum() > MOST_SAMPLES:
        raise ValueError(f"{tokens.path} gives {counts.sum():,} samples. Pass a file and a context that give some.")
    starts, lengths, limits = (np.repeat(values, counts) for values in (starts, lengths, limits))
    within = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * limits
    return Pieces(starts + within, np.minimum(lengths - within, limits), within > 0, shortened, left_out)


def report_long_chats(path: Path, pieces: Pieces, limit: int, is_asked_for: bool) -> None:
    """Answers are lost only to a context that the user has set."""
    if not (pieces.shortened or pieces.left_out):
        return
    if not len(pieces.sizes):
        raise ValueError(f"No answer in {path} ends within {limit:,} tokens. Raise the context, if the model allows.")
    if not is_asked_for:
        raise ValueError(
            f"{path} has chats of more than the {limit:,} tokens that the model takes: "
            f"{pieces.shortened + pieces.left_out:,}. Pass --context {limit} to keep only the turns that fit."
        )
    words = "%s has chats of over %d tokens. Cut after the last answer that fits: %d. Left out, as none fits: %d."
    _log.warning(words, path, limit, pieces.shortened, pieces.left_out)


def documents_in(tokens: Tokens, special: SpecialTokens, end: int | None) -> tuple[Ints, Ints]:
    """Each document's first input and its number of inputs. A plain stream is cut at `end`."""
    if tokens.row_length:
        rows = tokens.ids.reshape(-1, tokens.row_length)
        starts, stops = unpadded(rows, special)
        return np.arange(len(rows)) * tokens.row_length + starts, np.maximum(stops - starts - 1, 0)
    if tokens.bounds is not None:
        return tokens.bounds[:-1], np.maximum(np.diff(tokens.bounds) - 1, 0)
    # An end token closes one document and opens the next, whichever of them the file meant it for.
    last = len(tokens.ids) - 1
    ends = np.empty(0, np.int64) if end is None else places_of(tokens.ids, end)
    cuts = np.union1d([0, last], ends)
    starts, lengths = cuts[:-1], np.diff(cuts)
    if (ends[_PADDING_RUN - 1 :] - ends[: 1 - _PADDING_RUN] == _PADDING_RUN - 1).any():
        lengths[(tokens.ids[starts] == end) & (tokens.ids[starts + 1] == end)] = 0
    return starts, lengths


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
