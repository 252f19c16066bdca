"""Read WAV, FLAC and the other formats whose header counts their samples, with libsndfile."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from evenbatch.tasks.speech._audio._recording import Unreadable

_NOT_OURS = (b"ID3", b"\xff", b"OggS")  # it only estimates an MP3's length, and reads only the first part of an Ogg
_UNKNOWN_LENGTH = 1 << 62
# libsndfile shortens a header's length to fit the file, and tells only its log.
_SHORTENED = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_LARGEST_TAG = 1 << 16  # bytes that may follow a WAV file's end
_SLACK = 64  # bytes. Some writers count the header among the data.


@contextmanager
def opened(file: BinaryIO) -> Iterator[soundfile.SoundFile | None]:
    """None for a file that is FFmpeg's to read."""
    sound, head = None, file.read(1024)
    _check_nothing_follows(head, file.seek(0, io.SEEK_END))
    if not head.startswith(_NOT_OURS):
        file.seek(0)
        with suppress(soundfile.SoundFileError, TypeError):  # a .raw file asks for its rate with a TypeError
            sound = soundfile.SoundFile(file)
    if sound is None:
        yield None
        return
    with sound:
        _check_header(sound, head)
        exact = sound.seekable() and sound.frames < _UNKNOWN_LENGTH and not sound.subtype.startswith("MPEG")
        yield sound if exact and sound.frames else None


def measure(sound: soundfile.SoundFile) -> tuple[float, int]:
    """The seconds and channels. Decoding the last frame finds a FLAC file that was cut short."""
    sound.seek(sound.frames - 1)
    sound.read(1)
    return sound.frames / sound.samplerate, sound.channels


def read(sound: soundfile.SoundFile, offset: float, duration: float | None) -> tuple[NDArray[np.float32], int]:
    sound.seek(min(round(offset * sound.samplerate), sound.frames))
    count = -1 if duration is None else round(duration * sound.samplerate)
    return sound.read(count, "float32", always_2d=True), sound.samplerate


def _check_header(sound: soundfile.SoundFile, head: bytes) -> None:
    for stated, found in (map(int, sizes) for sizes in _SHORTENED.findall(sound.extra_info)):
        if stated > found + _SLACK and not _stands_for_unknown(stated):
            raise Unreadable(f"it was cut short, at {found:,} of {stated:,} bytes")
    count = re.search(rb"sample_count -i (\d+)", head) if sound.format == "NIST" else None
    if count and sound.frames < int(count[1]) != sound.frames * sound.channels:  # some count every channel's samples
        raise Unreadable(f"it was cut short, at {sound.frames:,} of {int(count[1]):,} samples")


def _check_nothing_follows(head: bytes, size: int) -> None:
    """A recorder may stop before it corrects a WAV's header, and files get joined. A size of 0 means all the rest."""
    data = re.search(rb"data(.{4})", head, re.DOTALL)
    if head.startswith(b"RIFF") and head[8:12] == b"WAVE" and data and any(data[1]):
        beyond = size - max(int.from_bytes(data[1], "little"), int.from_bytes(head[4:8], "little"))
        if beyond > _LARGEST_TAG:
            raise Unreadable(f"its header leaves out its last {beyond:,} bytes, which ffmpeg -ignore_length 1 reads")


def _stands_for_unknown(size: int) -> bool:
    """A program that writes to a pipe cannot go back to the header, so it gives about the largest size there is."""
    return any(-64 <= (1 << bits) - size <= 1 << 25 for bits in (31, 32, 63, 64))
