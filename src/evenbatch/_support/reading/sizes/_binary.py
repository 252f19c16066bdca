"""Read `.npy`, Parquet and Arrow."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.columnar import is_list, is_list_of_numbers, is_numeric, open_columnar
from evenbatch._support.reading.headers import numbered
from evenbatch._support.reading.numbers import is_number, not_a_size
from evenbatch._support.reading.sizes._choice import Choice
from evenbatch._support.reading.sizes._table import Table
from evenbatch._support.reading.text import Fault, Stream, shown


def read_npy(stream: io.BufferedIOBase, choice: Choice) -> Table:
    try:
        stored = np.load(io.BytesIO(stream.read()), allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise Fault(f"NumPy cannot read it ({error}). Save a plain array of numbers with np.save.") from None
    if stored.dtype.names and stored.ndim == 1:
        names, columns = list(stored.dtype.names), [stored[name] for name in stored.dtype.names]
    elif stored.ndim == 1 or (stored.ndim == 2 and 0 < stored.shape[1] <= 1024):
        columns = [stored] if stored.ndim == 1 else list(stored.T)
        names = numbered(len(columns))
    else:
        raise Fault(f"the array has shape {stored.shape}. Save one size a sample, not the samples.")
    numeric = [at for at, column in enumerate(columns) if column.dtype.kind in "iuf" and column.ndim == 1]
    chosen = choice.among(names, numeric)
    for at in chosen:
        if at not in numeric:
            raise Fault(f"column {shown(names[at])} holds {columns[at].dtype} values. Save integers or floats.")
    name = names[chosen[0]] if len(names) > 1 else None
    return Table(name, [columns[at] for at in chosen], "row", range(1, len(stored) + 1))


def read_columnar(stream: Stream, choice: Choice) -> Table:
    """A column of lists, of tokens say, may give their lengths."""
    with open_columnar(stream) as file:
        names, kinds = file.schema.names, file.schema.types
        numeric = [at for at, kind in enumerate(kinds) if is_numeric(kind)]
        lists = [at for at, kind in enumerate(kinds) if is_list(kind)]
        of_numbers = [at for at in lists if is_list_of_numbers(kinds[at])]
        chosen = [names[at] for at in choice.with_lists(names, numeric, lists, of_numbers)]
        if repeated := [name for name in chosen if names.count(name) > 1]:
            raise Fault(f"several columns are named {shown(repeated[0])}. Give each a name of its own.")
        parts: dict[str, list[NDArray[Any]]] = {name: [] for name in chosen}
        rows = 0
        for batch in file.batches(list(parts)):
            for name, column in zip(parts, batch.columns, strict=True):
                parts[name].append(_sizes_in(column, name, rows + 1))
            rows += len(batch)
    columns = [np.concatenate(parts[name] or [np.empty(0)]) for name in chosen]
    return Table(chosen[0], columns, "row", range(1, rows + 1))


def _sizes_in(column: Any, name: str, first_row: int) -> NDArray[Any]:
    from pyarrow import ArrowInvalid, compute, types

    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count:
        raise not_a_size(None, f"row {first_row + column.is_null().index(True).as_py()}")
    if is_list(column.type):
        return compute.list_value_length(column).to_numpy()
    if types.is_float32(column.type):
        return column.to_numpy()
    if is_numeric(column.type):
        return column.cast("float64", safe=False).to_numpy()
    if not (types.is_string(column.type) or types.is_large_string(column.type)):
        raise Fault(f"column {shown(name)} holds {shown(str(column.type))} values. Choose numbers.")
    try:
        return compute.utf8_trim_whitespace(column).cast("float64").to_numpy()
    except ArrowInvalid:
        cells = column.to_pylist()
        at = next((at for at, cell in enumerate(cells) if "," in cell or not is_number(cell)), 0)
        raise not_a_size(cells[at], f"row {first_row + at}") from None
