"""`evenbatch demo`."""

import ast
import sysconfig
from itertools import accumulate
from pathlib import Path

import numpy as np

from evenbatch.cli import _options as options
from evenbatch.cli._show import progress, show

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


def demo(
    budget: options.BudgetOption = None,
    layout: options.LayoutOption = options.Layout.padded,
    ranks: options.RanksOption = 8,
    html: options.HtmlOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Plan the functions in Python's standard library, as if to train on them."""
    root = Path(sysconfig.get_path("stdlib"))
    with progress("Measuring the standard library's functions."):
        sizes = [size for source in _sources(root) for size in _function_lengths(source.read_bytes())]
    if not sizes:
        raise ValueError(f"{root} has no Python source to measure. Run evenbatch plan on a file of sizes instead.")
    title = "The functions in Python's standard library, by length in bytes"
    show(title, np.array(sizes), budget, html, as_json, layout=layout.value, ranks=ranks)


def _sources(folder: Path) -> list[Path]:
    inner = [entry for entry in sorted(folder.glob("*")) if entry.is_dir() and entry.name not in _NOT_THE_LIBRARY]
    return [*sorted(folder.glob("*.py")), *(source for entry in inner for source in _sources(entry))]


def _function_lengths(source: bytes) -> list[int]:
    """The bytes in the lines of each function and method."""
    starts = [0, *accumulate(map(len, source.splitlines(keepends=True)))]
    return [
        starts[node.end_lineno or node.lineno] - starts[node.lineno - 1]
        for outer in ast.parse(source).body
        for node in (outer.body if isinstance(outer, ast.ClassDef) else [outer])
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
