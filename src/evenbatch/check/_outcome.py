"""A check is a function that returns a line on what it found, or raises."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from traceback import format_exc


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    detail: str
    seconds: float
    traceback: str | None = None


def expect(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def outcome_of(name: str, check: Callable[[], str]) -> Outcome:
    start = time.perf_counter()
    try:
        return Outcome(name, True, check(), round(time.perf_counter() - start, 2))
    except Exception as error:  # whatever it is, the user asked to be told, and the other checks still run
        detail = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        return Outcome(name, False, detail, round(time.perf_counter() - start, 2), format_exc())
