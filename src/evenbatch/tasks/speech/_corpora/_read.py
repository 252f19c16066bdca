"""Read a corpus's utterances, and check each against its audio."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from pathlib import Path

from evenbatch._support.checks import whole
from evenbatch._support.reading.splits import check_one_split
from evenbatch._support.reading.text import Fault
from evenbatch._support.types import Source
from evenbatch.tasks.speech._audio import Measured, Recording, check_channel, check_ending, measure
from evenbatch.tasks.speech._corpora._entry import Entry, raise_unreadable
from evenbatch.tasks.speech._corpora._fields import OVERRUN, ROUNDING, channel_in, needs_audio, segment_in
from evenbatch.tasks.speech._corpora._layouts import Lister, corpora_in
from evenbatch.tasks.speech._corpora._tarred import Shards
from evenbatch.tasks.speech._utterance import Utterance


def read_utterances(
    manifests: Source | Sequence[Source],
    *,
    channel: int | None = None,
    allow_damage: bool = False,
    need_texts: bool = True,
) -> list[Utterance]:
    """Read one corpus or several. Every audio file that cannot be read is named with its line.

    Args:
        manifests: Each is NeMo's manifest, tarred or not, Lhotse's cuts, a Kaldi folder, a folder with a
            `metadata.csv`, or Parquet or Arrow that holds its audio, as a file or a folder. Files may be gzipped.
        channel: The one to read, from 0, where the corpus names none. By default they are averaged.
        allow_damage: Use audio that ends abruptly, or has parts that cannot be decoded.
        need_texts: If false, as for `transcribe`, an utterance with no transcript has an empty `text`.
    """
    channel = None if channel is None else whole("channel", channel, least=0)
    return utterances_in(manifests, channel, allow_damage=allow_damage, need_texts=need_texts)


def utterances_in(
    manifests: Source | Sequence[Source],
    channel: int | None,
    trusting: bool = False,
    shards: Shards | None = None,
    allow_damage: bool = False,
    need_texts: bool = True,
) -> list[Utterance]:
    """If `trusting`, as NeMo is, a duration is kept whatever its file's length, and the audio is read to the end."""
    utterances: list[Utterance] = []
    lister, reader = Lister(channel, need_texts, shards), _Reader(channel, trusting, allow_damage, need_texts)
    unreadable: dict[Recording, str] = {}
    for paths in corpora_in(manifests):
        splits, before = set(), len(utterances)
        for entry in chain.from_iterable(map(lister.entries, paths)):
            splits.add(str((entry.fields or {}).get("split")))
            if entry.recording in unreadable:
                continue
            try:
                utterances.append(reader.utterance(entry))
            except _BadAudio as error:
                unreadable[entry.recording] = f"{entry.where}: {error}"
            except (Fault, ValueError) as error:
                raise ValueError(f"{entry.where}: {error}") from None
        if len(utterances) == before and not (unreadable or lister.missing):
            raise ValueError(f"{paths[0]}: there are no utterances in it. Make a manifest with speech manifest.")
        if need_texts:
            check_one_split(paths[0], splits)
    raise_unreadable([*unreadable.values(), *lister.missing])
    reader.check_no_end_is_lost()
    return utterances


def files_of(manifests: Source | Sequence[Source], channel: int | None, need_texts: bool = True) -> Iterator[Path]:
    """The files that some corpora are read from, and those that they list."""
    for path in chain.from_iterable(corpora_in(manifests)):
        yield from (path, *(path.with_name(name) for name in ("text", "segments") if path.name == "wav.scp"))
        for entry in Lister(channel, need_texts).entries(path):
            yield entry.recording.path
            if isinstance(transcript := (entry.fields or {}).get("text_filepath"), Path):
                yield transcript


class _BadAudio(Exception):
    """The fault is the recording's, and not the line's."""


@contextmanager
def _blamed_on_audio() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _BadAudio(error) from None


class _Reader:
    """Checks entries against their audio, which is measured once a file."""

    def __init__(self, channel: int | None, trusting: bool, allow_damage: bool, need_texts: bool) -> None:
        self._channel, self._trusting, self._allow_damage = channel, trusting, allow_damage
        self._need_texts = need_texts
        self._measure: Callable[[Recording], Measured] = cache(measure)
        self._shortened: list[Entry] = []  # lines with no offset whose duration stops short of their file's end
        self._segmented: set[Recording] = set()  # files in which some line starts later than 0

    def utterance(self, entry: Entry) -> Utterance:
        where, recording, text, offset, duration, channel, fields, notes = entry
        member = recording if recording.member else None
        made = partial(
            Utterance,
            recording.path / recording.member,
            text=text,
            _where=f"{where}: ",
            _member=member,
            _allow_damage=self._allow_damage,
            _notes=None if self._need_texts else notes,
        )
        if self._trusting and fields and fields.get("token_labels"):
            raise Fault('"token_labels" is not read, as the tokens are made from "text". Remove the field.')
        if self._trusting and member and duration and not needs_audio(fields or {}):  # listing has shown it is there
            return made(offset, duration, _to_the_end=False, _channel=self._channel)

        with _blamed_on_audio():
            measured = self._measure(recording)
        length, has_offset = measured.seconds, fields is None or "offset" in fields
        if fields is not None:
            channel = channel_in(fields, measured.channels)
            if not has_offset and (segment := segment_in(fields, duration, length)):
                (offset, duration), has_offset = segment, True
        channel = self._channel if channel is None else channel
        check_channel(recording, channel, measured.channels)
        left = length - offset
        if left < 0 or (offset and not left) or (duration > left + OVERRUN and not self._trusting):
            raise Fault(
                f"it ends at {offset + duration:g} s, but {recording} lasts {length:g} s. Give the times in seconds."
            )
        if self._need_texts and not (duration or self._allow_damage):  # a duration has been checked against the length
            with _blamed_on_audio():
                check_ending(recording, measured)
        if offset:
            self._segmented.add(recording)
        if not (has_offset or self._trusting) and 0 < duration < length - OVERRUN:
            self._shortened.append(entry)
        duration = duration if duration and (self._trusting or duration < left + ROUNDING) else left
        return made(offset, duration, _to_the_end=duration > left - ROUNDING, _channel=channel)

    def check_no_end_is_lost(self) -> None:
        """The first of several segments of a file may leave its offset out."""
        if entries := [entry for entry in self._shortened if entry.recording not in self._segmented]:
            first = entries[0]
            raise ValueError(
                f'{first.where}: "duration" is {first.duration:g}, but {first.recording} lasts '
                f'{self._measure(first.recording).seconds:g} s. Remove "duration" to read it all, or add "offset": 0 '
                f"if the transcript is of its start alone. Such lines: {len(entries):,}."
            )
