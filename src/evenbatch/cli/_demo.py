"""`evenbatch demo`."""

import ast
import sys
import sysconfig
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from evenbatch.cli import _options as options
from evenbatch.cli._common import quieten, report
from evenbatch.cli._show import guard_page, progress, show

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
_TRAINED_ON = 300
_RACE = """
One epoch of a tiny language model on {documents} of these functions, in one process:
  shuffled, padded batches of {batch_size}  {shuffled[seconds]:6.1f} s, to a loss of {shuffled[loss]:.2f}
  evenbatch, packed              {evenbatch[seconds]:6.1f} s, to a loss of {evenbatch[loss]:.2f}
Speed-up: {measured_speed_up:.2f} × measured, and {predicted_speed_up:.2f} × predicted from these sizes."""


def demo(
    budget: options.BudgetOption = None,
    layout: options.LayoutOption = options.Layout.padded,
    ranks: options.RanksOption = 8,
    html: options.HtmlOption = None,
    overwrite: options.OverwriteOption = False,
    train: Annotated[bool, typer.Option(help="Also train a tiny model both ways, for about a minute.")] = True,
    as_json: options.JsonOption = False,
) -> None:
    """Plan the functions in Python's standard library, and train on some of them with and without the plan."""
    page = guard_page(html, [], overwrite)
    root = Path(sysconfig.get_path("stdlib"))
    with progress("Measuring the standard library's functions."):
        functions = [function for source in _sources(root) for function in _functions(source.read_bytes())]
    if not functions:
        raise ValueError(f"{root} has no Python source to measure. Run evenbatch plan on a file of sizes instead.")
    title, sizes = "The functions in Python's standard library, by length in bytes", np.array([*map(len, functions)])
    result = show(title, sizes, budget, page, as_json, layout=layout.value, ranks=ranks)
    raced = _raced(functions[:: len(functions) // _TRAINED_ON + 1]) if train else None
    if as_json or raced:
        report({**result, "training": raced}, as_json, _RACE.format(**raced) if raced else None)


def _raced(functions: list[bytes]) -> dict[str, Any] | None:
    try:
        from evenbatch.tasks.lm._internal import race
    except ModuleNotFoundError as error:
        print(f"The demo can also train a small model, and time the speed-up. {error}", file=sys.stderr)
        return None
    quieten()
    return race([function.decode(errors="replace") for function in functions])


def _sources(folder: Path) -> list[Path]:
    inner = [entry for entry in sorted(folder.glob("*")) if entry.is_dir() and entry.name not in _NOT_THE_LIBRARY]
    return [*sorted(folder.glob("*.py")), *(source for entry in inner for source in _sources(entry))]


def _functions(source: bytes) -> list[bytes]:
    """The lines of each function and method."""
    starts = [0, *accumulate(map(len, source.splitlines(keepends=True)))]
    return [
        source[starts[node.lineno - 1] : starts[node.end_lineno or node.lineno]]
        for outer in ast.parse(source).body
        for node in (outer.body if isinstance(outer, ast.ClassDef) else [outer])
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
