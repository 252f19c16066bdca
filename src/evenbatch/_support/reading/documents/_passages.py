"""What a corpus is read as: passages of text that are short enough to tokenize, or documents of tokens."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from evenbatch._support.reading.documents._content import Span
from evenbatch._support.types import Flags, Ints

_PASSAGE = 1 << 15  # characters. The tokenizer needs some hundred bytes for each.
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)|.*\w(?=[\n\u3002\uff0c])", re.DOTALL)  # or, with no spaces, of a clause


@dataclass(frozen=True)
class Passage:
    """A document, or part of a long one."""

    text: str
    first: bool = True
    last: bool = True
    targets: list[Span] | None = None  # of characters, or None for all
    framed: bool = False  # it has its special tokens already


@dataclass(frozen=True)
class Tokenized:
    """A document that came as tokens."""

    ids: Ints
    targets: Flags


def passages_of(chunks: Iterable[str], separator: str | None) -> Iterator[Passage]:
    """Split at each separator. A long document is cut between words, where that does not change its tokens."""
    pending, first, margin = "", True, len(separator or "")
    for chunk in chain(chunks, [None]):
        *ended, pending = (pending + (chunk or "")).split(separator) if separator else [pending + (chunk or "")]
        for number, text in enumerate([*ended, pending]):
            last, start = number < len(ended) or chunk is None, 0
            while len(text) - start > _PASSAGE + margin:
                gap = _LAST_WORD_GAP.match(text, start, start + _PASSAGE)
                end = gap.end() if gap else start + _PASSAGE
                yield Passage(text[start:end], first, last=False)
                start, first = end, False
            pending = text[start:]
            if last:
                if pending.strip() or not first or not separator:  # blank text between separators is no document
                    yield Passage(pending, first)
                pending, first = "", True
