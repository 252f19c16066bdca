"""How the learning rate moves over a run."""

import math
from dataclasses import dataclass

SCHEDULES = ("cosine", "constant", "wsd")
_COSINE_FLOOR = 0.1  # of the peak
_WSD_DECAY = 0.2  # of the run


@dataclass(frozen=True)
class RunPosition:
    """A step's number, from 1, and the share of the run that is over before it and after it."""

    step: int
    last_step: int
    before: float
    after: float


@dataclass
class RateSchedule:
    """`warmup` is a share of the run, or a number of steps if it is over 1."""

    kind: str
    warmup: float
    is_warm: bool = False  # a run that is lengthened remembers that its warm-up was over

    def share_of_peak(self, position: RunPosition) -> float:
        warmed = self._warmed(position)
        if self.kind == "cosine":
            return warmed if warmed < 1 else self._cosine(position)
        self.is_warm = self.is_warm or warmed >= 1
        rising = 1 if self.is_warm else warmed
        falling = 1 if self.kind == "constant" else (1 - position.before) / _WSD_DECAY
        return min(rising, falling)

    def _warmed(self, position: RunPosition) -> float:
        if self.warmup > 1:
            return position.step / self.warmup
        return position.after / self.warmup if self.warmup else 1

    def _cosine(self, position: RunPosition) -> float:
        start = min(self.warmup / position.last_step, 1) if self.warmup > 1 else self.warmup
        decayed = max(position.before - start, 0) / (1 - start or 1)
        return _COSINE_FLOOR + (1 - _COSINE_FLOOR) * (1 + math.cos(math.pi * decayed)) / 2
