"""Find a source's token files, and open each by its format."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evenbatch._support.reading.folders import shards_in
from evenbatch._support.reading.formats import Format, stored_format
from evenbatch._support.reading.tokens._arrow import arrow_tokens
from evenbatch._support.reading.tokens._file import Tokens, read_token_file
from evenbatch._support.reading.tokens._others import (
    bare_type,
    mapped,
    megatron_index,
    read_llm_c,
    read_megatron,
    read_npy,
)
from evenbatch._support.types import Ints, Source

_CHUNK = 1 << 24
_HASHED_WHOLE = 1 << 28  # bytes


def open_source(source: Source | Sequence[Source]) -> list[Tokens]:
    """A file, a folder of shards, or a list of either. Another project's file is read through once, to describe it."""
    given = [Path(path) for path in ([source] if isinstance(source, str | os.PathLike) else source)]
    parts = [tokens for path in token_shards(given) for tokens in _open(path) if len(tokens.ids)]
    if not parts:
        raise ValueError(
            f"{given[0] if given else source} holds no tokens. Pass a token file, such as lm prepare writes."
        )
    return [tokens if tokens.described else replace(tokens, described=_described(tokens)) for tokens in parts]


def token_shards(paths: Sequence[Path]) -> list[Path]:
    """Each file once. Megatron's pair counts as its `.bin`, and may be named by either, or by their prefix."""
    shards = (shard for path in paths for shard in shards_in(path))
    return list(dict.fromkeys(map(_megatron_data, shards)))


def holds_tokens(path: Path) -> bool:
    """Whether it is a file of tokens and nothing else, which Arrow and `.npy` need not be."""
    if _has_index(_megatron_data(path)):
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    file_format = stored_format(path)
    is_bare = path.suffix.lower() == ".bin" and not (file_format.is_columnar or file_format is Format.NPY)
    return is_bare or file_format in (Format.TOKENS, Format.LLM_C)


def stored_sizes(path: Path) -> Ints | None:
    """The documents' sizes, from a file that `holds_tokens`. None if only its end token can tell them."""
    if _has_index(path := _megatron_data(path)):
        return np.diff(megatron_index(path.with_suffix(".idx"))[0])
    bounds = read_token_file(path, mapped(path)).bounds if stored_format(path) is Format.TOKENS else None
    return None if bounds is None else np.diff(bounds)


def _megatron_data(path: Path) -> Path:
    if path.suffix == ".idx" or (not path.exists() and Path(f"{path}.idx").exists()):
        return Path(f"{str(path).removesuffix('.idx')}.bin")
    return path


def _has_index(path: Path) -> bool:
    return path.suffix.lower() == ".bin" and path.with_suffix(".idx").is_file()


def _open(path: Path) -> list[Tokens]:
    stored, file_format = mapped(path), stored_format(path)
    if file_format is Format.TOKENS:
        return [read_token_file(path, stored)]
    if file_format is Format.NPY:
        return [read_npy(path)]
    if _has_index(path):
        return [read_megatron(path)]
    if file_format is Format.LLM_C:
        return [read_llm_c(path)]
    if path.suffix.lower() == ".bin" and len(stored) % 2 == 0:
        return [Tokens(path, stored.view(bare_type(stored)), None)]
    if file_format in (Format.ARROW, Format.ARROW_STREAM):
        return list(arrow_tokens(path))
    raise ValueError(
        f"{path} is not a token file, nor a .bin of whole tokens. If it is text or records, run lm prepare on it first."
    )


def _described(tokens: Tokens) -> dict[str, Any]:
    """A large file is known by its length and a sixty-fourth of its tokens."""
    ids, largest = tokens.ids, 0
    digest = hashlib.sha256(str(len(ids)).encode())
    for start in range(0, len(ids), _CHUNK):
        chunk = ids[start : start + _CHUNK]
        if ids.dtype.kind == "i" and chunk.min() < 0:
            raise ValueError(f"{tokens.path}: token {start + chunk.argmin():,} is {chunk.min()}. Save ids, not labels.")
        largest = max(largest, int(chunk.max()))
        digest.update(chunk[: _CHUNK if ids.nbytes <= _HASHED_WHOLE else _CHUNK // 64].tobytes())
    digest.update(tokens.edges.astype("<i8").data)
    return {"largest": largest, "digest": digest.hexdigest()}
