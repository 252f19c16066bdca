"""Tell a corpus's layout, list its utterances, and check each against its audio."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from evenbatch._support.checks import whole
from evenbatch._support.reading.text import Fault
from evenbatch._support.types import Source
from evenbatch.tasks.speech._audio import Recording, seconds_in
from evenbatch.tasks.speech._corpora._entry import Entry, lines_in
from evenbatch.tasks.speech._corpora._kaldi import kaldi_entries
from evenbatch.tasks.speech._corpora._lhotse import cut_entries, is_lhotse
from evenbatch.tasks.speech._corpora._nemo import entry_of, is_skipped, manifest_records
from evenbatch.tasks.speech._corpora._tarred import NotGiven, Shards, expanded
from evenbatch.tasks.speech._utterance import Utterance

LISTS = ("wav.scp", "metadata.csv", "metadata.jsonl", "metadata.parquet", "tarred_audio_manifest.json")
_ROUNDING = 0.011  # seconds. A duration this close to the end of its file means the end.
_OVERRUN = 1.0  # seconds. Decoders disagree a little on the length of compressed audio.
_log = logging.getLogger("evenbatch")


def read_utterances(manifests: Source | Sequence[Source], *, channel: int | None = None) -> list[Utterance]:
    """Read one corpus or several. An audio file that cannot be read is named with its line.

    Args:
        manifests: Each is NeMo's manifest, tarred or not, Lhotse's cuts, a Kaldi folder, or a folder with a
            `metadata.csv`. Files may be gzipped.
        channel: The one to read, from 0, where the corpus names none. By default they are averaged.
    """
    return utterances_in(manifests, None if channel is None else whole("channel", channel, least=0))


def utterances_in(
    manifests: Source | Sequence[Source], channel: int | None, trusting: bool = False, shards: Shards | None = None
) -> list[Utterance]:
    """If `trusting`, as NeMo is, a duration that runs past its file's end is kept, and the audio is read to the end."""
    utterances: list[Utterance] = []
    length_of = cache(seconds_in)
    for given in [manifests] if isinstance(manifests, str | os.PathLike) else manifests:
        for path in map(Path, expanded(os.fspath(given))):
            before, partial = len(utterances), []
            for entry in _entries(_list_in(path) if path.is_dir() else path, channel, shards):
                try:
                    utterances.append(_utterance(entry, channel, length_of, trusting))
                except ValueError as error:
                    raise ValueError(f"{entry.where}: {error}") from None
                if entry.whole and not trusting and (length := length_of(entry.recording, channel)):
                    partial += [entry.where] * (utterances[-1].duration < length - _OVERRUN)
            if partial:
                _log.warning(
                    'Lines with no "offset" whose "duration" leaves over a second of their file unread: %d. If that is '
                    'not meant, remove "duration". The first is %s',
                    len(partial),
                    partial[0],
                )
            if silent := [one._where.removesuffix(": ") for one in utterances[before:] if not one.text.strip()]:
                _log.warning(
                    "Empty transcripts, which are taken for silence: %d. The first is %s", len(silent), silent[0]
                )
            if len(utterances) == before:
                raise ValueError(f"{path}: there are no utterances in it. Make a manifest with speech manifest.")
    return utterances


def _list_in(folder: Path) -> Path:
    if found := next((folder / name for name in LISTS if (folder / name).is_file()), None):
        return found
    if inner := sorted({str(path.parent) for name in LISTS for path in folder.glob(f"*/{name}")}):
        raise ValueError(f"{folder} holds corpora, and is not one. Name those to use: {', '.join(inner[:10])}.")
    raise ValueError(f"{folder} has none of {', '.join(LISTS)}. Make a manifest of it with speech manifest.")


def _entries(path: Path, channel: int | None, shards: Shards | None) -> Iterator[Entry]:
    if path.name == "wav.scp":
        return kaldi_entries(path.parent)
    column = "audio_filepath"
    if path.name.lower().startswith("metadata") and {".csv", ".tsv"} & set(map(str.lower, path.suffixes)):
        head = [line.casefold() for _, line in islice(lines_in(path), 20)]
        if not any(column in line for line in head):
            column = "file_name"
            if head and "|" in head[0] and not any(column in line for line in head):
                return _ljspeech_entries(path)
    return _record_entries(path, column, channel, shards or Shards(path))


def _ljspeech_entries(path: Path) -> Iterator[Entry]:
    """A line is `id|text`, or `id|text|text with its numbers spelt out`, and the audio is `wavs/id.wav`."""
    for where, line in lines_in(path):
        name, *texts = line.split("|")
        if len(texts) not in (1, 2):
            raise ValueError(f"{where}: this is not id|text, or id|text|normalised text. Correct it.")
        places = [path.parent / folder / (name + suffix) for folder in ("wavs", "") for suffix in (".wav", "")]
        yield Entry(where, Recording(next(filter(Path.is_file, places), places[0])), (texts[-1] or texts[0]).strip())


def _record_entries(path: Path, column: str, channel: int | None, shards: Shards) -> Iterator[Entry]:
    left_out, supervisions = Counter[str](), set()
    for line, record in manifest_records(path, column):
        where = f"{path}, {line}"
        try:
            if "audio_filepath" in record or "file_name" in record or not is_lhotse(record):
                if is_skipped(record):
                    left_out['lines that are marked "_skipme"'] += 1
                else:
                    yield entry_of(record, where, path.parent, shards)
                continue
            entries = cut_entries(record, where, path.parent, channel)
        except NotGiven:
            left_out["lines whose audio is in none of the tar files given"] += 1
            continue
        except (Fault, ValueError, OSError) as error:
            raise ValueError(f"{where}: {getattr(error, 'problem', error)}") from None
        left_out["cuts with no supervision"] += not entries
        for entry in entries:
            if (key := entry._replace(where="", offset=round(entry.offset, 3))) in supervisions:
                left_out["supervisions that an earlier cut has too"] += 1
            else:
                supervisions.add(key)
                yield entry
    for what, count in (+left_out).items():
        _log.warning("Left out %d %s, in %s.", count, what, path)


def _utterance(
    entry: Entry, channel: int | None, length_of: Callable[[Recording, int | None], float], trusting: bool
) -> Utterance:
    where, recording, text, offset, duration, own, _ = entry
    channel = channel if own is None else own
    path, member = recording.path / recording.member, recording if recording.member else None
    if trusting and member and duration:  # listing the tar file has shown that it is there
        return Utterance(path, offset, duration, text, False, f"{where}: ", channel, member)
    left = (length := length_of(recording, channel)) - offset
    if left < 0 or (offset and not left) or (duration > left + _OVERRUN and not trusting):
        raise ValueError(
            f"it ends at {offset + duration:g} s, but {recording} lasts {length:g} s. Give the times in seconds."
        )
    duration = duration if duration and (trusting or duration < left + _ROUNDING) else left
    return Utterance(path, offset, duration, text, duration > left - _ROUNDING, f"{where}: ", channel, member)
