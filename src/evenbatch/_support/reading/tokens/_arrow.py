"""Map the `input_ids` of an Arrow file, as `datasets` saves them, without a copy."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.columnar import is_list, mapped_arrow
from evenbatch._support.reading.marks import refuse_unread_marks
from evenbatch._support.reading.splits import check_one_split
from evenbatch._support.reading.text import Fault, placed, shown
from evenbatch._support.reading.tokens._file import Tokens
from evenbatch._support.reading.tokens._masks import PER_TOKEN, edges_of, targets_of
from evenbatch._support.types import Ints


def arrow_tokens(path: Path) -> Iterator[Tokens]:
    """One for each of the file's record batches, as those are what lies in one piece."""
    with mapped_arrow(path) as file:
        names = file.schema.names
        if "input_ids" not in names:
            raise Fault(f'it has no "input_ids", only {shown(names)}. Run lm prepare on it first.')
        unread = [name for name in names if name not in (*PER_TOKEN, "special_tokens_mask")]
        refuse_unread_marks({name.casefold(): True for name in unread}, "run lm prepare on it, and pass")
        splits, first_row = set(), 1
        for batch in filter(len, file.batches(None)):
            splits |= set(map(str, batch["split"].unique().to_pylist())) if "split" in names else set()
            with placed(f"rows {first_row:,} to {first_row + len(batch) - 1:,}"):
                yield _tokens_in(path, batch)
            first_row += len(batch)
    check_one_split(path, splits)


def _tokens_in(path: Path, batch: Any) -> Tokens:
    ids, lengths = _flat(batch, "input_ids")
    if ids.dtype.kind not in "iu":
        raise Fault(f'"input_ids" holds {ids.dtype} values. Save integers.')
    fields = {}
    for name in set(PER_TOKEN).intersection(batch.schema.names):
        fields[name], field_lengths = _flat(batch, name)
        if not np.array_equal(field_lengths, lengths):
            raise Fault(f'"{name}" is not as long as "input_ids". Give it a value for each token.')
    bounds = np.append(0, np.cumsum(lengths, dtype=np.int64))
    tokens = Tokens(path, ids, bounds, edges_of(targets_of(ids, fields)))
    if "attention_mask" in fields:
        return replace(tokens, spans=_unmasked(fields["attention_mask"] != 0, bounds))
    may_be_padded = lengths.min() == lengths.max() > 0
    return replace(tokens, row_length=int(lengths[0])) if may_be_padded else tokens


def _flat(batch: Any, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """A column's values end to end, and each row's number of them."""
    column = batch[name]
    if not is_list(column.type) or column.null_count or column.flatten().null_count:
        raise Fault(f'"{name}" is not a list of numbers in every row. Correct it, or remove those rows.')
    values = column.flatten().to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "biuf":
        raise Fault(f'"{name}" holds {shown(str(column.type))}. Make it one list of whole numbers in each row.')
    return values, column.value_lengths().to_numpy()


def _unmasked(real: NDArray[np.bool_], bounds: Ints) -> tuple[Ints, Ints]:
    """Where each row's tokens start and stop, without the padding at its ends."""
    places = np.append(np.flatnonzero(real), len(real))
    first, after = np.searchsorted(places, bounds[:-1]), np.searchsorted(places, bounds[1:])
    starts, counts = np.minimum(places[first], bounds[1:]), after - first
    if ((places[after - 1] + 1 - starts != counts) & (counts > 0)).any():
        raise Fault('an "attention_mask" has zeros between its ones. Run lm prepare on it, which removes those tokens.')
    return starts, starts + counts
