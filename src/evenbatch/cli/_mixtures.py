"""`--weights`, which draws a command's files as a mixture."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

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
    while len({own[-depth:] for own in parts}) < len(parts):
        depth += 1
    return [Path(*own[-depth:]).as_posix() for own in parts]


def weights_of(text: str, paths: Sequence[Path]) -> dict[str, float]:
    try:
        weights = [float(part) for part in re.split(r"\s*[,:\s]\s*", text.strip())]
    except ValueError:
        weights = []
    if len(weights) != len(paths) or not any(weights) or not all(0 <= weight < math.inf for weight in weights):
        raise ValueError(
            f"--weights is {text!r}, for {len(paths)} file{'s' * (len(paths) > 1)}. Give each file a number, zero or "
            "more and not all zero, with commas between, such as 7,3."
        )
    return dict(zip(names_of(paths), weights, strict=True))
