"""Options that mean the same in every command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Layout(StrEnum):
    padded = "padded"
    packed = "packed"


class Oversize(StrEnum):
    error = "error"
    drop = "drop"
    alone = "alone"


BudgetOption = Annotated[
    float | None,
    typer.Option(
        metavar="B",
        help="The most that one batch may occupy, in the sizes' unit. By default 32 × the mean size, or the largest "
        "size if that is more.",
    ),
]
LayoutOption = Annotated[
    Layout, typer.Option(case_sensitive=False, help="A padded batch occupies count × longest, a packed one the sum.")
]
RanksOption = Annotated[int, typer.Option(metavar="R", help="Data-parallel ranks.")]
AccumulateOption = Annotated[int, typer.Option(metavar="N", help="Batches that a rank runs in each step.")]
SeedOption = Annotated[int, typer.Option(metavar="N", help="Picks the shuffle.")]
HtmlOption = Annotated[Path | None, typer.Option(metavar="OUT", help="Also write the report as one page.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
