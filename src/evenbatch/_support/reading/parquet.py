"""Open Parquet with DuckDB, which is kept off the network."""

import glob
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from evenbatch._support.reading.text import Fault, Stream


def is_parquet(stream: Stream) -> bool:
    return stream.peek(5).startswith(b"PAR1\x15")


@contextmanager
def parquet_database(stream: Stream) -> Iterator[Any]:
    """A connection in which the file is the view `stored`. DuckDB's errors inside the block become a `Fault`."""
    import duckdb  # slow to import, and only this format needs it

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with ExitStack() as stack:
        # Parquet is read from its end, which a gzipped file or a pipe does not allow.
        if not (isinstance(stream, io.BufferedReader) and (path := Path(stream.name)).is_file()):
            with (path := Path(stack.enter_context(tempfile.TemporaryDirectory()), "copy")).open("wb") as out:
                shutil.copyfileobj(stream, out)
        database = stack.enter_context(duckdb.connect(config=dict(offline)))
        try:
            database.execute("SET enable_progress_bar = false")
            database.read_parquet(glob.escape(str(path.resolve())), hive_partitioning=False).create_view("stored")
            yield database
        except duckdb.Error as error:
            raise Fault(f"the Parquet data is damaged ({str(error).splitlines()[0]}). Copy or save it again.") from None
