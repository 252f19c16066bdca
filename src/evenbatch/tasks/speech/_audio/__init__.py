"""Read audio of any codec, rate and channel count as one channel at the model's rate.

libsndfile reads WAV, FLAC and their kin, and FFmpeg all the rest. FFmpeg could read both, but every file of a corpus is
measured before training starts, and for those it is several times slower at that: see `decoding` in benchmarks/.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import av
import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from evenbatch.tasks.speech._audio import _ffmpeg, _sndfile
from evenbatch.tasks.speech._audio._recording import Recording, Unreadable

__all__ = ["SUFFIXES", "Recording", "samples_of", "seconds_in"]

SUFFIXES = (
    *(".wav", ".wave", ".w64", ".rf64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".wv", ".ape"),
    *(".mp3", ".mp2", ".mpga", ".ogg", ".oga", ".opus", ".spx", ".m4a", ".m4b", ".aac", ".ac3", ".amr", ".wma"),
    *(".mka", ".weba", ".webm", ".mkv", ".mp4", ".m4v", ".mov", ".3gp", ".avi", ".flv", ".wmv", ".ogv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
)
_CANCELLED = 0.2  # of the power that the mean of unrelated channels has
_log = logging.getLogger("evenbatch")


def seconds_in(recording: Recording, channel: int | None = None) -> float:
    """The true length. A file that was cut short is refused, as is one that lacks `channel`."""
    with _opened(recording) as sound:
        seconds, channels = _sndfile.measure(sound) if sound else _ffmpeg.scan(recording)[:2]
    _check_channel(recording, channel, channels)
    return seconds


def samples_of(
    recording: Recording, rate: int, offset: float, duration: float | None, channel: int | None = None
) -> NDArray[np.float32]:
    """Only the part that is asked for is decoded. A `duration` of None reads to the end, and no `channel` averages."""
    with _opened(recording) as sound:
        frames, own_rate = (
            _sndfile.read(sound, offset, duration) if sound else _ffmpeg.read(recording, offset, duration)
        )
        if not np.isfinite(frames).all():
            raise Unreadable("it holds values that are not finite")
    _check_channel(recording, channel, frames.shape[1])
    if channel is not None or frames.shape[1] == 1:
        mono = np.ascontiguousarray(frames[:, channel or 0])
    else:
        mono = sum(frames.T[1:], frames[:, 0]) / frames.shape[1]
        if np.square(mono).sum() < _CANCELLED * np.square(frames).sum() / frames.shape[1] ** 2:
            _warn_of_cancelling(recording)
    return mono if own_rate == rate else soxr.resample(mono, own_rate, rate)


@contextmanager
def _opened(recording: Recording) -> Iterator[soundfile.SoundFile | None]:
    if not recording.path.is_file():
        raise ValueError(f"there is no file {recording.path}. Correct the path.")
    try:
        with recording.open() as file, _sndfile.opened(file) as sound:
            yield sound
    except (Unreadable, soundfile.SoundFileError, av.FFmpegError, OSError) as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
        remedy = "Copy it again or, to keep what it still holds, convert it to FLAC with ffmpeg."
        raise ValueError(f"{recording} cannot be read ({reason.rstrip('.')}). {remedy}") from None


def _check_channel(recording: Recording, channel: int | None, channels: int) -> None:
    if channel is not None and channel >= channels:
        raise ValueError(f"{recording} has no channel {channel}. It has {channels}, and the first is number 0.")


@lru_cache(1 << 16)  # once a file, not once a window or an epoch
def _warn_of_cancelling(recording: Recording) -> None:
    _log.warning("The channels of %s cancel out when averaged. Pick one, such as --channel 0.", recording)
