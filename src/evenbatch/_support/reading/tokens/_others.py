"""Map other projects' token files: Megatron's, llm.c's, nanoGPT's and `.npy`."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.formats import LLM_C_GPT2, LLM_C_LLAMA3, MEGATRON_MAGIC
from evenbatch._support.reading.tokens._file import Tokens
from evenbatch._support.types import Ints

_MEGATRON = struct.Struct("<9sQBQQ")  # the magic, the version, the type's code, sequences, documents + 1
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_TYPES = {(LLM_C_GPT2, 1): "<u2", (LLM_C_LLAMA3, 7): "<u4"}  # by the magic and the version
_LLM_C_HEADER = 1024
_SAMPLED = 1 << 24  # bytes of a bare file


def mapped(path: Path) -> NDArray[np.uint8]:
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty. Pass a token file, such as lm prepare writes.")
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def bare_type(stored: NDArray[np.uint8]) -> str:
    """A file with no header is uint16, unless its numbers, read so, are the halves of wider ones.

    No vocabulary has 2**20 tokens, so the upper half of a uint32 is below 16. Real uint16 tokens are all that small at
    every other place only if they are at the places between, too.
    """
    halves = stored[:_SAMPLED].view("<u2")
    lower, upper = int(halves[::2].max()), int(halves[1::2].max(initial=0))
    if len(stored) % 4 or len(halves) < 4 or not (upper == 0 < lower or (upper < 16 and lower > 255)):
        return "<u2"
    return "<u8" if len(stored) % 8 == 0 and len(halves) > 4 and not halves.view("<u4")[1::2].any() else "<u4"


def read_npy(path: Path) -> Tokens:
    try:
        ids = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except ValueError as error:
        raise ValueError(f"{path}: NumPy cannot map it ({error}). Save a plain array of integers.") from None
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.flags.c_contiguous:
        raise ValueError(f"{path} holds {ids.dtype} in shape {ids.shape}. Save a row of integers, or rows in C order.")
    return Tokens(path, ids.ravel(), None, row_length=None if ids.ndim == 1 else ids.shape[1])


def read_llm_c(path: Path) -> Tokens:
    stored = mapped(path)
    magic, version, count = struct.unpack("<3i", stored[:12].tobytes().ljust(12))
    if (magic, version) not in _LLM_C_TYPES:
        raise ValueError(f"{path} is an llm.c file of version {version}, which is not supported. Save it as .npy.")
    dtype = np.dtype(_LLM_C_TYPES[magic, version])
    if len(stored) != _LLM_C_HEADER + count * dtype.itemsize:
        raise ValueError(f"{path} does not hold the {count:,} tokens that its llm.c header announces. Copy it again.")
    return Tokens(path, stored[_LLM_C_HEADER:].view(dtype), None)


def read_megatron(path: Path) -> Tokens:
    stored, index = mapped(path), path.with_suffix(".idx")
    bounds, dtype = megatron_index(index)
    if bounds[-1] * dtype.itemsize != len(stored):
        raise ValueError(f"{index} is not Megatron's index of the integers in {path}. Copy both again.")
    return Tokens(path, stored.view(dtype), bounds)


def megatron_index(path: Path) -> tuple[Ints, np.dtype[Any]]:
    """The documents' bounds, and the tokens' type.

    The index has each sequence's length, then its byte offset, then each document's first sequence.
    """
    index = mapped(path).data
    try:
        magic, version, code, sequences, documents = _MEGATRON.unpack_from(index)
        dtype = np.dtype(_MEGATRON_TYPES[code])
        starts = np.append(0, np.cumsum(np.frombuffer(index, "<i4", sequences, _MEGATRON.size), dtype=np.int64))
        offsets = np.frombuffer(index, "<i8", sequences, _MEGATRON.size + 4 * sequences)
        firsts = np.frombuffer(index, "<i8", documents, _MEGATRON.size + 12 * sequences)
        agrees = np.array_equal(offsets, starts[:-1] * dtype.itemsize) and (np.diff(starts) >= 0).all()
        if (magic, version) == (MEGATRON_MAGIC, 1) and agrees:
            return np.unique(np.concatenate([[0], starts[firsts], starts[-1:]])), dtype
    except (struct.error, ValueError, LookupError, OverflowError):
        pass
    raise ValueError(f"{path} is not Megatron's index of integer tokens, or is damaged. Copy it again.")
