"""Cut runs of targets into chunks, for `Chunks` and for the language-model task."""

from typing import NamedTuple

import numpy as np

from evenbatch._support.checks import MOST_SAMPLES
from evenbatch._support.types import Ints


class Spans(NamedTuple):
    """For each chunk: its document, the number of that document's targets before it, and the number in it.

    A chunk's tokens are `start` to `start + targets`, inclusive. So its last token is the next chunk's first.
    """

    documents: Ints
    starts: Ints
    targets: Ints


def chunk_spans(targets: Ints, limits: Ints | int, keep_empty: bool = False) -> Spans:
    """Cut each document's `targets` into runs of its limit, and a remainder. By default, none gives no chunk."""
    limits = np.broadcast_to(limits, targets.shape)
    counts = np.maximum(-(-targets // limits), int(keep_empty))
    if (total := counts.sum(dtype=np.float64)) > MOST_SAMPLES:
        raise ValueError(f"That makes {total:,.0f} chunks, and the limit is {MOST_SAMPLES:,}. Raise the context.")
    documents = np.repeat(np.arange(len(targets)), counts)
    first_chunks = np.cumsum(counts) - counts
    starts = (np.arange(len(documents)) - first_chunks[documents]) * limits[documents]
    return Spans(documents, starts, np.minimum(targets[documents] - starts, limits[documents]))
