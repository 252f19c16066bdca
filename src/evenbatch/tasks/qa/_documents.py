"""Read the files, and the folders of them, that a question is asked of."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from evenbatch._support.reading.folders import files_under
from evenbatch._support.reading.formats import Format, format_of
from evenbatch._support.reading.text import Fault, checked_text, opened, shown, text_of, uncompressed_name
from evenbatch._support.types import Source
from evenbatch.tasks.qa._markup import LARGEST, docx_text, html_text, pdf_text
from evenbatch.tasks.qa._windows import LONGEST

_log = logging.getLogger("evenbatch")
_LARGEST_FILE = 1 << 30  # bytes of a PDF or a DOCX file, pictures included
_HTML = {".html", ".htm", ".xhtml"}
_ENCODED_MAIL = re.compile(r"^content-transfer-encoding: *(?:base64|quoted-printable)", re.IGNORECASE | re.MULTILINE)
_PICTURES = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg"}
_OTHER_DOCUMENTS = {
    *(".doc", ".rtf", ".odt", ".pages", ".epub", ".mobi", ".djvu", ".mht", ".mhtml", ".msg"),
    *(".xls", ".xlsx", ".ods", ".ppt", ".pptx", ".odp"),
}


def read_documents(paths: Source | Iterable[Source], *, skip_unreadable: bool = False) -> dict[str, str]:
    """Each file's text by its path, for `ask`. A file that is reached twice is read once.

    Plain text is read as it is, and HTML, PDF and DOCX as the text that they show. A PDF's pages end in form feeds.

    Args:
        paths: Files and folders. A folder stands for the documents under it that are not hidden, in order of name.
        skip_unreadable: Leave out, and do not refuse, a folder's documents that cannot be read.
    """
    given = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    named = {os.path.realpath(path) for path in given}
    texts, others, faults = {}, [], []
    for file in _distinct_files(given):
        is_named = os.path.realpath(file) in named
        try:  # a folder may hold a pipe or a broken link
            text = _text_in(file) if is_named or (file.is_file() and not _is_accessory(file)) else None
        except (ValueError, OSError) as error:
            if is_named:
                raise
            faults.append(str(error))
            continue
        if text is not None:
            texts[str(file)] = text
        elif is_named:
            raise ValueError(f"{file}: this is not a text file. Name plain text, HTML, PDF or DOCX.")
        else:
            others.append(file)
    if faults and not skip_unreadable:
        remedy = "Correct those, or pass --skip-unreadable (skip_unreadable=True in Python) to ask only the others."
        raise ValueError("\n".join([*faults[:20], f"Documents that cannot be read: {len(faults):,}. {remedy}"]))
    for fault in faults:
        _log.warning("Left out %s", fault)
    if others:
        names = ", ".join(shown(str(file)) for file in others[:20]) + ", and more" * (len(others) > 20)
        _log.warning("Left out %d files that are not documents (%s).", len(others), names)
    if not any(text.strip() for text in texts.values()):
        raise ValueError(
            f"The context is empty: there is no text in {', '.join(map(str, given[:5]))}. Name text files."
        )
    return texts


def _distinct_files(paths: list[Path]) -> Iterable[Path]:
    files: dict[str, Path] = {}
    for path in paths:
        for file in files_under(path):
            files.setdefault(os.path.realpath(file), file)
    return files.values()


def _is_accessory(file: Path) -> bool:
    """Word's lock on an open document, or a script or a style that a browser saved beside a page."""
    page = file.parent.name.removesuffix("_files")
    beside_a_page = page != file.parent.name and any((file.parent.parent / (page + end)).is_file() for end in _HTML)
    return file.name.startswith("~$") or (beside_a_page and file.suffix.lower() not in _HTML)


def _text_in(file: Path) -> str | None:
    """None for a picture, a program or the like, in which nobody would look for an answer."""
    suffix = Path(uncompressed_name(file.name)).suffix.lower()
    with opened(file) as stream:
        kind = format_of(stream)
        if kind is Format.PDF or suffix in (".pdf", ".docx", ".docm"):
            if len(stored := stream.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
                raise Fault(f"it has over {_LARGEST_FILE:,} bytes. Split it up.")
            is_pdf = kind is Format.PDF or suffix == ".pdf"
            text = "" if not stored else pdf_text(stored, file) if is_pdf else docx_text(stored)
        elif suffix in _HTML or kind is Format.HTML:
            text = html_text(stream.read(LARGEST + 1))
        elif suffix in _PICTURES:
            return None
        elif suffix in _OTHER_DOCUMENTS or stream.peek(5).startswith(b"{\\rtf"):
            raise Fault("this format is not read. Save it as PDF, DOCX, HTML or plain text.")
        elif not kind.is_text:
            return None
        else:
            text = checked_text(text_of(stream).read(LONGEST + 1), 1, "lines")
            if suffix == ".eml" and _ENCODED_MAIL.search(text):
                raise Fault("this mail has encoded parts, which are not read. Save it as PDF, HTML or plain text.")
        if len(text) > LONGEST:
            raise Fault(f"it has over {LONGEST:,} characters. Split it up.")
    return text
