"""Records as the bytes of a Parquet or Arrow file."""

import pyarrow as pa
import pyarrow.parquet


def _table(records):
    return records if isinstance(records, pa.Table) else pa.Table.from_struct_array(pa.array(records))


def parquet(records):
    pyarrow.parquet.write_table(_table(records), out := pa.BufferOutputStream(), row_group_size=300)
    return out.getvalue().to_pybytes()


def _arrow(records, new_writer):
    table = _table(records)
    with new_writer(out := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, max_chunksize=300)
    return out.getvalue().to_pybytes()


COLUMNAR = {
    "parquet": parquet,
    "arrow file": lambda records: _arrow(records, pa.ipc.new_file),
    "arrow stream": lambda records: _arrow(records, pa.ipc.new_stream),
}
