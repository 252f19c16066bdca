"""NeMo's `AudioAugmentor` and four of its perturbations, which `compat.nemo` exports.

As in NeMo, the draws come from Python's `random`, which a `DataLoader` seeds anew in each worker and epoch.
"""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.checks import number, one_of, whole
from evenbatch._support.types import Source
from evenbatch.compat._refuse import refuse
from evenbatch.tasks.speech import _internal as speech

Samples = NDArray[np.float32]


class _Perturbation:
    def max_augmentation_length(self, length: float) -> float:
        """The longest that audio of this length can become."""
        return length

    def _apply(self, samples: Samples, rate: int, rng: np.random.Generator) -> Samples:
        raise NotImplementedError


class SpeedPerturbation(_Perturbation):
    """Resample the audio. As in NeMo, a rate multiplies its length, so 1.1 is slower.

    The rate is one of `num_rates` evenly spaced ones, or any in the range if that is negative.
    """

    def __init__(
        self,
        sr: int,
        resample_type: str,
        min_speed_rate: float = 0.9,
        max_speed_rate: float = 1.1,
        num_rates: int = 5,
        rng: object = None,
    ) -> None:
        refuse("SpeedPerturbation", {"rng": rng})
        whole("sr", sr, least=1)
        one_of("resample_type", resample_type, ("kaiser_best", "kaiser_fast", "fft", "scipy"))
        rates = {"min_speed_rate": min_speed_rate, "max_speed_rate": max_speed_rate}
        self._range = [number(name, rate, "Pass 0.1 or more.", least=0.1) for name, rate in rates.items()]
        if not (count := whole("num_rates", num_rates)):
            raise ValueError("num_rates is 0. Pass 1 or more, or -1 for any rate in the range.")
        self._rates = np.linspace(self._range[0], self._range[1], count) if count > 0 else None

    def max_augmentation_length(self, length: float) -> float:
        """The longest that audio of this length can become."""
        return length * max(self._range)

    def _apply(self, samples: Samples, rate: int, rng: np.random.Generator) -> Samples:
        stretch = rng.uniform(min(self._range), max(self._range)) if self._rates is None else rng.choice(self._rates)
        return speech.at_speed(samples, 1 / float(stretch))


class GainPerturbation(_Perturbation):
    """Make the audio louder or quieter, by a number of dB in the range."""

    def __init__(self, min_gain_dbfs: float = -10, max_gain_dbfs: float = 10, rng: object = None) -> None:
        refuse("GainPerturbation", {"rng": rng})
        self._range = float(min_gain_dbfs), float(max_gain_dbfs)

    def _apply(self, samples: Samples, rate: int, rng: np.random.Generator) -> Samples:
        return samples * 10.0 ** (rng.uniform(min(self._range), max(self._range)) / 20)


class WhiteNoisePerturbation(_Perturbation):
    """Add white noise, at a whole number of dB of full scale, from `min_level` up to but not at `max_level`."""

    def __init__(self, min_level: float = -90, max_level: float = -46, rng: object = None) -> None:
        refuse("WhiteNoisePerturbation", {"rng": rng})
        self.min_level, self.max_level = int(min_level), int(max_level)
        if self.min_level >= self.max_level:
            raise ValueError(f"min_level is {min_level}, and max_level {max_level}. Make the first the lower.")

    def _apply(self, samples: Samples, rate: int, rng: np.random.Generator) -> Samples:
        level = rng.integers(self.min_level, self.max_level)
        return samples + speech.drawn_noise([], len(samples), rate, rng) * np.float32(10 ** (level / 20))


class NoisePerturbation(_Perturbation):
    """Add a stretch of one of a manifest's recordings, at a ratio of speech to noise in the range."""

    def __init__(
        self,
        manifest_path: Source | Sequence[Source],
        min_snr_db: float = 10,
        max_snr_db: float = 50,
        max_gain_db: float = 300.0,
        rng: object = None,
        audio_tar_filepaths: object = None,
        shuffle_n: int = 100,
        orig_sr: int = 16000,
    ) -> None:
        refuse("NoisePerturbation", {"rng": rng, "audio_tar_filepaths": audio_tar_filepaths})
        paths = manifest_path.split(",") if isinstance(manifest_path, str) else manifest_path
        self._noise = speech.utterances_in(paths, None, trusting=True, need_texts=False)
        self._range, self._most_gain = (float(min_snr_db), float(max_snr_db)), float(max_gain_db)

    def _apply(self, samples: Samples, rate: int, rng: np.random.Generator) -> Samples:
        noise = speech.drawn_noise(self._noise, len(samples), rate, rng)
        return speech.mixed(samples, noise, rng.uniform(min(self._range), max(self._range)), self._most_gain)


_BY_NAME: dict[str, type[_Perturbation]] = {
    "speed": SpeedPerturbation,
    "gain": GainPerturbation,
    "white_noise": WhiteNoisePerturbation,
    "noise": NoisePerturbation,
}


class AudioAugmentor:
    """A dataset's `augmentor`. `perturbations` are pairs of a probability and a perturbation, applied in order."""

    def __init__(self, perturbations: Iterable[Sequence[Any]] | None = None, rng: object = None) -> None:
        refuse("AudioAugmentor", {"rng": rng})
        self._pipeline: list[tuple[float, _Perturbation]] = []
        for probability, perturbation in perturbations or ():
            if number("prob", probability, "Pass 0 to 1.", least=0) > 1:
                raise ValueError(f"prob is {probability}. Pass 0 to 1.")
            if not isinstance(perturbation, _Perturbation):
                names = ", ".join(kind.__name__ for kind in _BY_NAME.values())
                raise TypeError(f"A perturbation is a {type(perturbation).__name__}. Pass this module's {names}.")
            self._pipeline.append((probability, perturbation))

    def max_augmentation_length(self, length: float) -> float:
        """The longest that audio of this length can become. Plan with it, so that a budget holds."""
        for probability, perturbation in self._pipeline:
            changed = perturbation.max_augmentation_length(length) if probability else length
            length = changed if probability == 1 else max(changed, length)
        return length

    def _apply(self, samples: Samples, rate: int) -> Samples:
        rng = np.random.default_rng(random.getrandbits(64))
        for probability, perturbation in self._pipeline:
            if rng.random() < probability:
                samples = perturbation._apply(samples, rate, rng)
        return samples


def process_augmentations(augmenter: object, global_rank: int = 0, world_size: int = 1) -> AudioAugmentor | None:
    """Make an augmentor from a config's section, such as `{"white_noise": {"prob": 0.5, "min_level": -60}}`.

    The names are `speed`, `gain`, `white_noise` and `noise`. An augmentor, or None, is returned as it is.
    """
    if augmenter is None or isinstance(augmenter, AudioAugmentor):
        return augmenter
    if not isinstance(augmenter, Mapping):
        raise TypeError(f"augmentor is a {type(augmenter).__name__}. Pass a dict, or this module's AudioAugmentor.")
    pipeline = []
    for name, section in augmenter.items():
        kind, arguments = _BY_NAME[one_of("An augmentor's name", name, tuple(_BY_NAME))], dict(section)
        if "prob" not in arguments:
            raise ValueError(f'The augmentor\'s {name} has no "prob". Give it the chance that it is applied.')
        pipeline.append((arguments.pop("prob"), kind(**arguments)))
    return AudioAugmentor(pipeline)
