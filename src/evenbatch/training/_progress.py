"""Progress on standard error: a bar in a terminal, and an occasional line in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from evenbatch.distributed._internal import rank_and_ranks

_log = logging.getLogger("evenbatch")
_SECONDS_A_LINE = 10


@contextmanager
def progress(doing: str, done: int, total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function to call after each item, with a few words on it. A logger set above INFO hides it."""
    console, shown = Console(stderr=True), rank_and_ranks()[0] == 0 and _log.level <= logging.INFO
    columns = TextColumn(doing), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn()
    status = TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, status, console=console, transient=True, redirect_stdout=False)
    line, printed = bar.add_task("", total=total, completed=done), time.monotonic()

    def advance(words: str) -> None:
        nonlocal done, printed
        done += 1
        bar.update(line, completed=done, description=words)
        due = time.monotonic() > printed + _SECONDS_A_LINE or (words and done == total)
        if due and shown and not console.is_terminal:
            console.out(f"{doing} {done}/{total} {words}".strip(), highlight=False)
            printed = time.monotonic()

    if shown and console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance
