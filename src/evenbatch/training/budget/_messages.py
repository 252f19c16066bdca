"""Read and write amounts of memory, and say what to do when it runs out."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.checks import number
from evenbatch._support.errors import is_out_of_memory

_AMOUNT = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?) ?([kmgt]?)(i?b?)")
_REMEDY = 'Pass a number of bytes, or an amount such as "20GiB".'


def bytes_in(memory: float | str) -> int:
    """GB counts in thousands. GiB, and G alone, count in 1,024s."""
    if not isinstance(memory, str):
        return int(number("memory", memory, _REMEDY, least=1))
    if not (amount := _AMOUNT.fullmatch(memory.strip().lower())):
        raise ValueError(f"memory is {memory!r}. {_REMEDY}")
    base = 1000 if amount[3] == "b" else 1024
    return bytes_in(float(amount[1]) * base ** " kmgt".index(amount[2] or " "))


def in_words(count: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:,.2f} {unit}"
    return f"{count:.0f} bytes"


@contextmanager
def explaining_out_of_memory(batch_sizes: Callable[[], ArrayLike], budget: Any) -> Iterator[None]:
    """Add a note to PyTorch's error. `batch_sizes` gives the sizes of the batch that was running."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            error.add_note(_advice(np.asarray(batch_sizes()), budget))
        raise


def _advice(sizes: Any, budget: Any) -> str:
    batch = f"a batch of {len(sizes):,} sample{'s' * (len(sizes) != 1)}"
    if len(sizes):
        batch += f", whose sizes add up to {_shown(sizes.sum(axis=0))} and reach {_shown(sizes.max(axis=0))}"
    if len(sizes) == 1:
        remedy = "Shorten or leave out such samples, recompute activations, or shard the model."
    else:
        remedy = "Lower the budget, or have it found with 'auto' and a lower memory."
    return (
        f"The device ran out of memory on {batch}. The budget is {_shown(budget)}. {remedy} A resume with a smaller "
        "budget loses nothing: it goes on from the last checkpoint, and still serves each sample once. Pass a step "
        "budget too, to keep the size of a step."
    )


def _shown(value: Any) -> str:
    if np.ndim(value):
        return f"({', '.join(map(_shown, value))})"
    return "none" if value is None else f"{value:,.10g}"
