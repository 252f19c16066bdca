"""Read audio of any rate and channel count as one channel at the model's rate."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")
_UNKNOWN_LENGTH = 1 << 62


def seconds_in(path: Path) -> float:
    """The length in the header. The last frame is decoded too, which finds a file that was cut short."""
    with _opened(path) as audio:
        if audio.frames >= _UNKNOWN_LENGTH:
            raise soundfile.SoundFileError("its header gives no length")
        audio.seek(max(audio.frames - 1, 0))
        audio.read(1)
        return audio.frames / audio.samplerate


def samples_of(path: Path, rate: int, offset: float, duration: float | None) -> NDArray[np.float32]:
    """Only the part that is asked for is decoded. A `duration` of None reads to the end."""
    with _opened(path) as audio:
        audio.seek(min(round(offset * audio.samplerate), audio.frames))
        frames = audio.read(-1 if duration is None else round(duration * audio.samplerate), "float32", always_2d=True)
        mono = frames.mean(axis=1)
        if not np.isfinite(mono).all():
            raise soundfile.SoundFileError("it holds values that are not finite")
        return mono if audio.samplerate == rate else soxr.resample(mono, audio.samplerate, rate)


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    if not path.is_file():
        raise ValueError(f"there is no file {path}. Correct the path.")
    try:
        with soundfile.SoundFile(path) as audio:
            yield audio
    except (soundfile.SoundFileError, TypeError) as error:  # a .raw file asks for its rate with a TypeError
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise ValueError(f"{path} cannot be read ({reason}). Replace it with WAV, FLAC, OGG or MP3.") from None
