"""A mixture as a sampler follows it: one window after another, each planned when it is first needed."""

import hashlib
from bisect import bisect_right
from typing import Any

from evenbatch.sampler._interface import Served
from evenbatch.sampler.mixture._mixer import Mixer
from evenbatch.sampler.mixture._state import Progress, state_of
from evenbatch.sampler.mixture._window import MixtureWindow


class MixtureSchedule:
    """From `now` until step `end`. It keeps where each window began, and the last two plans."""

    epoch = 0

    def __init__(self, mixer: Mixer, end: int, now: Progress, window: MixtureWindow | None = None) -> None:
        self._mixer, self._end, self._now = mixer, end, now
        self.start, self.steps = now.step, max(end - now.step, 0)
        self._window_starts = [window.start if window else now]
        self._recent = [window] if window else []

    def batch(self, number: int) -> list[int]:
        slots = self._mixer.options.slots
        window = self.window_at(self.start + number // slots)
        return window.batch((self.start - window.start.step) * slots + number)

    def is_real(self, number: int) -> bool:
        return True

    def state(self, steps: int) -> dict[str, Any]:
        mixer = self._mixer
        return state_of(mixer.sources, mixer.options.seed, mixer.by, *self.progress(steps))

    def served(self, steps: int) -> dict[str, Served]:
        cursors = self.progress(steps)[1].cursors
        amounts = [cursor.size if self._mixer.by == "size" else cursor.samples for cursor in cursors]
        total = sum(amounts) or 1
        return {
            source.name: Served(cursor.samples, cursor.size, amount / total, cursor.passed / len(source.sizes))
            for source, cursor, amount in zip(self._mixer.sources, cursors, amounts, strict=True)
        }

    def facts(self) -> dict[str, Any]:
        mixer, digest = self._mixer, hashlib.sha256()
        if self.steps:
            window = self.window_at(self.start)
            digest.update(window.indices.tobytes() + window.plan.offsets.tobytes())
        return {
            "steps": self._end,
            "weights": mixer.stages,
            "max_passes": mixer.ends,
            "position": self.start,
            "plan": digest.hexdigest(),
            "sizes": [source.fingerprint for source in mixer.sources],
        }

    def after(self, steps: int) -> "MixtureSchedule":
        """The same windows, from that many steps later."""
        window = self.window_at(self.start + max(steps - 1, 0))
        return MixtureSchedule(self._mixer, self._end, self.progress(steps)[1], window)

    def progress(self, steps: int) -> tuple[Progress, Progress]:
        """At the start of the window that holds the last of that many steps, and after that step."""
        if not steps:
            return self._window_starts[0], self._now
        window = self.window_at(self.start + steps - 1)
        return window.start, window.after(self.start + steps - window.start.step)

    def window_at(self, step: int) -> MixtureWindow:
        """`step` counts from the start of the run."""
        while True:
            for window in self._recent:
                if 0 <= step - window.start.step < window.steps:
                    return window
            latest = bisect_right(self._window_starts, step, key=lambda progress: progress.step) - 1
            start = self._window_starts[latest]
            if self._recent and (last := self._recent[-1]).start.step == start.step:
                self._window_starts.append(last.after(last.steps))
            else:
                self._recent = [*self._recent[-1:], self._mixer.window(start)]


def resumed(mixer: Mixer, end: int, window_start: Progress, now: Progress) -> MixtureSchedule:
    """Carry on with the saved window if these settings make its first steps again, or else begin a new one."""
    if finished := now.step - window_start.step:
        window = mixer.window(window_start)
        if finished <= window.steps and window.after(finished).fields() == now.fields():
            return MixtureSchedule(mixer, end, now, window)
    return MixtureSchedule(mixer, end, now)
