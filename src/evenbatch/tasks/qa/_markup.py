"""Read HTML, PDF and DOCX as the text that they show. No script is run, and nothing that they link to is opened."""

import io
import logging
import re
import zipfile
from contextlib import closing
from pathlib import Path

import lxml.html
import mammoth
import pypdfium2
from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_engine import Inscriptis
from inscriptis.html_properties import Display
from inscriptis.model.config import ParserConfig
from inscriptis.model.html_element import HtmlElement
from inscriptis.model.tag import CustomHtmlTagHandlerMapping
from w3lib.encoding import html_to_unicode

from evenbatch._support.reading.text import Fault
from evenbatch.tasks.qa._windows import LONGEST

PAGE_END = "\f"
LARGEST = 1 << 26  # bytes of HTML, or of a DOCX file's XML
_BLOCKS = (
    "table",
    "caption",
    "tr",
    "section",
    "dl",
    "dt",
    "dd",
    "details",
    "summary",
    "form",
    "center",
    "hr",
    "option",
)
_CSS = {
    **CSS_PROFILES["strict"],
    **{tag: HtmlElement(display=Display.block) for tag in _BLOCKS},
    **{tag: HtmlElement(suffix=" ") for tag in ("td", "th", "button", "label")},
    **{tag: HtmlElement(display=Display.none) for tag in ("template", "noscript")},
}
# inscriptis would draw a table's cells side by side, which interleaves the lines of their sentences.
_NO_GRID = dict.fromkeys(("table", "tr", "td", "th"))
_LAYOUT = ParserConfig(css=_CSS, custom_html_tag_handler_mapping=CustomHtmlTagHandlerMapping(_NO_GRID, _NO_GRID))
_log = logging.getLogger("evenbatch")


def html_text(stored: bytes) -> str:
    """In the encoding that a browser would choose."""
    if len(stored) > LARGEST:
        raise Fault(f"it has over {LARGEST:,} bytes of HTML. Split it up.")
    encoding, source = html_to_unicode(None, stored)
    text = _rendered(source)
    if "\ufffd" in text and "\ufffd".encode() not in stored:
        raise Fault(f"the text is not valid {encoding}. Correct the charset in its meta tag, or save it in UTF-8.")
    return text


def docx_text(stored: bytes) -> str:
    """The body, with its tables, text boxes and notes, and with tracked changes accepted."""
    try:
        parts = zipfile.ZipFile(io.BytesIO(stored)).infolist()
        if sum(part.file_size for part in parts if part.filename.endswith((".xml", ".rels"))) > LARGEST:
            raise Fault(f"it has over {LARGEST:,} bytes of XML. Split it up.")
        options = {"convert_image": lambda image: [], "include_embedded_style_map": False}
        return _rendered(mammoth.convert_to_html(io.BytesIO(stored), **options).value)
    except Fault:
        raise
    except Exception as error:  # mammoth passes on whatever its ZIP and XML parsers raise
        raise Fault(f"it cannot be read as DOCX ({error}). Save it again, with no password.") from None


def pdf_text(stored: bytes, path: Path) -> str:
    """Each page ends with a form feed."""
    pages, pictured, length = [], [], 0
    try:
        with closing(pypdfium2.PdfDocument(stored)) as document:
            for number, page in enumerate(document, 1):
                with closing(page):
                    pages.append(text := _tidied(page.get_textpage().get_text_bounded()))
                    if not text.strip() and any(True for _ in page.get_objects()):
                        pictured.append(number)
                if (length := length + len(text)) > LONGEST:
                    raise Fault(f"it has over {LONGEST:,} characters. Split it up.")
    except pypdfium2.PdfiumError as error:
        raise Fault(f"it cannot be read as PDF ({str(error).rstrip('.')}). Save it again, with no password.") from None
    if 2 * len(pictured) > len(pages):
        raise Fault(
            f"{len(pictured)} of its {len(pages)} pages are pictures with no text, as in a scan. Run OCR on it."
        )
    if pictured:
        _log.warning("%s has pages that are only pictures, such as page %d. Those are not read.", path, pictured[0])
    return "".join(f"{text}\n{PAGE_END}" for text in pages)  # tokenizers drop a form feed, and would join two words


def _tidied(page: str) -> str:
    """PDFium joins a word that was broken at a line's end, and marks the place of its hyphen."""
    return re.sub("\r\n?|\f", "\n", re.sub("[\x02\ufffe]", "", page))


def _rendered(source: str) -> str:
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    root = lxml.etree.fromstring(source.encode(), parser) if source.strip() else None
    if root is None:
        return ""
    for hidden in root.xpath("//*[@hidden and @hidden!='until-found']"):
        hidden.clear(keep_tail=True)
    try:
        return Inscriptis(root, _LAYOUT).get_text().replace(PAGE_END, "\n").strip()
    except RecursionError:
        raise Fault("its tags are nested many hundreds deep. Save it as plain text.") from None
