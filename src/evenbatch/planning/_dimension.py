"""One dimension of the sizes: how a batch occupies it, and what that costs."""

import math
from dataclasses import dataclass

import numpy as np

from evenbatch._support.types import Floats
from evenbatch.planning._cost import Cost


@dataclass(frozen=True)
class Dimension:
    budget: float | None
    padded: bool
    cost: Cost
    multiple_of: int
    bits: int  # how many binary digits of a sum the sizes' own type keeps exact

    def rounded(self, lengths: Floats) -> Floats:
        """Round up to `multiple_of`. The default of 1 leaves fractions alone."""
        return lengths if self.multiple_of == 1 else np.ceil(lengths / self.multiple_of) * self.multiple_of

    def paid(self, sizes: Floats) -> Floats:
        """The cost of samples that share a batch with no longer one."""
        return self.cost(self.rounded(sizes) if self.padded else sizes)

    @property
    def room(self) -> float:
        """The largest size that fits a batch."""
        if self.budget is None:
            return math.inf
        return self.budget if self.multiple_of == 1 else self.budget // self.multiple_of * self.multiple_of

    def on_grid(self, sizes: Floats) -> tuple[Floats, float]:
        """Return sizes and a limit that can be added and compared with no rounding.

        Sizes go up, and the limit down, to multiples of a power of two so coarse that their sums are exact. Rounding is
        monotonic, so a user who adds up the true sizes, in any order, gets no more than we did.
        """
        sizes = self.rounded(sizes) if self.padded else sizes
        if self.budget is None:
            return sizes, math.inf
        grid = math.ldexp(1, math.frexp(self.budget)[1] - self.bits)
        limit = (self.budget if self.padded else self.room) // grid * grid or grid  # with no room, all sizes are zero
        return np.minimum(np.ceil(sizes / grid) * grid, limit), limit
