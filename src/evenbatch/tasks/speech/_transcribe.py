"""Transcribe, and score transcripts.

A long recording is read and run in overlapping windows, so memory does not grow with it. Each window gives the frames
of its middle, and those are joined before repeats are collapsed.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from evenbatch._support.types import Source
from evenbatch.tasks import _defaults
from evenbatch.tasks.speech._alphabet import Alphabet
from evenbatch.tasks.speech._audio import seconds_in
from evenbatch.tasks.speech._manifest import Utterance, audio_of
from evenbatch.tasks.speech._model import Acoustics
from evenbatch.training import Task
from evenbatch.training._internal import known_cost, predictions

_WHOLE = 40  # seconds. Up to this, an utterance is one window.
_MIDDLE, _MARGIN = 24, 2  # seconds


class _Window(NamedTuple):
    utterance: int
    start: float
    stop: float
    kept: slice  # of its frames


class TranscriptionTask(Task):
    """Utterances to transcribe. Its metric is `wer` and `cer`, from 0 to 100, over all of them together."""

    model: Any
    layout = "packed"

    def __init__(self, utterances: Sequence[Utterance], model: Any, extractor: Any, tokenizer: Any) -> None:
        self.model, self.utterances = model, list(utterances)
        self._acoustics, self._alphabet = Acoustics(model, extractor), Alphabet(tokenizer)
        rate = self._acoustics.frame_rate
        self._windows = [window for at, one in enumerate(utterances) for window in _windows(at, one.duration, rate)]
        self.sizes = np.array([window.stop - window.start for window in self._windows], float)
        self.cost = known_cost(model, rate)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> list[Tensor]:
        return [
            self._acoustics.inputs(audio_of(self.utterances[at], self._acoustics.rate, start, stop))
            for at, start, stop, _ in (self._windows[index] for index in indices)
        ]

    def predict(self, batch: list[Tensor]) -> list[NDArray[np.int32]]:
        """The likeliest token of each frame."""
        return [logits.argmax(-1).int().cpu().numpy() for logits in self._acoustics.logits(batch)]

    def metric(self, results: list[NDArray[np.int32]]) -> dict[str, Any]:
        heard = [text.lower() for text in self._transcripts(results)]
        said = self._alphabet.comparable([one.text for one in self.utterances])
        if not any(said):
            raise ValueError("Every transcript is empty, so there is no error rate. Use speech transcribe.")
        rates = {"wer": 100 * jiwer.wer(said, heard), "cer": 100 * jiwer.cer(said, heard)}
        return {**rates, "utterances": len(said), "hours": sum(one.duration for one in self.utterances) / 3600}

    def _transcripts(self, results: list[NDArray[np.int32]]) -> list[str]:
        frames: list[list[NDArray[np.int32]]] = [[] for _ in self.utterances]
        for window, best in zip(self._windows, results, strict=True):
            frames[window.utterance].append(best[window.kept])
        return [self._alphabet.text(np.concatenate(parts).tolist()) for parts in frames]


def transcribe(
    files: Sequence[Source],
    model: Any,
    extractor: Any,
    tokenizer: Any,
    *,
    budget: float = _defaults.SECONDS,
    device: str = "auto",
) -> list[str]:
    """Return each audio file's transcript, in order. It does not depend on `budget`, or on the other files."""
    if isinstance(files, str | Path):
        raise TypeError(f"files is {files!r}. Pass a list of paths.")
    utterances = [Utterance(Path(file), 0, seconds_in(Path(file)), "") for file in files]
    task = TranscriptionTask(utterances, model, extractor, tokenizer)
    return task._transcripts(predictions(task, budget, None, device))


def _windows(utterance: int, duration: float, frame_rate: float) -> list[_Window]:
    if duration <= _WHOLE:
        return [_Window(utterance, 0, duration, slice(None))]
    windows = []
    for middle in range(0, math.ceil(duration), _MIDDLE):
        start = max(middle - _MARGIN, 0)
        kept = slice(round((middle - start) * frame_rate), round((middle - start + _MIDDLE) * frame_rate))
        windows.append(_Window(utterance, start, min(middle + _MIDDLE + _MARGIN, duration), kept))
    return windows
