"""Plan, compare and print: the part that `plan` and `demo` share."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.status import Status
from rich.table import Column, Table

from evenbatch._support.checks import whole
from evenbatch._support.files import write_whole
from evenbatch.cli._common import printable
from evenbatch.planning._internal import Options, problem_of
from evenbatch.report._internal import Comparison, compare, page, summary


def progress(doing: str) -> Status:
    return Console(stderr=True).status(doing)


def show(
    title: str, sizes: NDArray[Any], budget: float | None, html: Path | None, as_json: bool, **options: Any
) -> dict[str, Any]:
    """Print the table, unless the result is wanted `as_json`, and return that result."""
    if budget is None:
        multiple = whole("multiple_of", options.get("multiple_of", 1), least=1)
        budget = math.ceil(max(32 * float(sizes.mean(dtype=np.float64)), float(sizes.max()), 1) / multiple) * multiple
    elif not 0 < budget < math.inf:
        raise ValueError(f"--budget is {budget:g}. Pass a finite number above zero.")
    problem = problem_of(sizes, Options(budget=budget, **options))
    with progress("Planning. The first run also compiles, which takes some seconds."):
        comparison = compare(problem)
    title = printable(title)
    if html is not None:
        write_whole(html, page(comparison, title).encode())
        Console(stderr=True).out(f"Wrote {html}", highlight=False)
    if not as_json:
        _print(title, comparison)
    return summary.as_json(comparison)


def _print(title: str, comparison: Comparison) -> None:
    first, *others = summary.HEADINGS
    figures = (Column(heading, justify="right", overflow="fold") for heading in others)
    table = Table(first, *figures, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False)
    *usual, planned = summary.rows(comparison)
    for row in usual:
        table.add_row(*row)
    table.add_row(*planned, style="bold")
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(title, style="bold", soft_wrap=True)
    console.print(*summary.settings(comparison), table, *summary.notes(comparison), sep="\n")
