"""Run a function on even batches of any iterable, and give its results back in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from evenbatch._support.checks import one_of, whole
from evenbatch._support.types import Budget, Layout
from evenbatch.planning import Cost
from evenbatch.planning._internal import Options, plan_epoch, problem_of
from evenbatch.sampler._measure import size_of
from evenbatch.sampler.stream._internal import MOST_WINDOW, Reader, check_arguments, check_iterable

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map(
    function: Callable[[list[_Item]], Iterable[_Result]],
    items: Iterable[_Item],
    budget: Budget = None,
    *,
    size: Callable[[_Item], Any] = size_of,
    window: int = 256,
    layout: Layout | Sequence[Layout] = "padded",
    cost: Cost | Sequence[Cost] | None = None,
    max_samples: int | None = None,
    multiple_of: int | Sequence[int] = 1,
    oversize: Literal["error", "alone"] = "alone",
) -> Iterator[_Result]:
    """Call `function` on batches of `items`, and yield a result for each item, lazily and in the items' order.

    >>> list(map(lambda words: [word.upper() for word in words], ["to", "be", "or", "not"], budget=6))
    ['TO', 'BE', 'OR', 'NOT']

    `budget`, `layout`, `cost`, `max_samples` and `multiple_of` are as in `evenbatch.plan`.

    Args:
        function: Takes a list of items, and returns a result for each: a list, or an array's or a tensor's rows.
        items: Any iterable. It may be endless.
        size: Gives an item's size. By default it is the length of a text, of ids or of frames.
        window: The batches' worth of items that are read at a time. Its largest batch runs first, so that too large a
            budget fails at once.
        oversize: An item over the budget gets a batch "alone", or is an "error".
    """
    one_of("oversize", oversize, ("error", "alone"))
    options = Options.among(locals(), shuffle=False)
    check_iterable("items", items)
    check_arguments(options, function=function, size=size)
    window = whole("window", window, least=1, most=MOST_WINDOW)
    return _results(function, Reader("items", items, size, options, window), options, window)


def _results(function: Callable[[list[Any]], Any], reader: Reader, options: Options, window: int) -> Iterator[Any]:
    tuples_are_results = False  # an earlier batch's tuple could only be read as a result for each item
    while True:
        reader.fill(window)
        if not (items := reader.samples):
            return
        results: list[Any] = [None] * len(items)
        for batch in plan_epoch(problem_of(reader.sizes, options), 0).batches():  # unshuffled, the costliest is first
            places = batch.tolist()
            returned = function([items[at] for at in places])
            if isinstance(returned, tuple) and not tuples_are_results:
                _check_not_outputs(returned, len(places))
                tuples_are_results = True
            for place, result in zip(places, _checked(returned, len(places)), strict=True):
                results[place] = result
        reader.release(len(items))
        yield from results


def _checked(returned: Any, count: int) -> list[Any]:
    single = isinstance(returned, str | bytes | Mapping | set) or getattr(returned, "ndim", 1) == 0
    if single or hasattr(returned, "columns") or not np.iterable(returned):
        raise TypeError(f"function returned a {type(returned).__name__}. Return a list with a result for each item.")
    if len(results := list(returned)) != count:
        raise ValueError(
            f"function returned {len(results):,} results for {count:,} items. Return one for each, in order."
        )
    return results


def _check_not_outputs(returned: tuple[Any, ...], count: int) -> None:
    """Refuse a tuple such as (scores, embeddings). With as many parts as items, it would pass for their results."""
    rows = [len(part) for part in returned if isinstance(part, list) or getattr(part, "ndim", 0) > 0]
    if rows and set(rows) == {count}:
        raise TypeError(
            f"function returned a tuple of {len(returned)} outputs, with a row for each item. Return "
            "list(zip(*outputs)) for a tuple an item, or list(outputs) if each output is one item's result."
        )
