"""A mixture's sources. Each is read through once, a chunk at a time, and nothing is kept for a sample."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.checks import array_of
from evenbatch._support.errors import OversizeError, SampleError
from evenbatch._support.types import Floats
from evenbatch.planning._internal import Options, problem_of
from evenbatch.sampler._oversize import OVERSIZE_REMEDY, over_budget
from evenbatch.sampler._weights import Stages, check_names
from evenbatch.sampler.mixture._shuffle import hash_of, shuffled

_log = logging.getLogger("evenbatch")
_CHUNK = 1 << 18
_TYPICAL = 1 << 15  # sizes that stand for a run


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    start: int  # of its indices, among those of all the sources
    sizes: NDArray[Any]  # the caller's own, of shape (n, d)
    kept: int  # the samples that are not dropped
    totals: Floats  # (d,) of their sizes
    fingerprint: str

    def amount(self, by: str) -> float:
        """What one pass holds of that which the weights are shares of."""
        return float(self.totals[0] if by == "size" else self.kept)


class OversizeInSource(OversizeError):
    """`sample` counts through the sources laid end to end, and the message counts within the source."""

    label = ""

    def __str__(self) -> str:
        return f"{self.label}: {self.problem} {self.remedy}"


def sources_of(sizes: Any, options: Options) -> list[Source]:
    if not isinstance(sizes, Mapping):
        raise TypeError(f"sizes is a {type(sizes).__name__}. Pass a dict with each source's name and its sizes.")
    check_names("sizes", sizes)
    sources: list[Source] = []
    for name, given in sizes.items():
        start = sources[-1].start + len(sources[-1].sizes) if sources else 0
        try:
            array = array_of(given)
            if not array.ndim or not len(array):
                raise ValueError("it has no samples. Pass a size for each, or remove the source.")
            sources.append(_scanned(name, start, array, options))
        except OversizeError:
            raise
        except SampleError as error:
            raise ValueError(f"sizes[{name!r}][{error.sample}]: {error.problem}") from None
        except (TypeError, ValueError) as error:
            raise type(error)(f"Source {name!r}: {error}") from None
        if len(sources[-1].totals) != len(sources[0].totals):
            raise ValueError(
                f"A size has {len(sources[0].totals)} dimensions in {sources[0].name!r}, and "
                f"{len(sources[-1].totals)} in {name!r}. Give every source the same, with 0 for what it lacks."
            )
    return sources


def typical_sizes(sources: list[Source], stages: Stages, by: str) -> NDArray[Any]:
    """A draw from the sources in the mean of the stages' shares."""
    shares = np.mean([list(shares.values()) for shares in stages.shares], axis=0)
    samples = shares * [len(source.sizes) / (source.amount(by) or np.inf) for source in sources]
    counts = np.rint(samples / (samples.sum() or 1) * _TYPICAL).astype(int)
    return np.concatenate(
        [
            source.sizes[shuffled(0, source.name, len(source.sizes), np.arange(count))]
            for source, count in zip(sources, counts, strict=True)
        ]
    )


def _scanned(name: str, start: int, array: NDArray[Any], options: Options) -> Source:
    lenient, kept, totals, digest = replace(options, oversize="alone"), 0, np.zeros(1), 0
    for first in range(0, len(array), _CHUNK):
        try:
            problem = problem_of(array[first : first + _CHUNK], lenient)
        except SampleError as error:
            raise SampleError(first + error.sample, error.problem) from None
        table = problem.sizes.astype(np.float64)
        digest += hash_of(table, first * table.shape[1])
        if problem.over is not None and options.oversize == "error":
            sample = int(problem.over.argmax())
            oversize = OversizeInSource(start + first + sample, over_budget(problem, sample), OVERSIZE_REMEDY)
            oversize.label = f"sizes[{name!r}][{first + sample}]"
            raise oversize
        if problem.over is not None and options.oversize == "drop":
            table = table[~problem.over]
        kept, totals = kept + len(table), totals + table.sum(axis=0)
    if kept < len(array):
        _log.warning(
            "Dropped %d of the %d samples of %r, which are over the budget.", len(array) - kept, len(array), name
        )
    return Source(name, start, array.reshape(len(array), -1), kept, totals, f"{digest % 2**64:016x}")
