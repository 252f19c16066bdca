"""Tokenize documents into a token file, or only count their tokens."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from evenbatch._support.checks import whole
from evenbatch._support.outputs import guard_file, starts_with
from evenbatch._support.reading.documents import Tally
from evenbatch._support.reading.folders import shards_in
from evenbatch._support.reading.formats import TOKENS_MAGIC, Format, stored_format
from evenbatch._support.types import Source
from evenbatch.tasks._pretrained import local_folder
from evenbatch.tasks.lm._encoder import Encoder
from evenbatch.tasks.lm._token_file import token_writer
from evenbatch.tasks.lm._tokenizer import BYTES, vocabulary_hash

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
    workers: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Prepared:
    """Write the documents in `files` to the token file `out`. Memory does not grow with the files.

    Args:
        files: Text, or records of text, chats, instructions or `input_ids`, as JSON, Parquet, Arrow or CSV. A
            folder stands for its shards, as one that `datasets` saved does.
        tokenizer: A hub name, a folder, or "bytes".
        out: The file to write.
        column: The field that holds a record's text, if it is not `text`.
        separator: What ends a document in a text file. By default each file is one document.
        chat: Put instructions, and prompts with their completions, through the tokenizer's chat template.
        ignore: Fields of records and messages to pass over, though they look like a mark or a part of the prompt.
        overwrite: Replace a file at `out` that is not a token file. An input is never replaced.
        workers: The processes that tokenize, on Linux. By default one for each core, up to 16.
        progress: Called now and then with the numbers of documents and of tokens so far.
    """
    workers = None if workers is None else whole("workers", workers, least=1)
    given = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    paths = [shard for path in given for shard in _inputs_in(path)]
    folder = None if tokenizer == BYTES else local_folder(tokenizer)
    is_token_file = starts_with(TOKENS_MAGIC)
    output = guard_file(
        out, "lm prepare", inputs=[*paths, folder], overwrite=overwrite, is_earlier_output=is_token_file
    )
    encoder = Encoder(tokenizer, column, chat, [ignore] if isinstance(ignore, str) else ignore)
    name = str(folder.resolve() if folder else tokenizer)
    described = {"tokenizer": name, "vocabulary": vocabulary_hash(encoder.tokenizer)}

    tally, empty = Tally(), 0
    with token_writer(output, encoder.largest_id, described) as writer:
        for encoded in encoder.encode_files(paths, separator, workers):
            empty += encoded.empty
            tally.add(encoded.tally)
            tally.check_splits()
            for ids, edges, ends_document in encoded.parts:
                writer.add(ids, edges)
                if ends_document:
                    writer.end_document()
            if progress:
                progress(writer.documents, writer.tokens)
        tally.report()
        if not writer.documents and not tally.left_out:
            raise ValueError(f"There is no text in {', '.join(map(str, given))}. Pass files that hold documents.")
        if not writer.documents:
            raise ValueError(
                f"All {tally.left_out:,} records were left out, as marked not to be learnt or as having no target. "
                "Pass some that are to be learnt."
            )
    if empty:
        _log.warning("Left out documents with no text: %d.", empty)
    return Prepared(writer.documents, writer.tokens, empty, tally.left_out)


def _inputs_in(path: Path) -> list[Path]:
    """A folder may hold the token file that was made of it."""
    path.stat()  # a missing file is named before any is tokenized
    return [shard for shard in shards_in(path) if shard == path or stored_format(shard) is not Format.TOKENS]


def token_counts(encoder: Encoder, paths: Sequence[Path], separator: str | None, tally: Tally) -> Iterator[int]:
    """The size of each document that `prepare` would write."""
    size = 0
    for encoded in encoder.encode_files(paths, separator, None):
        tally.add(encoded.tally)
        for part in encoded.parts:
            size += len(part.ids)
            if part.ends_document:
                yield size
                size = 0
