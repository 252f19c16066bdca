"""`evenbatch plan`."""

from pathlib import Path
from typing import Annotated

import typer

from evenbatch._support.errors import OversizeError
from evenbatch._support.reading.sizes import read_file
from evenbatch.cli import _options as options
from evenbatch.cli._common import OVERSIZE, report
from evenbatch.cli._show import progress, show
from evenbatch.planning import Cost


def plan(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="A list of numbers, CSV, TSV, JSON Lines, Parquet, .npy or Kaldi's utt2dur, gzipped or not.",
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
    html: options.HtmlOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Plan an epoch from a file of sizes, beside fixed-size batches."""
    if html is not None and html.exists() and html.samefile(file):
        raise ValueError(f"--html {html} would overwrite the sizes. Name another file.")
    with progress("Reading the sizes."):
        read = read_file(file, column, counts)
    try:
        result = show(
            file.name + (f", column {read.table.name}" if read.table.name else ""),
            read.sizes,
            budget,
            html,
            as_json,
            layout=layout.value,
            ranks=ranks,
            accumulate=accumulate,
            seed=seed,
            fair=fair,
            max_samples=max_samples,
            multiple_of=multiple_of,
            cost=Cost(quadratic=quadratic),
            oversize=oversize.value,
        )
    except OversizeError as error:
        raise ValueError(f"{read.where(error.sample)}: {error.problem} {OVERSIZE}") from None
    if as_json:
        report(result, as_json)
