"""Read Parquet and Arrow files that hold their audio, as `audio: {bytes, path}`, as the Hugging Face hub has them.

A plan asks for rows in any order. In a plain Arrow file a row's bytes lie together, so they are read in place, as a tar
file's members are. Parquet can only be decoded many rows at a time, so it is first copied to Arrow, in a cache.
"""

import hashlib
import logging
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow
from filelock import FileLock

from evenbatch._support.files import remove_abandoned_drafts, whole_file
from evenbatch._support.reading.columnar import open_columnar
from evenbatch._support.reading.formats import Format, format_of
from evenbatch._support.reading.text import Fault, opened
from evenbatch.tasks.speech._audio import Recording

_AUDIO_TYPE = pyarrow.struct({"bytes": pyarrow.large_binary(), "path": pyarrow.string()})
_OFFSET_TYPES = {pyarrow.binary(): np.int32, pyarrow.large_binary(): np.int64}
_log = logging.getLogger("evenbatch")


def audio_column(path: Path) -> str | None:
    """The column that holds the audio, or None if this is no such table."""
    if not path.is_file():  # a pipe can be read only once
        return None
    with opened(path) as stream:
        if not format_of(stream).is_columnar:
            return None
        with open_columnar(stream) as file:
            structs = {field.name: {*field.type.names} for field in file.schema if pyarrow.types.is_struct(field.type)}
        if "array" in structs.get("audio", ()) and "bytes" not in structs["audio"]:
            raise Fault('"audio" holds decoded samples. Save the dataset after cast_column("audio", datasets.Audio()).')
        columns = [name for name, parts in structs.items() if parts >= {"bytes", "path"}]
        if len(columns) > 1 and "audio" not in columns:
            raise Fault(f'the audio may be any of {", ".join(columns)}. Rename the column to read to "audio".')
    return "audio" if "audio" in columns else next(iter(columns), None)


def embedded_rows(path: Path, column: str) -> Iterator[tuple[str, dict[str, Any], Recording | None]]:
    """Each row's place, its fields, and its recording. A row that has only a path has that as its `audio_filepath`."""
    arrow = path if _is_plain_arrow(path, column) else _cached_copy(path, column)
    number = 0
    for batch, places in _batches(arrow, column):
        audio = batch.column(column)
        kept = [field.name for field in batch.schema if "binary" not in str(field.type)]
        records = batch.select(kept).to_pylist() if kept else [{} for _ in places]
        names = audio.flatten()[audio.type.get_field_index("path")].to_pylist()
        for record, name, (start, size) in zip(records, names, places, strict=True):
            number += 1
            if not size:
                yield f"row {number}", record | {"audio_filepath": name}, None
                continue
            # A manifest may keep this name, which must not lead to other audio once the rows have been reordered.
            mark = Recording(arrow, "row", start, size).fingerprint().hex()[:8]
            member = f"{number}-{mark}/{PurePosixPath(name or '').name or 'audio'}"
            yield f"row {number}", record | {"audio_filepath": member}, Recording(path, member, start, size, arrow)


def _batches(arrow: Path, column: str) -> Iterator[tuple[Any, list[tuple[int, int]]]]:
    """Each batch, and where its rows' bytes start in the file, with their sizes. The bytes are not touched."""
    with pyarrow.memory_map(os.fspath(arrow)) as source:
        mapped = source.read_buffer()
        try:
            for batch in _reader_of(mapped):
                batch.validate()
                yield batch, _places(batch.column(column), mapped)
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{arrow}: the Arrow data is damaged ({error}). Copy or save it again.") from None


def _reader_of(mapped: Any) -> Iterator[Any]:
    if mapped[:6].to_pybytes() != b"ARROW1":
        return pyarrow.ipc.open_stream(mapped)
    file = pyarrow.ipc.open_file(mapped)
    return map(file.get_batch, range(file.num_record_batches))


def _places(audio: Any, mapped: Any) -> list[tuple[int, int]]:
    stored = audio.flatten()[audio.type.get_field_index("bytes")]
    _, offsets, content = stored.buffers()
    if not (len(stored) and content and content.size):
        return [(0, 0)] * len(stored)
    edges = np.frombuffer(offsets, _OFFSET_TYPES[stored.type])[stored.offset :][: len(stored) + 1].astype(np.int64)
    sizes = np.diff(edges) * stored.is_valid().to_numpy(zero_copy_only=False)
    return list(zip((edges[:-1] + content.address - mapped.address).tolist(), sizes.tolist(), strict=True))


def _is_plain_arrow(path: Path, column: str) -> bool:
    """Compressed batches are decoded into memory, and so lie outside the file's map."""
    with path.open("rb") as stream:
        if format_of(stream) not in (Format.ARROW, Format.ARROW_STREAM):
            return False
    with opened(path) as stream, open_columnar(stream) as file:
        if file.schema.field(column).type.field("bytes").type not in _OFFSET_TYPES:
            return False
    length = path.stat().st_size
    return all(0 <= start <= length - size for _, places in _batches(path, column) for start, size in places)


def _cached_copy(path: Path, column: str) -> Path:
    """It is made once for all ranks and runs, and replaces the copy of an earlier version of the file."""
    status = path.stat()
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "evenbatch", "audio")
    copy = folder / f"{name}-{status.st_size}-{status.st_mtime_ns}.arrow"
    if copy.is_file():
        return copy
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder / f"{name}.lock"):
            if not copy.is_file():
                _announce(folder)
                remove_abandoned_drafts(copy)
                for outdated in folder.glob(f"{name}-*.arrow"):
                    outdated.unlink()
                with whole_file(copy) as out:
                    for piece in _as_arrow(path, column):
                        out.write(piece)
    except OSError as error:
        raise ValueError(f"{path} cannot be unpacked ({error}). Set XDG_CACHE_HOME to a writable folder.") from None
    return copy


def _as_arrow(path: Path, column: str) -> Iterator[Any]:
    """The pieces of an Arrow stream. The caller writes them, so that a full disk is not taken for a damaged file."""
    with opened(path) as stream, open_columnar(stream) as file:
        fields = (
            (field.name, field.type.value_type if pyarrow.types.is_dictionary(field.type) else field.type)
            for field in file.schema
            if field.name != column and not any(kind in str(field.type) for kind in ("binary", ": dictionary<"))
        )
        schema = pyarrow.schema([*fields, (column, _AUDIO_TYPE)])
        yield schema.serialize()
        for batch in file.batches(None):
            parts = dict(zip(batch.column(column).type.names, batch.column(column).flatten(), strict=True))
            audio = pyarrow.StructArray.from_arrays([parts[name] for name in _AUDIO_TYPE.names], _AUDIO_TYPE.names)
            others = batch.select(schema.names[:-1]).columns
            yield pyarrow.record_batch([*others, audio], schema.names).cast(schema).serialize()


@cache
def _announce(folder: Path) -> None:
    _log.info("Unpacking the corpus's audio into %s. Later runs reuse it, and you may delete it between them.", folder)
