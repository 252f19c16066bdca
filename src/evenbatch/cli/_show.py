"""Plan, compare and print: the part that `plan` and `demo` share."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.status import Status
from rich.table import Column, Table

from evenbatch._support.checks import whole
from evenbatch._support.outputs import OutputFile, guard_file, is_our_page
from evenbatch.cli._common import printable
from evenbatch.planning import Plan
from evenbatch.planning._internal import Options, Problem, plan_epoch, problem_of
from evenbatch.report._internal import Comparison, Drawn, compare, page, summary
from evenbatch.sampler import MixtureSampler
from evenbatch.sampler._internal import first_steps

_PLANNING = "Planning. The first run also compiles, which takes some seconds."
_SECONDS_A_LINE = 10
_MOST_PLANNED = 1 << 23  # samples of a mixture


def progress(doing: str) -> Status:
    return Console(stderr=True).status(doing)


@contextmanager
def counting(doing: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a count so far: in place in a terminal, and as an occasional line in a log."""
    status, printed = progress(f"{doing}."), time.monotonic()

    def count(words: str) -> None:
        nonlocal printed
        status.update(f"{doing}: {words}")
        if not status.console.is_terminal and time.monotonic() > printed + _SECONDS_A_LINE:
            status.console.out(f"{doing}: {words}", highlight=False)
            printed = time.monotonic()

    with status:
        yield count


def guard_page(html: Path | None, inputs: list[Path], overwrite: bool) -> OutputFile | None:
    if html is None:
        return None
    return guard_file(html, "plan", inputs=inputs, overwrite=overwrite, is_earlier_output=is_our_page)


def show(
    title: str, sizes: NDArray[Any], budget: float | None, html: OutputFile | None, as_json: bool, **options: Any
) -> dict[str, Any]:
    """Print the table, unless the result is wanted `as_json`, and return that result."""
    problem = problem_of(sizes, Options(budget=_budget(budget, sizes, options), **options))
    with progress(_PLANNING):
        plan = plan_epoch(problem, 0)
        comparison = compare(problem, plan)
        if problem.options.block > 1 and len(plan):
            *ordinary, planned = comparison.methods
            comparison = replace(comparison, methods=[*ordinary, _whole_samples(problem, plan), planned])
    return _shown(title, comparison, html, as_json)


def _whole_samples(problem: Problem, plan: Plan) -> Any:
    """The row of a plan that splits nothing, with the budget that its longest sample would then need."""
    sizes, options = problem.sizes[np.sort(plan.indices), 0], problem.options
    longest = float(problem.dimensions[0].rounded(sizes.max(keepdims=True).astype(np.float64))[0])
    if longest > (problem.dimensions[0].ceiling or longest):
        options = replace(options, budget=longest, batch_limit=None)
    unsplit = problem_of(sizes, replace(options, context_parallel=1))
    return replace(compare(unsplit, plan_epoch(unsplit, 0)).methods[-1], name="whole samples")


def show_mixture(
    title: str,
    sources: dict[str, NDArray[Any]],
    weights: dict[str, float] | None,
    steps: int | None,
    max_passes: float | dict[str, float] | None,
    budget: float | None,
    html: OutputFile | None,
    as_json: bool,
    **options: Any,
) -> dict[str, Any]:
    """The same for a mixture. Of a long run, only the start is planned."""
    sizes = np.concatenate(list(sources.values()))
    checked = Options(budget=_budget(budget, sizes, options), **options)
    with progress(_PLANNING):
        steps = steps or max(len(plan_epoch(problem_of(sizes, checked), 0)), 1)
        sampler = MixtureSampler(
            sources, checked.budget, weights=weights, steps=steps, max_passes=max_passes, rank=0, **options
        )
        if step_budget := options.get("step_budget"):  # as the sampler has divided it
            limit = step_budget / (checked.ranks * sampler.accumulate)
            checked = replace(checked, step_budget=None, accumulate=sampler.accumulate, batch_limit=(limit,))
        indices, offsets = first_steps(sampler, _MOST_PLANNED)
        problem = problem_of(sizes[indices], checked)
        plan = Plan(np.arange(len(indices)), offsets, checked.slots, problem)
        drawn = {
            name: Drawn(source.share, source.passes, source.samples)
            for name, source in sampler.served(len(plan) * checked.accumulate).items()
        }
        if len(plan) < steps and problem.sizes.any():
            run_size = float(problem.sizes.sum(dtype=np.float64)) * steps / len(plan)
            drawn = _projected(drawn, run_size, sources, max_passes)
        served = {printable(name): source for name, source in drawn.items()}
        comparison = replace(compare(problem, plan), sources=served, run_steps=steps)
    if checked.oversize == "drop":
        dropped = int((sizes > problem.dimensions[0].largest).sum())
        comparison = replace(comparison, stats=replace(comparison.stats, dropped=dropped))
    return _shown(title, comparison, html, as_json)


def _projected(
    drawn: dict[str, Drawn],
    run_size: float,
    sources: dict[str, NDArray[Any]],
    max_passes: float | dict[str, float] | None,
) -> dict[str, Drawn]:
    """Divide the whole run by the shares so far. What a source cannot give under `max_passes` goes to the others."""
    limits = max_passes if isinstance(max_passes, dict) else dict.fromkeys(sources, max_passes or math.inf)
    totals = {name: float(sizes.sum(dtype=np.float64)) or 1 for name, sizes in sources.items()}
    shares = {name: drawn[name].share for name in sources}
    passes, size_left, shares_left = dict.fromkeys(sources, 0.0), run_size, sum(shares.values())
    for name in sorted(filter(shares.get, sources), key=lambda name: limits[name] * totals[name] / shares[name]):
        passes[name] = min(size_left * shares[name] / shares_left / totals[name], limits[name])
        size_left, shares_left = size_left - passes[name] * totals[name], shares_left - shares[name]
    return {
        name: Drawn(passes[name] * totals[name] / run_size, passes[name], round(passes[name] * len(sizes)))
        for name, sizes in sources.items()
    }


def _budget(budget: float | None, sizes: NDArray[Any], options: dict[str, Any]) -> float:
    if budget is None:
        multiple = whole("multiple_of", options.get("multiple_of", 1), least=1)
        return math.ceil(max(32 * float(sizes.mean(dtype=np.float64)), float(sizes.max()), 1) / multiple) * multiple
    if not 0 < budget < math.inf:
        raise ValueError(f"--budget is {budget:g}. Pass a finite number above zero.")
    return budget


def _shown(title: str, comparison: Comparison, html: OutputFile | None, as_json: bool) -> dict[str, Any]:
    title = printable(title)
    if html is not None:
        html.write(page(comparison, title).encode())
        Console(stderr=True).out(f"Wrote {html.path}", highlight=False)
    if not as_json:
        _print(title, comparison)
    return summary.as_json(comparison) | {"accumulate": comparison.problem.options.accumulate}


def _print(title: str, comparison: Comparison) -> None:
    table = _table(summary.HEADINGS, summary.rows(comparison))
    table.rows[-1].style = "bold"
    sources = [_table(summary.SOURCE_HEADINGS, summary.source_rows(comparison)), ""] if comparison.sources else []
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(title, style="bold", soft_wrap=True)
    console.print(*summary.settings(comparison), "", *sources, table, "", *summary.notes(comparison), sep="\n")


def _table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> Table:
    figures = (Column(heading, justify="right", overflow="fold") for heading in headings[1:])
    table = Table(headings[0], *figures, box=box.SIMPLE_HEAD, padding=0, show_edge=False)  # to fit 80 columns
    for row in rows:
        table.add_row(*row)
    return table
