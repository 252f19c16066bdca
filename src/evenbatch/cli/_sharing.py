"""`--context-parallel`, which `plan` and `lm train` take."""

from typing import Annotated, Literal

import typer

ContextParallelOption = Annotated[
    str, typer.Option(metavar="N", help="Let blocks of N ranks, or all, share a sample that is long.")
]


def block_of(text: str) -> int | Literal["all"]:
    if text.strip().lower() == "all":
        return "all"
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"--context-parallel is {text!r}. Pass a number of ranks, or all.")
    return int(text)
