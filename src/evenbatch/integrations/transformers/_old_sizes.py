"""Resume a checkpoint of release 0.1, which took the length of `input_ids` for any sample's size.

That left out an encoder-decoder's labels, and counted the choices of a multiple-choice sample. A state holds a hash of
the sizes that it was saved under.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from evenbatch._support.private_datasets import is_arrow, stored_rows
from evenbatch._support.types import Ints
from evenbatch.integrations.transformers._sizes import measured
from evenbatch.sampler._internal import sizes_hash, with_fingerprint

CORRECTED = "measure"  # the key that marks a stream's state whose sizes are today's


def old_stream_size(sample: Any) -> int:
    """A stream names the samples in hand by their sizes, so it goes on as it was measured."""
    return len(sample["input_ids"] if isinstance(sample, Mapping) else sample)


def for_sizes(state: Mapping[str, Any], dataset: Any, sizes: Any) -> Mapping[str, Any]:
    """An epoch's state, for today's `sizes` if it was saved under the old ones. The rest is then planned anew."""
    if state.get("format") != 1 or state.get("sizes") == sizes_hash(sizes) or "input_ids" not in dataset[0]:
        return state
    return (
        with_fingerprint(state, sizes_hash(sizes)) if state.get("sizes") == sizes_hash(_old_sizes(dataset)) else state
    )


def _old_sizes(dataset: Any) -> Ints:
    if is_arrow(dataset):
        from pyarrow import compute

        return np.asarray(compute.list_value_length(dataset.data.column("input_ids")))[stored_rows(dataset)]
    return measured(dataset, _old_size, show_progress=False)


def _old_size(sample: Any) -> int:
    ids = sample["input_ids"]
    return ids.shape[-1] if hasattr(ids, "shape") else len(ids)
