"""Change the speed of training audio, and add noise to it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from evenbatch._support.checks import number
from evenbatch._support.types import Source
from evenbatch.tasks.speech._audio import Recording, measure
from evenbatch.tasks.speech._corpora import audio_files, is_corpus, raise_unreadable, read_utterances
from evenbatch.tasks.speech._utterance import Utterance, audio_key, audio_of
from evenbatch.training._internal import digest_of

Samples = NDArray[np.float32]
_SLOWEST, _FASTEST, _WIDEST_SNR = 0.5, 2, 200
_BLOCK = 30  # seconds that are read at once


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How a `SpeechTask` changes its audio. Validation audio is never changed.

    Attributes:
        speeds: An epoch has each utterance once at each of these, from 0.5 to 2. At 1.1 it is shorter, and higher.
        noise: "white", or the noise to draw from: a recording, a folder of them, or a corpus.
        snr: The lowest and the highest ratio of speech to noise, in dB.
        noise_probability: The chance that an utterance gets noise, each time it is served.
    """

    speeds: Sequence[float] = (1.0,)
    noise: Source | None = None
    snr: tuple[float, float] = (10.0, 30.0)
    noise_probability: float = 0.5

    def __post_init__(self) -> None:
        speeds, snr = (np.ravel(np.array(values, float)).tolist() for values in (self.speeds, self.snr))
        if not speeds or len(set(speeds)) < len(speeds) or not all(_SLOWEST <= speed <= _FASTEST for speed in speeds):
            raise ValueError(f"speeds is {speeds}. Pass different numbers from 0.5 to 2, such as 0.9, 1 and 1.1.")
        if len(snr) != 2 or not -_WIDEST_SNR <= snr[0] <= snr[1] <= _WIDEST_SNR:
            raise ValueError(f"snr is {snr}. Pass the lowest and the highest in dB, such as 10 and 30.")
        if number("noise_probability", self.noise_probability, "Pass 0 to 1.", least=0) > 1:
            raise ValueError(f"noise_probability is {self.noise_probability}. Pass 0 to 1.")
        object.__setattr__(self, "speeds", tuple(sorted(speeds)))
        object.__setattr__(self, "snr", tuple(snr))

    @cached_property
    def _recordings(self) -> list[Utterance]:
        return [] if self.noise in (None, "white") else _noise_in(os.fspath(self.noise or ""))

    def _identity(self) -> dict[str, Any]:
        """Empty if it changes nothing."""
        identity: dict[str, Any] = {} if self.speeds == (1,) else {"speeds": self.speeds}
        if self.noise is not None:
            noise = digest_of((*audio_key(recording), recording.duration) for recording in self._recordings)
            identity |= {"noise": noise, "snr": self.snr, "noise probability": self.noise_probability}
        return identity

    def _with_noise(self, samples: Samples, rate: int, rng: np.random.Generator) -> Samples:
        if self.noise is None or rng.random() >= self.noise_probability:
            return samples
        return mixed(samples, drawn_noise(self._recordings, len(samples), rate, rng), rng.uniform(*self.snr))


def _noise_in(name: str) -> list[Utterance]:
    """The recordings of a corpus, a folder or one file."""
    if is_corpus(name):
        recordings = read_utterances(name, need_texts=False)
    else:
        recordings, faults = [], []
        for path in map(Path, audio_files([name])):
            try:
                recordings.append(Utterance(path, 0, measure(Recording(path)).seconds, ""))
            except ValueError as error:
                faults.append(str(error))
        raise_unreadable(faults)
    recordings = [recording for recording in recordings if recording.duration]
    if all(map(_is_all_zeros, recordings)):
        raise ValueError(f'{name} holds no sound. Name recordings of noise, or pass "white".')
    return recordings


def _is_all_zeros(recording: Utterance) -> bool:
    starts = range(0, math.ceil(recording.duration), _BLOCK)
    return not any(audio_of(recording, 16_000, start, start + _BLOCK).any() for start in starts)


def at_speed(samples: Samples, speed: float) -> Samples:
    """As a tape that is played faster. It is never longer than the samples' count divided by `speed`."""
    return samples if speed == 1 else soxr.resample(samples, speed, 1)[: math.floor(len(samples) / speed)]


def drawn_noise(recordings: Sequence[Utterance], count: int, rate: int, rng: np.random.Generator) -> Samples:
    """`count` samples from a random place in a random recording, which repeats if it is short. With none, white."""
    if not recordings:
        return rng.standard_normal(count, np.float32)
    recording, seconds = recordings[int(rng.integers(len(recordings)))], count / rate
    start = rng.uniform(0, max(recording.duration - seconds, 0))
    return np.resize(audio_of(recording, rate, start, start + seconds), count)


def mixed(samples: Samples, noise: Samples, snr: float, most_gain: float = math.inf) -> Samples:
    """Add the noise at `snr` dB below the samples' power, but amplified by no more than `most_gain` dB."""
    speech_energy, noise_energy = (float(np.square(signal, dtype=np.float64).sum()) for signal in (samples, noise))
    if not (speech_energy and noise_energy):
        return samples
    gain = min(10 * math.log10(speech_energy / noise_energy) - snr, most_gain)
    return samples + noise * np.float32(10 ** (gain / 20))
