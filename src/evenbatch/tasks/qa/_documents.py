"""Read the text files, and the folders of them, that a question is asked of."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from evenbatch._support.reading.text import Fault, checked_text, opened, shown, text_of
from evenbatch._support.types import Source
from evenbatch.tasks.qa._windows import LONGEST

_log = logging.getLogger("evenbatch")
_SNIFFED = 4096  # characters


class _NotText(Fault):
    """Any other fault stops the reading of a folder too."""


def read_documents(paths: Source | Iterable[Source]) -> dict[str, str]:
    """Each file's text by its path, for `ask`. A file that is reached twice is read once.

    A folder stands for all the files under it that are not hidden, in the order of their names. Those that are not text
    are left out, with a warning that names them. A file that is given itself must be text.
    """
    given = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    texts, left_out = {}, []
    seen: set[str] = set()
    for path in given:
        if not path.is_dir():
            if _is_new(path, seen) or path in left_out:
                with opened(path) as stream:
                    texts[str(path)] = _text(text_of(stream))
            continue
        for file in _files_under(path, seen):
            if (text := _text_if_any(file)) is None:
                left_out.append(file)
            else:
                texts[str(file)] = text
    if left_out:
        names = ", ".join(shown(str(file)) for file in left_out[:20]) + ", and more" * (len(left_out) > 20)
        _log.warning("Left out %d files that are not UTF-8 text (%s). Convert them to that.", len(left_out), names)
    if not any(text.strip() for text in texts.values()):
        raise ValueError(
            f"The context is empty: there is no text in {', '.join(map(str, given[:5]))}. Name text files."
        )
    return texts


def _files_under(folder: Path, seen: set[str]) -> Iterator[Path]:
    """Links are followed, and `seen` ends their loops."""
    waiting = [folder]
    while waiting:
        if not _is_new(path := waiting.pop(), seen):
            continue
        if path.is_dir():
            waiting += sorted((entry for entry in path.iterdir() if not entry.name.startswith(".")), reverse=True)
        else:
            yield path


def _is_new(path: Path, seen: set[str]) -> bool:
    new = (real := os.path.realpath(path)) not in seen
    seen.add(real)
    return new


def _text_if_any(file: Path) -> str | None:
    if not file.is_file():  # a pipe, or a broken link
        return None
    with opened(file) as stream:
        try:
            return _text(text_of(stream))
        except _NotText:
            return None


def _text(stream: TextIO) -> str:
    head = stream.read(_SNIFFED)
    if "\0" in head or head.startswith(("%PDF-", "{\\rtf")):
        raise _NotText("this is not a text file. Convert it to plain text first.")
    try:
        text = checked_text(head + stream.read(LONGEST + 1 - len(head)), 1, "lines")
    except Fault as fault:
        raise _NotText(fault.problem, fault.where) from None
    if len(text) > LONGEST:
        raise Fault(f"it has over {LONGEST:,} characters. Split it up.")
    return text
