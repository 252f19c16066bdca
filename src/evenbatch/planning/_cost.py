"""The time that a sample takes."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import TypeVar

from evenbatch._support.types import Floats

_Size = TypeVar("_Size", float, Floats)


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A sample of size s takes `per_sample + linear·s + quadratic·s²`, in any unit of time.

    >>> Cost(quadratic=1 / 4096)(2048)
    3072.0
    """

    per_sample: float = 0
    linear: float = 1
    quadratic: float = 0

    def __post_init__(self) -> None:
        for name in ("per_sample", "linear", "quadratic"):
            value = getattr(self, name)
            if not isinstance(value, Real):
                raise TypeError(f"Cost's {name} is {value!r}. Pass a number, zero or more.")
            if not 0 <= float(value) < math.inf:
                raise ValueError(f"Cost's {name} is {value}. Pass a finite number, zero or more.")
            object.__setattr__(self, name, float(value))

    def __call__(self, size: _Size) -> _Size:
        return self.per_sample + (self.linear + self.quadratic * size) * size
