"""Get the sizes of whatever `evenbatch plan` is given: sizes, token files, texts, chats or audio."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.documents import CHARACTERS, KINDS, Passage, Records, Tally, holds_records, items_in
from evenbatch._support.reading.folders import MixedSplitsError, files_under
from evenbatch._support.reading.formats import Format, stored_format
from evenbatch._support.reading.numbers import is_number
from evenbatch._support.reading.sizes import NoSizesError, read_shards
from evenbatch._support.reading.tokens import documents_in, holds_tokens, open_source, stored_sizes, token_shards

_AUDIO_SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".sph", ".aiff", ".webm", ".mp4", ".mkv"}
_AUDIO_FIELDS = {"audio_filepath", "audio_filename", "audio_file", "audio"}
_SPEECH_LISTS = ("wav.scp", "metadata.csv", "metadata.jsonl", "metadata.parquet", "tarred_audio_manifest.json")
_PEEKED_RECORDS = 20
_CHARACTERS_NOTE = "The sizes are counts of characters. For tokens, pass --tokenizer with your model's name."
_PADDED_NOTE = "The input_ids may be padded, and padding is counted. Tokenize with no padding, or pass --tokenizer."
_NPY_NOTE = "Each number in the .npy is taken for a sample's size. If they are tokens, pass --tokenizer."


@dataclass(frozen=True, eq=False)
class Measured:
    """One dataset's sizes. `where` names a sample's place, and `notes` say what the user may not expect."""

    sizes: NDArray[Any]
    where: Callable[[int], str]
    unit: str | None = None
    column: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Measurer:
    """The flags that say how to read. `count` is told now and then how many samples have been measured."""

    column: str | None
    counts: str | None
    tokenizer: str | None
    separator: str | None
    chat: bool
    ignore: Sequence[str]
    count: Callable[[str], None]

    def measure(self, paths: list[Path]) -> Measured:
        if _holds_speech(paths[0]) and not (self.column or self.tokenizer):
            return self._speech(paths)
        try:
            return self._shards(token_shards(paths))
        except MixedSplitsError as mixed:
            if len(paths) > 1 or not mixed.training:
                raise
            measured = self._shards(token_shards(mixed.training))
            return replace(measured, notes=(f"Only the training split of {paths[0]} is planned.", *measured.notes))

    def _shards(self, shards: list[Path]) -> Measured:
        first = shards[0]
        if len(shards) > 1:
            _check_one_kind(shards)
        if not first.is_file():  # a pipe, or Megatron's index with no tokens beside it
            return self._documents(shards) if self.tokenizer and first.exists() else self._stored(shards)
        if holds_tokens(first) or stored_format(first) is Format.NPY:
            return self._tokens(shards) if self.tokenizer else self._stored(shards)
        if self.tokenizer or self.separator or self._column_holds_text(first):
            return self._documents(shards)
        try:
            return self._stored(shards)
        except NoSizesError as error:
            fields = {name for record in _first_records(first, None) for name in record}
            if fields & _AUDIO_FIELDS:
                return self._utterances(shards)
            if any(fields >= set(kind) for kind in KINDS) or (error.may_be_text and not fields):
                return self._documents(shards)
            remedy = " To count the length of a text, name its column with --column."
            if not fields:
                remedy = r" If it is plain text, pass --separator '\n'." if stored_format(first).is_text else ""
            raise ValueError(f"{error}{remedy}") from None

    def _stored(self, shards: list[Path]) -> Measured:
        read = read_shards(shards, self.column, self.counts)
        notes, is_file = [], shards[0].is_file()
        if read.column == "input_ids":
            is_even = len(read.sizes) > 1 and read.sizes.min() == read.sizes.max()
            masks = (record.get("attention_mask") for record in (_first_records(shards[0], None) if is_file else ()))
            notes += [_PADDED_NOTE] * bool(is_even or any(isinstance(mask, list) and 0 in mask for mask in masks))
        if is_file and stored_format(shards[0]) is Format.NPY and read.sizes.dtype.kind in "iu" and not self.column:
            notes.append(_NPY_NOTE)
        return Measured(read.sizes, read.where, read.unit, read.column, tuple(notes))

    def _column_holds_text(self, path: Path) -> bool:
        if self.column is None or self.counts:
            return False
        values = [record.get(self.column.casefold()) for record in _first_records(path, self.column)]
        return 2 * sum(map(_is_text, values)) > len(values)

    def _tokens(self, shards: list[Path]) -> Measured:
        from evenbatch.tasks.lm._internal import special_tokens

        special, sizes = special_tokens(self._encoder.tokenizer), []
        for shard in shards:
            if holds_tokens(shard) and (stored := stored_sizes(shard)) is not None:
                sizes.append(stored)
                continue
            for tokens in open_source(shard):
                starts, stops = documents_in(tokens, special, special.end)
                shares_end = tokens.row_length is None  # in a stream, an end token is in two documents
                sizes.append((stops - starts - (shares_end & (starts > 0)))[stops > starts + 1])
        return Measured(np.concatenate(sizes), _numbered(shards, "document"), "tokens")

    def _documents(self, shards: list[Path]) -> Measured:
        if self.counts:
            raise ValueError(f"--counts is for a histogram of sizes, and {shards[0]} is read as text. Leave it out.")
        is_lone_text = len(shards) == 1 and shards[0].is_file() and not holds_records(shards[0], self._text_column)
        separator = self.separator or ("\n" if is_lone_text else None)
        notes = ["Each line is a sample. To divide the text otherwise, pass --separator."] * (
            separator != self.separator
        )
        tally = Tally()
        if self.tokenizer:
            from evenbatch.tasks.lm._internal import token_counts

            counts, unit = token_counts(self._encoder, shards, separator, tally), "tokens"
        else:
            counts, unit = self._character_counts(shards, separator, tally), "characters"
            notes.append(_CHARACTERS_NOTE)
        sizes = np.fromiter(self._counted(counts), np.int64)
        tally.report()
        if not len(sizes):
            raise ValueError(f"There is no text in {shards[0]}. Pass a file that holds sizes or documents.")
        return Measured(sizes, _numbered(shards, "document"), unit, self._text_column, tuple(notes))

    def _character_counts(self, shards: list[Path], separator: str | None, tally: Tally) -> Iterator[int]:
        records, size = Records(CHARACTERS, self._text_column, self.chat, self.ignore), 0
        records.tally = tally
        for shard in shards:
            for item in items_in(shard, self._text_column, separator):
                for passage in records.passages(item):
                    if not isinstance(passage, Passage):
                        raise ValueError(f"{shard} holds both texts and input_ids. Pass --tokenizer to count both.")
                    size += len(passage.text)
                    if passage.last and (passage.text.strip() or not passage.first):
                        yield size
                    size *= not passage.last

    def _speech(self, paths: list[Path]) -> Measured:
        from evenbatch.tasks.speech._internal import Recording, audio_files, measure

        if any((paths[0] / name).is_file() for name in _SPEECH_LISTS):
            return self._utterances(paths)
        files = audio_files(list(map(str, paths)))
        seconds = self._counted(measure(Recording(Path(file))).seconds for file in files)
        return Measured(np.fromiter(seconds, np.float64), files.__getitem__, "seconds")

    @staticmethod
    def _utterances(corpora: list[Path]) -> Measured:
        from evenbatch.tasks.speech import read_utterances

        seconds = np.array([utterance.duration for utterance in read_utterances(corpora, need_texts=False)])
        return Measured(seconds, _numbered(corpora, "utterance"), "seconds")

    def _counted(self, sizes: Iterator[Any]) -> Iterator[Any]:
        for number, size in enumerate(sizes, 1):
            if not number % 256:
                self.count(f"{number:,} samples")
            yield size

    @property
    def _text_column(self) -> str | None:
        """A conversation is read by its own rules, and not as a text."""
        is_conversation = (self.column or "").casefold() in ("messages", "conversations", "conversation", "input_ids")
        return None if is_conversation else self.column

    @cached_property
    def _encoder(self) -> Any:
        from evenbatch.tasks.lm._internal import Encoder  # isort: skip - first, so that a missing package names its extra
        from evenbatch.cli._common import quieten

        quieten()
        return Encoder(self.tokenizer or "", self._text_column, self.chat, self.ignore)


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in _AUDIO_SUFFIXES and not path.is_dir()


def _holds_speech(path: Path) -> bool:
    if not path.is_dir():
        return is_recording(path)
    return any(file.name.lower() in ("wav.scp", _SPEECH_LISTS[-1]) or is_recording(file) for file in files_under(path))


def _check_one_kind(shards: list[Path]) -> None:
    """A token file that lies beside the texts it was made from would count them twice."""
    tokens = next(filter(holds_tokens, shards), None)
    others = (shard for shard in shards if not holds_tokens(shard) and stored_format(shard).is_text)
    if tokens is not None and (text := next(others, None)) is not None:
        raise ValueError(f"{tokens} holds tokens, and {text} does not. Name the files of one kind.")


def _first_records(path: Path, column: str | None) -> list[dict[str, Any]]:
    """With their fields' names in lower case. A file that has none, or none that can be read, gives none."""
    try:
        with closing(items_in(path, column, None)) as items:
            values = [item.value for item in islice(items, _PEEKED_RECORDS) if not isinstance(item, Passage)]
    except ValueError:  # the reader that is chosen says what is wrong
        return []
    records = [{"messages": value} if isinstance(value, list) and _is_text(value) else value for value in values]
    return [{name.casefold(): record[name] for name in record} for record in records if isinstance(record, dict)]


def _is_text(value: Any) -> bool:
    """A string that is no number, or a conversation."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and not {"role", "from", "input"}.isdisjoint(value[0])
    return isinstance(value, str) and bool(value.strip()) and not is_number(value)


def _numbered(paths: list[Path], noun: str) -> Callable[[int], str]:
    name = f"{paths[0]} and {len(paths) - 1:,} more" if len(paths) > 1 else paths[0]
    return lambda sample: f"{name}, {noun} {sample + 1:,}"
