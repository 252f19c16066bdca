"""Read audio of any codec, rate and channel count as one channel at the model's rate.

libsndfile reads WAV, FLAC and their kin, and FFmpeg all the rest. FFmpeg could read both, but every file of a corpus is
measured before training starts, and for those it is several times slower at that: see `decoding` in benchmarks/.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import av
import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from evenbatch.tasks.speech._audio import _ffmpeg, _sndfile
from evenbatch.tasks.speech._audio._recording import Recording, Unreadable

__all__ = [
    "SUFFIXES",
    "Measured",
    "Recording",
    "check_channel",
    "check_ending",
    "measure",
    "mono_at",
    "samples_of",
    "seconds_in",
]

SUFFIXES = (
    *(".wav", ".wave", ".w64", ".rf64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".wv", ".ape"),
    *(".mp3", ".mp2", ".mpga", ".ogg", ".oga", ".opus", ".spx", ".m4a", ".m4b", ".aac", ".ac3", ".amr", ".wma"),
    *(".mka", ".weba", ".webm", ".mkv", ".mp4", ".m4v", ".mov", ".3gp", ".avi", ".flv", ".wmv", ".ogv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
)
_INVERTED = -0.3  # the correlation with the loudest channel, below which another is turned over
_GLITCH = 0.1  # seconds. Less than this may fail to decode, as the tags between two joined MP3 files do.
_REMEDY = "Copy it again or, to keep what it still holds, convert it to FLAC with ffmpeg."
_ALLOW = "Or pass --allow-damage, which is allow_damage=True in Python."
_log = logging.getLogger("evenbatch")


class Measured(NamedTuple):
    seconds: float
    channels: int
    abrupt: bool = False  # whether it ends in the middle of a frame, and does not say how long it should be


def measure(recording: Recording, channel: int | None = None) -> Measured:
    """The true length. A file that is shorter than it says is refused, as is one that lacks `channel`."""
    with _opened(recording) as sound:
        measured = Measured(*(_sndfile.measure(sound) if sound else _ffmpeg.scan(recording)[:3]))
    check_channel(recording, channel, measured.channels)
    return measured


def seconds_in(recording: Recording, channel: int | None = None) -> float:
    """The length of a file that is to be transcribed, for which a missing end loses nothing that it holds."""
    if (measured := measure(recording, channel)).abrupt:
        _log.warning("%s ends abruptly. All of it is read, but it may have been cut short.", recording)
    return measured.seconds


def check_ending(recording: Recording, measured: Measured) -> None:
    """For a file that has a transcript, whose last words may be missing."""
    if measured.abrupt:
        raise ValueError(f"{recording} ends abruptly, so its last words may be missing. {_REMEDY} {_ALLOW}")


def samples_of(
    recording: Recording,
    rate: int,
    offset: float,
    duration: float | None,
    channel: int | None = None,
    allow_damage: bool = False,
) -> NDArray[np.float32]:
    """Only the part that is asked for is decoded. A `duration` of None reads to the end, and no `channel` averages."""
    with _opened(recording) as sound:
        frames, stored_rate, lost = (
            (*_sndfile.read(sound, offset, duration), 0.0) if sound else _ffmpeg.read(recording, offset, duration)
        )
        if not np.isfinite(frames).all():
            raise Unreadable("it holds values that are not finite")
    if lost > _GLITCH:
        if not allow_damage:
            raise ValueError(f"{recording} is damaged: {lost:.1f} s of it cannot be decoded. {_REMEDY} {_ALLOW}")
        _warn_of_damage(recording)
    check_channel(recording, channel, frames.shape[1])
    return mono_at(frames, stored_rate, rate, channel)


def mono_at(frames: NDArray[np.float32], stored_rate: int, rate: int, channel: int | None) -> NDArray[np.float32]:
    """From (frames, channels) to one channel, or their mean, at `rate`."""
    if channel is not None or frames.shape[1] == 1:
        mono = np.ascontiguousarray(frames[:, channel or 0])
    else:
        mono = _mean_in_phase(frames)
    return mono if stored_rate == rate else soxr.resample(mono, stored_rate, rate)


def _mean_in_phase(frames: NDArray[np.float32]) -> NDArray[np.float32]:
    """A channel that was wired the wrong way round would cancel the others."""
    products = frames.T @ frames
    norms = np.sqrt(products.diagonal())
    inverted = products[norms.argmax()] < _INVERTED * norms.max() * norms
    channels = [-samples if flip else samples for samples, flip in zip(frames.T, inverted, strict=True)]
    return sum(channels[1:], channels[0]) / len(channels)


@contextmanager
def _opened(recording: Recording) -> Iterator[soundfile.SoundFile | None]:
    if not recording.path.is_file():
        raise ValueError(f"there is no file {recording.path}. Correct the path.")
    try:
        with recording.open() as file, _sndfile.opened(file) as sound:
            yield sound
    except (Unreadable, soundfile.SoundFileError, av.FFmpegError, OSError) as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
        raise ValueError(f"{recording} cannot be read ({reason.rstrip('.')}). {_REMEDY}") from None


def check_channel(recording: Recording | str, channel: int | None, channels: int) -> None:
    if channel is not None and channel >= channels:
        raise ValueError(f"{recording} has no channel {channel}. It has {channels}, and the first is number 0.")


@lru_cache(1 << 16)  # once a file, not once a window or an epoch
def _warn_of_damage(recording: Recording) -> None:
    _log.warning("%s has parts that cannot be decoded. The rest is used.", recording)
