"""`evenbatch plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from evenbatch._support.errors import OversizeError
from evenbatch._support.reading.sizes import read_file
from evenbatch.cli import _options as options
from evenbatch.cli._common import OVERSIZE, report
from evenbatch.cli._mixtures import WeightsOption, names_of, weights_of
from evenbatch.cli._show import guard_page, progress, show, show_mixture
from evenbatch.planning import Cost


def plan(
    file: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="A list of numbers, CSV, TSV, JSON Lines, Parquet, Arrow, .npy or utt2dur, compressed or not.",
        ),
    ],
    budget: options.BudgetOption = None,
    column: Annotated[
        str | None, typer.Option(metavar="C", help="The sizes' column: its name, or its number from 1.")
    ] = None,
    counts: Annotated[
        str | None, typer.Option(metavar="C", help="For a histogram, the column of how many samples have each size.")
    ] = None,
    layout: options.LayoutOption = options.Layout.padded,
    ranks: options.RanksOption = 1,
    accumulate: options.AccumulateOption = 1,
    seed: options.SeedOption = 0,
    max_samples: options.MaxSamplesOption = None,
    multiple_of: Annotated[
        int, typer.Option(metavar="N", help="Round a padded length, or a packed row, up to this.")
    ] = 1,
    quadratic: Annotated[float, typer.Option(metavar="Q", help="A sample of size s costs s + Q·s².")] = 0,
    fair: Annotated[
        bool | None,
        typer.Option(
            "--fair/--no-fair",
            help="The fairest steps, or the most level. By default the fairest that cost three points of efficiency.",
        ),
    ] = None,
    oversize: options.OversizeOption = options.Oversize.error,
    weights: WeightsOption = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="A mixture's steps. By default as many as one epoch of all.")
    ] = None,
    html: options.HtmlOption = None,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Plan an epoch from a file of sizes, or a mixture from several, beside fixed-size batches."""
    page = guard_page(html, file, overwrite)
    names, shares = names_of(file), None if weights is None else weights_of(weights, file)
    with progress("Reading the sizes."):
        read = [read_file(path, column, counts) for path in file]
    columns = {name: source.table.name for name, source in zip(names, read, strict=True)}
    title = "; ".join(name + (f", column {used}" if used else "") for name, used in columns.items())
    chosen: dict[str, Any] = {
        "layout": layout.value,
        "ranks": ranks,
        "accumulate": accumulate,
        "seed": seed,
        "fair": fair,
        "max_samples": max_samples,
        "multiple_of": multiple_of,
        "cost": Cost(quadratic=quadratic),
        "oversize": oversize.value,
    }
    try:
        if len(file) == 1 and weights is None and steps is None:
            result = show(title, read[0].sizes, budget, page, as_json, **chosen) | {"column": columns[names[0]]}
        else:
            sources = {name: source.sizes for name, source in zip(names, read, strict=True)}
            result = show_mixture(title, sources, shares, steps, budget, page, as_json, **chosen) | {"columns": columns}
    except OversizeError as error:
        sample = error.sample
        while sample >= len(read[0].sizes):
            sample -= len(read.pop(0).sizes)
        raise ValueError(f"{read[0].where(sample)}: {error.problem} {OVERSIZE}") from None
    if as_json:
        report(result, as_json)
