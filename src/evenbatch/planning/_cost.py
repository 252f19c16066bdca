"""The time that a sample takes."""

from dataclasses import dataclass
from typing import TypeVar

from evenbatch._support.checks import number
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
            value = int(value) if isinstance(value, bool) else value
            object.__setattr__(self, name, number(f"Cost's {name}", value, "Pass a finite number, zero or more.", 0))

    def __call__(self, size: _Size) -> _Size:
        return self.per_sample + (self.linear + self.quadratic * size) * size
