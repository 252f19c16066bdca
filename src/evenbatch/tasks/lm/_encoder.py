"""Turn a corpus into tokens, a group of records at a time."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.documents import Item, Passage, Records, Span, Tally, Tokenized, Vocabulary, items_in
from evenbatch._support.reading.tokens import edges_of
from evenbatch._support.types import Ints, Source
from evenbatch.tasks.lm._chat import Chat
from evenbatch.tasks.lm._tokenizer import BYTES, end_of, opening_of, special_tokens, tokenizer_named
from evenbatch.tasks.lm._workers import mapped_in_order

_GROUP = 1 << 18  # characters
_ANCHOR = "a"
_Grouped = TypeVar("_Grouped", Item, Passage | Tokenized)


class Part(NamedTuple):
    """Tokens of one document. `edges` are where stretches that are no targets start and stop, or None for none."""

    ids: NDArray[Any]
    edges: Ints | None = None
    ends_document: bool = False


@dataclass
class Encoded:
    """The tokens of a group. `empty` counts its documents that had no text."""

    parts: list[Part] = field(default_factory=list)
    empty: int = 0
    tally: Tally = field(default_factory=Tally)


class Encoder:
    def __init__(self, tokenizer: Source, column: str | None, as_chat: bool, ignored: Collection[str]) -> None:
        self.tokenizer = loaded = tokenizer_named(tokenizer)
        if not hasattr(loaded, "backend_tokenizer"):
            raise ValueError(f"The tokenizer {tokenizer} gives no offsets. Pass one that has a tokenizer.json.")
        self.largest_id = max(loaded.get_vocab().values())
        vocabulary = Vocabulary(Chat(loaded), loaded.eos_token or "", self.largest_id, special_tokens(loaded))
        self._records = Records(vocabulary, column, as_chat, ignored)
        self._opening, end = _array(opening_of(loaded)), end_of(loaded)
        self._closing = _array([] if end is None else [end])
        self._core, self._of_bytes = loaded.backend_tokenizer, tokenizer == BYTES
        self._core.no_truncation()
        self._core.no_padding()
        self._anchor_tokens = len(self._core.encode(_ANCHOR, add_special_tokens=False))

    def encode_files(self, paths: Sequence[Path], separator: str | None, workers: int | None) -> Iterator[Encoded]:
        items = (item for path in paths for item in items_in(path, self._records.column, separator or None))
        return mapped_in_order(self._encode, _groups(items), workers)

    def _encode(self, items: list[Item]) -> Encoded:
        encoded = Encoded()
        self._records.tally = encoded.tally
        passages = [passage for item in items for passage in self._records.passages(item)]
        kept = [passage for passage in passages if not _is_empty(passage)]
        encoded.empty = len(passages) - len(kept)
        for group in _groups(kept):  # again, as one record may be very long
            encoded.parts += self._parts(group)
        return encoded

    def _parts(self, group: list[Passage | Tokenized]) -> Iterator[Part]:
        texts = [passage for passage in group if isinstance(passage, Passage)]
        plain = self._plain([passage for passage in texts if passage.targets is None])
        masked = [passage.text for passage in texts if passage.targets is not None]
        encodings = iter(self._core.encode_batch(masked, add_special_tokens=False))
        for passage in group:
            if isinstance(passage, Tokenized):
                yield Part(passage.ids, edges_of(passage.targets), ends_document=True)
                continue
            if passage.first and not passage.framed and len(self._opening):
                yield Part(self._opening)
            if passage.targets is None:
                yield Part(next(plain), ends_document=passage.last and passage.framed)
            else:
                encoding = next(encodings)
                yield Part(_array(encoding.ids), _edges(encoding, passage.targets), passage.last and passage.framed)
            if passage.last and not passage.framed:
                yield Part(self._closing, ends_document=True)

    def _plain(self, passages: list[Passage]) -> Iterator[NDArray[Any]]:
        if self._of_bytes:
            return (np.frombuffer(passage.text.encode(), np.uint8) for passage in passages)
        # Some tokenizers treat the start of a text specially, so the middle of a document is given a word to follow.
        anchored = [not passage.first and passage.text[:1] in " \n\u3002\uff0c" for passage in passages]
        texts = [_ANCHOR * anchor + passage.text for anchor, passage in zip(anchored, passages, strict=True)]
        encodings = zip(anchored, self._core.encode_batch_fast(texts, add_special_tokens=False), strict=True)
        return (_array(encoding.ids)[self._anchor_tokens * anchor :] for anchor, encoding in encodings)


def _array(ids: list[int]) -> NDArray[np.uint32]:
    return np.fromiter(ids, np.uint32, len(ids))


def _groups(items: Iterable[_Grouped]) -> Iterator[list[_Grouped]]:
    group, length = [], 0
    for item in items:
        group.append(item)
        if (length := length + _length_of(item) + 32) > _GROUP:
            yield group
            group, length = [], 0
    if group:
        yield group


def _length_of(item: Item | Tokenized) -> int:
    """About how many characters or tokens it holds."""
    if isinstance(item, Passage | Tokenized):
        return len(item.text if isinstance(item, Passage) else item.ids)
    length, waiting = 0, [item.value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list) and value and not isinstance(value[0], int | float):
            waiting += value
        elif isinstance(value, str | bytes | list):
            length += len(value)
    return length


def _is_empty(passage: Passage | Tokenized) -> bool:
    if isinstance(passage, Tokenized):
        return not len(passage.ids)
    return passage.first and passage.last and not passage.text.strip()


def _edges(encoding: Any, targets: list[Span]) -> Ints:
    """A token is a target if its last character lies in a span. A search spares listing every token's offsets."""
    tokens, edges = range(len(encoding)), [0]

    def tokens_before(place: int) -> int:
        return bisect_right(tokens, place, key=lambda token: encoding.token_to_chars(token)[1])

    for edge in [*(tokens_before(place) for span in targets for place in span), len(tokens)]:
        if edges and edges[-1] == edge:  # the stretch between the two is empty
            edges.pop()
        else:
            edges.append(edge)
    return np.array(edges, np.int64)
