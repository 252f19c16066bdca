"""A comparison in words and figures, the same for the terminal, the page and JSON."""

from dataclasses import asdict
from typing import Any

import numpy as np

from evenbatch.report._compare import Comparison

HEADINGS = ("batches", "steps", "padding", "step efficiency", "unfairness", "largest batch", "speed-up")
SOURCE_HEADINGS = ("source", "share", "passes", "samples")


def figure(number: float) -> str:
    """A size, to four digits or the nearest whole number."""
    return f"{number:,.0f}" if number >= 1000 else f"{number:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def settings(comparison: Comparison) -> list[str]:
    problem, dimension = comparison.problem, comparison.problem.dimensions[0]
    sizes, accumulate = problem.sizes, problem.options.accumulate
    ranks = counted(problem.options.ranks, "rank") + (f" × {accumulate} batches" if accumulate > 1 else "")
    return [
        f"{counted(len(sizes), 'sample')}, of size {figure(float(sizes.min()))} to {figure(float(sizes.max()))} "
        f"(mean {figure(float(sizes.mean(dtype=np.float64)))}).",
        f"{'Padded' if dimension.padded else 'Packed'} batches for {ranks}, "
        f"within a budget of {figure(dimension.budget or 0)}.",
    ]


def rows(comparison: Comparison) -> list[tuple[str, ...]]:
    return [
        (
            method.name,
            f"{method.steps:,}",
            f"{method.padding:.1%}",
            f"{method.step_efficiency:.1%}",
            f"{method.unfairness:.1f} ×",
            figure(method.largest_batch),
            f"{comparison.speed_up(method):.2f} ×",
        )
        for method in comparison.methods
    ]


def source_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    return [
        (name, f"{drawn.share:.2%}", figure(drawn.passes), f"{drawn.samples:,}")
        for name, drawn in comparison.sources.items()
    ]


def notes(comparison: Comparison) -> list[str]:
    stats = comparison.stats
    sentences = [
        f"Shuffled and length-grouped batches are padded, and hold {counted(comparison.batch_size, 'sample')}: the "
        "plan's mean. The speed-up is predicted from the sizes, not timed. Unfairness is how much a step's mean size "
        "varies, as a multiple of a shuffle's."
    ]
    if stats.unfairness > 5 and comparison.problem.options.slots == 1:  # type: ignore[operator]
        sentences.append(
            "A step of one batch holds samples of like size. For fair steps, divide the budget by four and pass "
            "--accumulate 4. fit and attach take such steps by default."
        )
    if comparison.run_steps > stats.steps:
        sentences.append(
            f"The batches are those of the first {stats.steps:,} of {comparison.run_steps:,} steps. The sources' "
            "passes and samples are projected from them to the whole run."
        )
    if stats.keys_sent:
        sentences.append(
            f"Long samples are split. In each layer, the ranks fetch the keys of {stats.keys_sent:.2f} tokens for each "
            "token of the data, which the speed-up does not count. The largest batch is what a rank loads."
        )
    if stats.dropped:
        sentences.append(f"Left out of every row, as over the budget: {counted(stats.dropped, 'sample')}.")
    if stats.empty_slots:
        sentences.append(
            f"The plan has {counted(stats.empty_slots, 'empty slot')}: there are too few samples to fill them."
        )
    return sentences


def as_json(comparison: Comparison) -> dict[str, Any]:
    sources = {name: asdict(drawn) for name, drawn in comparison.sources.items()}
    mixture = {"sources": sources, "steps": comparison.run_steps, "measured_steps": comparison.stats.steps}
    return {
        **asdict(comparison.stats),
        **(mixture if sources else {}),
        "budget": comparison.problem.dimensions[0].budget,
        "fixed_batch_size": comparison.batch_size,
        "comparison": {
            method.name: {
                "steps": method.steps,
                "padding": method.padding,
                "step_efficiency": method.step_efficiency,
                "unfairness": method.unfairness,
                "largest_batch": method.largest_batch,
                "speed_up": comparison.speed_up(method),
            }
            for method in comparison.methods
        },
    }
