"""A comparison as one HTML page, with inline SVG and no script. Lengths in the drawings are percentages."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenbatch.report import _summary
from evenbatch.report._compare import Comparison, Method
from evenbatch.report._templates import rendered

_BARS = 64


class _Bar(NamedTuple):
    slot: int
    start: float
    useful: float
    padding: float
    waiting: float


def page(comparison: Comparison, title: str) -> str:
    longest = max(float(method.turn_costs.sum()) for method in comparison.methods) or 1.0
    return rendered(
        "evenbatch.report",
        title=title,
        settings=_summary.settings(comparison),
        headings=_summary.HEADINGS,
        rows=_summary.rows(comparison),
        source_headings=_summary.SOURCE_HEADINGS,
        sources=_summary.source_rows(comparison),
        notes=_summary.notes(comparison),
        histogram=_histogram(comparison.problem.sizes[:, 0]),
        timelines=[(method, _timeline(method, 100 / longest)) for method in comparison.methods],
        accumulate=comparison.problem.options.accumulate,
        lanes=comparison.methods[-1].batch_costs.shape[1],
        ranks=comparison.problem.options.ranks,
    )


def _timeline(method: Method, scale: float) -> list[_Bar]:
    starts = np.cumsum(method.turn_costs) - method.turn_costs
    padding = method.batch_costs - method.useful
    waiting = method.turn_costs[:, None] - method.batch_costs
    parts = np.stack(np.broadcast_arrays(starts[:, None], method.useful, padding, waiting), axis=-1)
    lengths = np.maximum(parts * scale, 0).tolist()
    return [_Bar(slot, *bar) for turn in lengths for slot, bar in enumerate(turn)]


def _histogram(sizes: NDArray[Any]) -> dict[str, Any]:
    """Bars of whole sizes are a whole number wide, as otherwise some would span more sizes than others."""
    largest = float(sizes.max())
    width = math.ceil((largest + 1) / _BARS) if sizes.dtype.kind == "u" else max(largest, 1e-200) / _BARS
    bars = math.ceil((largest + 1) / width) if sizes.dtype.kind == "u" else _BARS
    counts = np.histogram(sizes, np.arange(bars + 1, dtype=np.float64) * width)[0]
    return {
        "bars": [
            # The square root keeps the few long samples, which cause the padding, in sight.
            (100 * math.sqrt(count / counts.max()), f"From {_summary.figure(bar * width)}: {count:,}")
            for bar, count in enumerate(counts.tolist())
        ],
        "ticks": [_summary.figure(bars * width * quarter / 4) for quarter in range(5)],
        "tallest": f"{counts.max():,}",
    }
