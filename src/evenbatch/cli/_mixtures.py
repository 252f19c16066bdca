"""`--weights`, which draws a command's files as a mixture."""

import math
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import typer

from evenbatch._support.reading.folders import grouped_shards

WeightsOption = Annotated[
    str | None,
    typer.Option(metavar="W,W", help="Draw the files in these shares of the summed size, such as 7,3, for --steps."),
]


def names_of(paths: Sequence[Path]) -> list[str]:
    """Each file's name, with as many of its folders as it takes to tell all apart."""
    parts = [path.absolute().parts for path in paths]
    if len(set(parts)) < len(parts):
        raise ValueError("A file is named twice. Name it once, and give it more of --weights.")
    depth = 1
    while len({path[-depth:] for path in parts}) < len(parts):
        depth += 1
    return [Path(*path[-depth:]).as_posix() for path in parts]


def sources_of(paths: Sequence[Path], weights: str | None, grouped: bool = True) -> dict[str, list[Path]]:
    """Each source's files, by its name. Numbered shards are one source, unless there is a weight for each."""
    given = set(paths)
    paths = [path for path in paths if path.suffix != ".idx" or path.with_suffix(".bin") not in given]  # Megatron's
    names = names_of(paths)
    if not grouped or (weights is not None and len(_numbers_in(weights)) == len(paths)):
        return {name: [path] for name, path in zip(names, paths, strict=True)}
    groups = grouped_shards(paths)
    return dict(zip(names_of(list(map(_pattern_of, groups))), groups, strict=True))


def _pattern_of(shards: list[Path]) -> Path:
    """As `web-*.bin` is of `web-00.bin` and `web-01.bin`. More shards of the same source leave it as it is."""
    if len(shards) == 1:
        return shards[0]
    start = os.path.commonprefix([shard.name for shard in shards]).rstrip("0123456789")  # noqa: RUF071 - of names
    return shards[0].with_name(f"{start}*{shards[0].suffix}")


def _numbers_in(text: str) -> list[float]:
    try:
        return [float(part) for part in re.split(r"\s*[,:\s]\s*", text.strip())]
    except ValueError:
        return []


def weights_of(text: str, paths: Sequence[Path]) -> dict[str, float]:
    return weights_by_name(text, names_of(paths))


def weights_by_name(text: str, names: Collection[str]) -> dict[str, float]:
    weights = _numbers_in(text)
    if len(weights) != len(names) or not any(weights) or not all(0 <= weight < math.inf for weight in weights):
        raise ValueError(
            f"--weights is {text!r}, for {len(names)} file{'s' * (len(names) > 1)}. Give each file a number, zero or "
            "more and not all zero, with commas between, such as 7,3."
        )
    return dict(zip(names, weights, strict=True))
