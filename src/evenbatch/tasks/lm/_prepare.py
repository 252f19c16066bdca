"""Tokenize documents into a token file, a group of passages at a time."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.outputs import guard_file, starts_with
from evenbatch._support.types import Source
from evenbatch.tasks._pretrained import local_folder
from evenbatch.tasks.lm._documents import passages_in
from evenbatch.tasks.lm._records import Passage, Records
from evenbatch.tasks.lm._token_file import MAGIC, Writer, token_writer
from evenbatch.tasks.lm._token_records import Tokenized
from evenbatch.tasks.lm._tokenizer import BYTES, end_of, opening_of, tokenizer_named, vocabulary_hash

_GROUP = 1 << 18  # characters
_ANCHOR = "a"
_log = logging.getLogger("evenbatch")


@dataclass(frozen=True)
class Prepared:
    """What a token file holds, and what it does not.

    `empty` counts the documents that had no text. `left_out` counts the records that are marked as not to be learnt, or
    that have no target.
    """

    documents: int
    tokens: int
    empty: int
    left_out: int = 0


def prepare(
    files: Source | Sequence[Source],
    tokenizer: Source,
    out: Source,
    *,
    column: str | None = None,
    separator: str | None = None,
    chat: bool = False,
    ignore: str | Sequence[str] = (),
    overwrite: bool = False,
) -> Prepared:
    """Write the documents in `files` to the token file `out`. Memory does not grow with the files.

    Args:
        files: Text, or records of text, chats, instructions or `input_ids`, as JSON Lines, Parquet, Arrow or CSV.
        tokenizer: A hub name, a folder, or "bytes".
        out: The file to write.
        column: The field that holds a record's text, if it is not `text`.
        separator: What ends a document in a text file. By default each file is one document.
        chat: Put instructions, and prompts with their completions, through the tokenizer's chat template.
        ignore: Fields of records and messages to pass over, though they look like a mark or a part of the prompt.
        overwrite: Replace a file at `out` that is not a token file. An input is never replaced.
    """
    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    for path in paths:
        path.stat()  # a missing file is named before any is tokenized
    folder = None if tokenizer == BYTES else local_folder(tokenizer)
    inputs = [*paths, folder]
    output = guard_file(out, "lm prepare", inputs=inputs, overwrite=overwrite, is_earlier_output=starts_with(MAGIC))
    loaded = tokenizer_named(tokenizer)
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"The tokenizer {tokenizer} gives no offsets. Pass one that has a tokenizer.json.")
    described = {"tokenizer": str(folder.resolve() if folder else tokenizer), "vocabulary": vocabulary_hash(loaded)}

    records = Records(loaded, column, chat, [ignore] if isinstance(ignore, str) else ignore)
    encoder = _Encoder(loaded, tokenizer == BYTES)
    passages = (passage for path in paths for passage in passages_in(path, records, separator or None))
    with token_writer(output, max(loaded.get_vocab().values()), described) as writer:
        for group in _groups(passages):
            encoder.write(group, writer)
        records.report()
        if not writer.documents and not records.left_out:
            raise ValueError(f"There is no text in {', '.join(map(str, paths))}. Pass files that hold documents.")
        if not writer.documents:
            raise ValueError(
                f"All {records.left_out:,} records were left out, as marked not to be learnt or as having no target. "
                "Pass some that are to be learnt."
            )
    if encoder.empty:
        _log.warning("Left out documents with no text: %d.", encoder.empty)
    return Prepared(writer.documents, writer.tokens, encoder.empty, records.left_out)


def _groups(passages: Iterable[Passage | Tokenized]) -> Iterator[list[Passage | Tokenized]]:
    group, length = [], 0
    for passage in passages:
        group.append(passage)
        if (length := length + len(passage.text if isinstance(passage, Passage) else passage.ids) + 32) > _GROUP:
            yield group
            group, length = [], 0
    yield group


class _Encoder:
    def __init__(self, tokenizer: Any, of_bytes: bool) -> None:
        self._opening, end = opening_of(tokenizer), end_of(tokenizer)
        self._closing = [] if end is None else [end]
        self._core, self._of_bytes, self.empty = tokenizer.backend_tokenizer, of_bytes, 0
        self._core.no_truncation()
        self._core.no_padding()
        self._anchor = len(self._core.encode(_ANCHOR, add_special_tokens=False))

    def write(self, group: list[Passage | Tokenized], writer: Writer) -> None:
        kept = [passage for passage in group if not _is_empty(passage)]
        texts = [passage for passage in kept if isinstance(passage, Passage)]
        self.empty += len(group) - len(kept)
        plain = self._plain([passage for passage in texts if passage.targets is None])
        masked = [passage.text for passage in texts if passage.targets is not None]
        encodings = iter(self._core.encode_batch(masked, add_special_tokens=False))
        for passage in kept:
            if isinstance(passage, Tokenized):
                writer.add(passage.ids, passage.targets)
                writer.end_document()
                continue
            if passage.first and not passage.framed:
                writer.add(self._opening)
            if passage.targets is None:
                writer.add(next(plain))
            else:
                encoding = next(encodings)
                writer.add(encoding.ids, _in_spans(encoding.offsets, passage.targets))
            if passage.last:
                writer.add([] if passage.framed else self._closing)
                writer.end_document()

    def _plain(self, passages: list[Passage]) -> Iterator[Sequence[int] | NDArray[Any]]:
        if self._of_bytes:
            return (np.frombuffer(passage.text.encode(), np.uint8) for passage in passages)
        # Some tokenizers treat the start of a text specially, so the middle of a document is given a word to follow.
        anchored = [not passage.first and passage.text[:1] in " \n\u3002\uff0c" for passage in passages]
        texts = [_ANCHOR * anchor + passage.text for anchor, passage in zip(anchored, passages, strict=True)]
        encodings = self._core.encode_batch_fast(texts, add_special_tokens=False)
        return (encoding.ids[self._anchor * anchor :] for anchor, encoding in zip(anchored, encodings, strict=True))


def _is_empty(passage: Passage | Tokenized) -> bool:
    if isinstance(passage, Tokenized):
        return not len(passage.ids)
    return passage.first and passage.last and not passage.text.strip()


def _in_spans(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> NDArray[np.bool_]:
    """Whether each token's last character lies in a span."""
    ends = np.array([end for _, end in offsets], np.int64)
    return np.searchsorted(np.ravel(spans), ends) % 2 == 1
