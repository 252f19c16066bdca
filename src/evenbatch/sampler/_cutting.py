"""Cut one chunk out of a tokenized document, and refuse a document that cannot be cut without harm."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_IGNORED = -100  # a label
_TARGET_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_tokens_mask", "response_mask", "action_mask"),
    *("loss_mask", "loss_masks", "label_mask", "loss_weights", "loss_scale"),
)
_TIED_TO_TOKENS = (
    *("pixel_values", "pixel_values_videos", "images", "image", "videos", "video"),
    *("input_features", "input_values", "audio", "audios"),
    *("seq_lengths", "cu_seqlens", "cu_seq_lens_q"),
)
CHECKED_FIELDS = frozenset(
    {"labels", "shift_labels", "attention_mask", "position_ids", *_TARGET_MASKS, *_TIED_TO_TOKENS}
)


def token_count(document: Any, name: str) -> int:
    """A document is a dict with `input_ids`, or else those ids alone. `name` is what an error calls it."""
    ids: Any = document.get("input_ids") if isinstance(document, Mapping) else document
    if not _is_sequence(ids) or (len(ids) and (_is_sequence(ids[0]) or isinstance(ids[0], str | Mapping))):
        has = f"has the fields {list(document)}" if isinstance(document, Mapping) else f"is a {type(document).__name__}"
        raise TypeError(f'{name} {has}. Tokenize it first, into a dict whose "input_ids" are one list of numbers.')
    return len(ids)


def chunk_of(document: Any, size: int, start: int, stop: int, name: str) -> Any:
    """Tokens `start` to `stop` of a document of `size` tokens, in every field that has an entry for each token."""
    if not isinstance(document, Mapping):
        return document[start:stop]
    chunk = {
        field: value[start:stop] if _is_sequence(value) and len(value) == size else value
        for field, value in document.items()
    }
    check_can_be_cut(chunk, name)
    if chunk.get("position_ids") is not None:
        chunk["position_ids"] = document["position_ids"][: stop - start]
    if "length" in chunk and np.ndim(chunk["length"]) == 0 and chunk["length"] == size:  # trainers take it for the size
        chunk["length"] = chunk["length"] - size + (stop - start)
    return chunk


def check_can_be_cut(document: Mapping[str, Any], name: str) -> None:
    if fault := _fault_in({field: document[field] for field in document if document[field] is not None}):
        raise ValueError(f"{name} is longer than the context, and cannot be cut: {fault}")


def _fault_in(fields: Mapping[str, Any]) -> str | None:
    keep_whole = "Raise the context, or shorten it or leave it out first."
    ids = np.asarray(fields["input_ids"])
    if "shift_labels" in fields:
        return 'its "shift_labels" would train the token that two chunks share twice. Pass "labels" in their place.'
    for field in _TIED_TO_TOKENS:
        if field in fields and (not _is_sequence(fields[field]) or len(fields[field])):
            return f'its "{field}" cannot be divided with its tokens. If no model reads it, remove it. {keep_whole}'
    if "attention_mask" in fields and not np.all(np.asarray(fields["attention_mask"])):
        return "it is padded. Tokenize with no padding."
    if "attention_mask" in fields and (np.asarray(fields["attention_mask"]) != 1).any():
        return 'its "attention_mask" numbers several samples, as if it were packed. Pass the documents unpacked.'
    positions = np.asarray(fields.get("position_ids", np.arange(len(ids))))
    if positions.shape != ids.shape or (np.diff(positions) != 1).any():
        return 'its "position_ids" do not count up by one, as if it were packed. Pass the documents unpacked.'

    # Nothing predicts a first token, so a mask on it alone hides no prompt.
    masked = [field for field in _TARGET_MASKS if field in fields and not np.ravel(fields[field])[1:].all()]
    labels = np.asarray(fields.get("labels", ids))
    if labels.shape == ids.shape and (labels[1:] == _IGNORED).any():
        masked.append("labels")
    if masked:
        return f'its "{masked[0]}" masks a prompt, and an answer would be learnt without its question. {keep_whole}'
    if labels.shape != ids.shape or (labels != ids)[1:].any():
        return f'its "labels" are not its "input_ids", as they are for a causal model. {keep_whole}'
    return None


def _is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0:
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")
