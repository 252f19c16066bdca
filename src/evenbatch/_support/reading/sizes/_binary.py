"""Read `.npy` and Parquet."""

import io

import numpy as np

from evenbatch._support.reading.parquet import parquet_database
from evenbatch._support.reading.sizes._numbers import not_a_size
from evenbatch._support.reading.sizes._table import Choice, Table, numbered
from evenbatch._support.reading.text import Fault, Stream, shown

_NUMERIC = ("tinyint", "smallint", "integer", "bigint", "hugeint", "float", "double", "decimal")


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


def read_parquet(stream: Stream, choice: Choice) -> Table:
    """A column of lists, of tokens say, may give their lengths."""
    with parquet_database(stream) as database:
        table = database.sql("FROM stored")
        kinds = [kind.id for kind in table.types]
        numeric = [at for at, kind in enumerate(kinds) if kind.removeprefix("u") in _NUMERIC]
        lists = [at for at, kind in enumerate(kinds) if kind in ("list", "array")]
        chosen, columns = choice.with_lists(table.columns, numeric, lists), []
        for at in chosen:  # by position, so that no name from the file becomes part of a query
            if at not in numeric + lists and kinds[at] != "varchar":
                raise Fault(f"column {shown(table.columns[at])} holds {table.types[at]} values. Choose numbers.")
            kind = "FLOAT" if kinds[at] == "float" else "DOUBLE"
            size = f"len(#{at + 1})" if at in lists else f"TRY_CAST(#{at + 1} AS {kind})"
            column = np.ma.asarray(table.project(f"{size} AS size").fetchnumpy()["size"])
            if np.ma.is_masked(column):
                row = int(column.mask.argmax())
                raise not_a_size(table.project(f"#{at + 1}").limit(1, row).fetchall()[0][0], f"row {row + 1}")
            columns.append(column.data)
        return Table(table.columns[chosen[0]], columns, "row", range(1, len(columns[0]) + 1))
