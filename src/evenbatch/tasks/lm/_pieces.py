"""Fit a token file's documents to the context.

A sample is a run of input tokens, and its targets are the same run one token later. So the last token of a document is
only a target, and where a long text is split, no target falls between the pieces. A document with a prompt is never
split, as its answers would be learnt without their questions. Padding is no part of any sample.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.chunking import chunk_spans
from evenbatch._support.reading.tokens import Tokens
from evenbatch._support.types import Ints

_log = logging.getLogger("evenbatch")


@dataclass(frozen=True, eq=False)
class Pieces:
    """Each sample's first input and number of inputs, and the counts of the chats that did not fit."""

    starts: Ints
    sizes: Ints
    continued: NDArray[np.bool_]  # whether a sample goes on from the one before it
    shortened: int
    left_out: int
    split_chats: int


def pieces_of(
    tokens: Tokens, documents: tuple[Ints, Ints], context: int, longest_chat: int, whole_turns: bool
) -> Pieces:
    """Texts are split at `context`, and chats are cut at `longest_chat`, which is no less."""
    starts, lengths = documents[0], np.maximum(documents[1] - documents[0] - 1, 0)
    limits = np.full(len(starts), context)
    chats = _long_chats(tokens.edges, starts, lengths, context)[0]
    shortened = left_out = 0
    if whole_turns:
        limits[chats] = longest_chat
        too_long, fitting, loses_targets = _long_chats(tokens.edges, starts, lengths, longest_chat)
        lengths[too_long] = fitting
        shortened, left_out = int((loses_targets & (fitting > 0)).sum()), int((fitting == 0).sum())

    spans = chunk_spans(lengths, limits)
    split_chats = 0 if whole_turns else len(chats)
    return Pieces(
        starts[spans.documents] + spans.starts, spans.targets, spans.starts > 0, shortened, left_out, split_chats
    )


def check_source(path: Path, parts: Sequence[Pieces], limit: int, is_asked_for: bool) -> None:
    """A source must give samples, and its answers are lost only to a context that the user has set."""
    shortened, left_out = sum(part.shortened for part in parts), sum(part.left_out for part in parts)
    if not any(len(part.sizes) for part in parts):
        if not left_out:
            raise ValueError(f"{path} gives 0 samples. Pass a file with a document of two tokens or more.")
        raise ValueError(f"No answer in {path} ends within {limit:,} tokens. Raise the context, if the model allows.")
    if split_chats := sum(part.split_chats for part in parts):
        _log.warning("%s: chats that are split like text, so that answers lack questions: %d.", path, split_chats)
    if not (shortened or left_out):
        return
    if not is_asked_for:
        raise ValueError(
            f"{path} has chats of more than the {limit:,} tokens that the model takes: "
            f"{shortened + left_out:,}. Pass --context {limit} to keep only the turns that fit."
        )
    words = "%s has chats of over %d tokens. Cut after the last answer that fits: %d. Left out, as none fits: %d."
    _log.warning(words, path, limit, shortened, left_out)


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
