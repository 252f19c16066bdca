"""What every token file is read as, and evenbatch's own format, which docs/formats.md specifies."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Ints

FORMAT = 1
HEADER = struct.Struct("<8s5Q")  # the magic, the format, bytes a token, tokens, documents, edges


@dataclass(frozen=True, eq=False)
class Tokens:
    """A token file of any format, read in place."""

    path: Path
    ids: NDArray[Any]
    bounds: Ints | None  # document d is ids[bounds[d]:bounds[d + 1]]. None for a plain stream.
    edges: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # where tokens stop and start being targets
    described: dict[str, Any] = field(default_factory=dict)
    row_length: int | None = None  # where the documents are the rows of an array, which may be padded
    spans: tuple[Ints, Ints] | None = None  # where a mask says that each document starts and stops


def read_token_file(path: Path, stored: NDArray[np.uint8]) -> Tokens:
    try:
        _, number, width, tokens, documents, edges = HEADER.unpack_from(stored.data)
        if number == FORMAT:
            ids = np.frombuffer(stored.data, {2: "<u2", 4: "<u4"}[width], tokens, HEADER.size)
            start = HEADER.size + (ids.nbytes + 7) // 8 * 8
            places = np.frombuffer(stored.data, "<i8", documents + 1 + edges, start)
            stated = json.loads(stored[start + places.nbytes :][: 1 << 16].tobytes())
            described = {name: str(stated[name]) for name in ("tokenizer", "vocabulary", "digest")}
            bounds = places[: documents + 1]
            if bounds[0] or bounds[-1] != tokens or (np.diff(bounds) < 0).any():
                raise ValueError
            return Tokens(path, ids, bounds, places[documents + 1 :], described | {"largest": int(stated["largest"])})
    except (struct.error, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise ValueError(f"{path} is cut short or damaged. Copy it again, or make it again with lm prepare.") from None
    raise ValueError(f"{path} has format {number}, and this release reads {FORMAT}. Upgrade evenbatch.")
