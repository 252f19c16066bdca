"""Open a token file in place: evenbatch's, Megatron's, llm.c's, nanoGPT's or a `.npy`."""

import hashlib
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Ints
from evenbatch.tasks.lm._token_file import MAGIC, Tokens, read_own

_MEGATRON = struct.Struct("<9sQBQQ")  # the magic, the version, the type's code, sequences, documents + 1
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by the magic and the version
_LLM_C_HEADER = 1024
_CHUNK = 1 << 24
_HASHED_WHOLE = 1 << 28  # bytes


def open_tokens(path: Path) -> Tokens:
    """Another project's file is read through once, for what ours has in its description."""
    if path.suffix == ".idx" or (not path.exists() and Path(f"{path}.idx").exists()):  # Megatron's users give a prefix
        path = Path(f"{str(path).removesuffix('.idx')}.bin")
    stored = _mapped(path)
    start = stored[:12].tobytes().ljust(12, b"\xff")
    if start.startswith(MAGIC):
        return read_own(path, stored)
    if start.startswith(b"\x93NUMPY"):
        tokens = _npy(path)
    elif path.with_suffix(".idx").exists():
        tokens = _megatron(path, stored)
    elif (kind := struct.unpack_from("<2i", start))[0] in (20240520, 20240801):
        tokens = Tokens(path, _llm_c(path, stored, kind, struct.unpack_from("<i", start, 8)[0]), None)
    elif path.suffix.lower() == ".bin" and len(stored) % 2 == 0:
        tokens = Tokens(path, stored.view(_bare_type(stored)), None)
    else:
        raise ValueError(
            f"{path} is not a token file, nor a .bin of whole tokens. If it is text, run lm prepare on it first."
        )
    return replace(tokens, described=_described(tokens))


def places_of(ids: NDArray[Any], token: int) -> Ints:
    places = [start + np.flatnonzero(ids[start : start + _CHUNK] == token) for start in range(0, len(ids), _CHUNK)]
    return np.concatenate(places)


def _mapped(path: Path) -> NDArray[np.uint8]:
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty. Pass a token file, such as lm prepare writes.")
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def _bare_type(stored: NDArray[np.uint8]) -> str:
    """A file with no header is uint16, unless its numbers, read so, are the halves of wider ones.

    No vocabulary has 2**20 tokens, so the upper half of a uint32 is below 16. Real uint16 tokens are all that small at
    every other place only if they are at the places between, too.
    """
    halves = stored[:_CHUNK].view("<u2")
    lower, upper = int(halves[::2].max()), int(halves[1::2].max(initial=0))
    if len(stored) % 4 or len(halves) < 4 or not (upper == 0 < lower or (upper < 16 and lower > 255)):
        return "<u2"
    return "<u8" if len(stored) % 8 == 0 and len(halves) > 4 and not halves.view("<u4")[1::2].any() else "<u4"


def _npy(path: Path) -> Tokens:
    try:
        ids = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except ValueError as error:
        raise ValueError(f"{path}: NumPy cannot map it ({error}). Save a plain array of integers.") from None
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.flags.c_contiguous:
        raise ValueError(f"{path} holds {ids.dtype} in shape {ids.shape}. Save a row of integers, or rows in C order.")
    return Tokens(path, ids.ravel(), None, row_length=None if ids.ndim == 1 else ids.shape[1])


def _llm_c(path: Path, stored: NDArray[np.uint8], kind: tuple[Any, ...], count: int) -> NDArray[Any]:
    if kind not in _LLM_C_TYPES:
        raise ValueError(f"{path} is an llm.c file of version {kind[1]}, which is not supported. Save it as .npy.")
    dtype = np.dtype(_LLM_C_TYPES[kind[0], kind[1]])
    if len(stored) != _LLM_C_HEADER + count * dtype.itemsize:
        raise ValueError(f"{path} does not hold the {count:,} tokens that its llm.c header announces. Copy it again.")
    return stored[_LLM_C_HEADER:].view(dtype)


def _megatron(path: Path, stored: NDArray[np.uint8]) -> Tokens:
    """The index has each sequence's length, then its byte offset, then each document's first sequence."""
    index = _mapped(path.with_suffix(".idx")).data
    try:
        magic, version, code, sequences, documents = _MEGATRON.unpack_from(index)
        ids = stored.view(_MEGATRON_TYPES[code])
        starts = np.append(0, np.cumsum(np.frombuffer(index, "<i4", sequences, _MEGATRON.size), dtype=np.int64))
        offsets = np.frombuffer(index, "<i8", sequences, _MEGATRON.size + 4 * sequences)
        firsts = np.frombuffer(index, "<i8", documents, _MEGATRON.size + 12 * sequences)
        agrees = starts[-1] == len(ids) and np.array_equal(offsets, starts[:-1] * ids.itemsize)
        if (magic, version) == (b"MMIDIDX\0\0", 1) and agrees and (np.diff(starts) >= 0).all():
            return Tokens(path, ids, np.unique(np.concatenate([[0], starts[firsts], [len(ids)]])))
    except (struct.error, ValueError, LookupError, OverflowError):
        pass
    raise ValueError(f"{path.with_suffix('.idx')} is not Megatron's index of the integers in {path}. Copy both again.")


def _described(tokens: Tokens) -> dict[str, Any]:
    """A large file is known by its length and a sixty-fourth of its tokens."""
    ids, largest = tokens.ids, 0
    if not len(ids):
        raise ValueError(f"{tokens.path} holds no tokens. Pass a token file, such as lm prepare writes.")
    digest = hashlib.sha256(str(len(ids)).encode())
    for start in range(0, len(ids), _CHUNK):
        chunk = ids[start : start + _CHUNK]
        if ids.dtype.kind == "i" and chunk.min() < 0:
            raise ValueError(f"{tokens.path}: token {start + chunk.argmin():,} is {chunk.min()}. Save ids, not labels.")
        largest = max(largest, int(chunk.max()))
        digest.update(chunk[: _CHUNK if ids.nbytes <= _HASHED_WHOLE else _CHUNK // 64].tobytes())
    return {"largest": largest, "digest": digest.hexdigest()}
