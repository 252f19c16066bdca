"""`evenbatch plan`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from evenbatch._support.chunking import chunk_spans
from evenbatch._support.errors import OversizeError
from evenbatch._support.reading.folders import files_under
from evenbatch.cli import _options as options
from evenbatch.cli._common import OVERSIZE, printable, report
from evenbatch.cli._mixtures import WeightsOption, sources_of, weights_by_name
from evenbatch.cli._plan_inputs import Measured, Measurer, is_recording
from evenbatch.cli._plan_line import line_of_code
from evenbatch.cli._reading import ChatOption, IgnoreOption, SeparatorOption, unescaped
from evenbatch.cli._sharing import ContextParallelOption, block_of
from evenbatch.cli._show import counting, guard_page, show, show_mixture
from evenbatch.cli._train import passes_of
from evenbatch.planning import Cost

_CUT_NOTE = (
    "--context cuts every long sample as a text. attach refuses to cut one whose prompt is masked, as a chat's may be."
)
_SHARE = " Or cut a long text with --context, or let more --ranks share it, with --layout packed --context-parallel."


def plan(
    file: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Sizes, texts, chats, token files or audio: a file, a folder or numbered shards.",
        ),
    ],
    budget: options.BudgetOption = None,
    step_budget: options.StepBudgetOption = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="Count a text's tokens, and not its characters.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Cut longer documents into chunks of this many tokens.")
    ] = None,
    column: Annotated[
        str | None, typer.Option(metavar="C", help="The column of sizes or of text: its name, or its number from 1.")
    ] = None,
    counts: Annotated[
        str | None, typer.Option(metavar="C", help="For a histogram, the column of how many samples have each size.")
    ] = None,
    layout: options.LayoutOption = options.Layout.padded,
    ranks: options.RanksOption = 1,
    accumulate: options.AccumulateOption = 1,
    context_parallel: ContextParallelOption = "1",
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
    max_passes: options.MaxPassesOption = None,
    separator: SeparatorOption = None,
    chat: ChatOption = False,
    ignore: IgnoreOption = None,
    html: options.HtmlOption = None,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Show what planned batches would gain on your data: an epoch of one dataset, or a mixture of several."""
    page = guard_page(
        html, [path for given in file for path in files_under(given) if path != html or path == given], overwrite
    )
    are_recordings = len(file) > 1 and all(map(is_recording, file))  # each is a sample, and not a dataset
    paths = {f"{len(file):,} recordings": file} if are_recordings else sources_of(file, weights)
    is_mixture = len(paths) > 1 or weights is not None or steps is not None or max_passes is not None
    passes = passes_of(max_passes, list(paths))
    sharing = _sharing(context_parallel, layout, is_mixture)
    shares = None if weights is None else weights_by_name(weights, paths)
    with counting("Measuring") as count:
        measurer = Measurer(column, counts, tokenizer, unescaped(separator), chat, ignore or (), count)
        sources = {name: _cut(measurer.measure(shards), context) for name, shards in paths.items()}
    unit = _unit_of(sources)
    title = "; ".join(_title(name, source) for name, source in sources.items())
    chosen: dict[str, Any] = {
        "layout": layout.value,
        "ranks": ranks,
        "accumulate": accumulate,
        "step_budget": step_budget,
        "seed": seed,
        "fair": fair,
        "max_samples": max_samples,
        "multiple_of": multiple_of,
        "cost": Cost(quadratic=quadratic),
        "oversize": oversize.value,
        **sharing,
    }
    try:
        if is_mixture:
            sizes = {name: source.sizes for name, source in sources.items()}
            result = show_mixture(title, sizes, shares, steps, passes, budget, page, as_json, **chosen)
            result["columns"] = {name: source.column for name, source in sources.items()}
        else:
            (source,) = sources.values()
            result = show(title, source.sizes, budget, page, as_json, **chosen) | {"column": source.column}
    except OversizeError as error:
        remedy = _SHARE if "context_parallel" in error.remedy and not is_mixture else ""
        raise ValueError(f"{_place_of(error.sample, sources)}: {error.problem} {OVERSIZE}{remedy}") from None

    notes = list(dict.fromkeys(note for source in sources.values() for note in source.notes))
    mixture = {"weights": shares, "steps": result["steps"], "max_passes": passes} if is_mixture else {}
    is_whole = all(source.sizes.dtype.kind in "iu" for source in sources.values())
    lead, line = line_of_code(unit, is_whole, result["budget"], chosen | {"context": context}, mixture)
    result |= {"unit": unit, "notes": notes, "code": line}
    report(result, as_json, "\n".join(map(printable, [*notes, "", lead, f"    {line}"])))


def _sharing(ranks: str, layout: options.Layout, is_mixture: bool) -> dict[str, int | str]:
    """The option for `--context-parallel`, or none."""
    if (block := block_of(ranks)) == 1:
        return {}
    if is_mixture:
        raise ValueError("--context-parallel is for an epoch, and not a mixture. Plan one dataset, with no --steps.")
    if layout is not options.Layout.packed:
        raise ValueError("--context-parallel lays the pieces of samples end to end. Pass --layout packed.")
    return {"context_parallel": block}


def _cut(source: Measured, context: int | None) -> Measured:
    """The sizes of the chunks that `Chunks` would make."""
    if context is None:
        return source
    if source.sizes.dtype.kind == "f" or source.unit not in (None, "tokens"):
        raise ValueError("--context counts tokens, and these sizes do not. For a text, pass --tokenizer.")
    spans = chunk_spans(source.sizes.astype(np.int64) - 1, context - 1, keep_empty=True)
    notes = (*source.notes, _CUT_NOTE) if len(spans.targets) > len(source.sizes) else source.notes
    return replace(
        source, sizes=spans.targets + 1, where=lambda chunk: source.where(int(spans.documents[chunk])), notes=notes
    )


def _unit_of(sources: dict[str, Measured]) -> str | None:
    units = {source.unit: name for name, source in sources.items() if source.unit}
    if len(units) > 1:
        each = ", and ".join(f"{name} is in {unit}" for unit, name in units.items())
        raise ValueError(f"{each}. A mixture needs one unit. To count a text's tokens, pass --tokenizer.")
    return next(iter(units), None)


def _title(name: str, source: Measured) -> str:
    return (
        name + (f", column {source.column}" if source.column else "") + (f", in {source.unit}" if source.unit else "")
    )


def _place_of(sample: int, sources: dict[str, Measured]) -> str:
    for source in sources.values():
        if sample < len(source.sizes):
            break
        sample -= len(source.sizes)
    return source.where(sample)
