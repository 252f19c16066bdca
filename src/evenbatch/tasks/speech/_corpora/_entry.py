"""What the reader of every layout gives, and the checks of fields that they share."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evenbatch._support.reading.text import Fault, blocks_of, checked_text, opened, shown, text_of
from evenbatch.tasks.speech._audio import Recording

_MOST_NAMED = 1000


class MissingFile(Fault):
    """A line names a file that is not there."""


class Entry(NamedTuple):
    """An utterance as its corpus lists it, before its audio has been opened."""

    where: str  # the file and line
    recording: Recording
    text: str
    offset: float = 0.0
    duration: float = 0.0  # or 0 for the rest of the recording
    channel: int | None = None
    fields: Mapping[str, Any] | None = None  # of a manifest's line, some of which only its audio can explain
    notes: Mapping[str, Any] | None = None  # what else the corpus says of it, under the corpus's own names


def located(name: object, key: str, folder: Path) -> Path:
    """A relative path starts at `folder`, or failing that at the working folder."""
    if not isinstance(name, str) or not name:
        raise Fault(f'"{key}" is {shown(name)}. Give the path of a file.')
    given = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises for a name such as "~take2.wav"
    return next((path for path in (folder / given, given) if os.path.isfile(path)), folder / given)  # noqa: PTH113


def seconds(fields: Mapping[str, Any], name: str) -> float:
    value = fields.get(name, 0)
    try:
        if not isinstance(value, bool) and 0 <= (found := float(value)) < math.inf:
            return found
    except (ValueError, TypeError, OverflowError):
        pass
    raise Fault(f'"{name}" is {shown(value)}. Give it in seconds, zero or more, as in 2.5, or leave it out.')


def transcript(text: object) -> str:
    if text is None:
        raise Fault('there is no transcript. Give it under "text". It may be empty.')
    if not isinstance(text, str):
        raise Fault(f'"text" is {shown(text)}. Give the transcript as a string, which may be empty.')
    return checked_text(text, 0)


def transcript_in(path: Path) -> str:
    with opened(path) as stream:
        return " ".join(checked_text("".join(blocks_of(text_of(stream))), 1, "lines").split())


def raise_unreadable(faults: Sequence[str]) -> None:
    """Name them all at once, so that one round of repairs is enough."""
    if len(faults) == 1:
        raise ValueError(faults[0])
    if faults:
        cut = f", of which these are the first {_MOST_NAMED:,}" * (len(faults) > _MOST_NAMED)
        summary = f"Replace or remove what cannot be read: {len(faults):,} in all{cut}."
        raise ValueError("\n".join([*faults[:_MOST_NAMED], summary]))
