"""Transcribe, and score transcripts.

A long recording is read and run in overlapping windows, so memory does not grow with it. Each window gives the frames
of its middle, and those are joined before repeats are collapsed.
"""

import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import jiwer
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from evenbatch._support.types import Layout
from evenbatch.tasks import _defaults
from evenbatch.tasks._pretrained import check_trained
from evenbatch.tasks.speech._acoustics import Acoustics
from evenbatch.tasks.speech._corpora import raise_unreadable
from evenbatch.tasks.speech._inputs import Audio, utterances_of
from evenbatch.tasks.speech._silence import with_transcripts
from evenbatch.tasks.speech._spoken import plain
from evenbatch.tasks.speech._utterance import Utterance, audio_key, audio_of, utterances_digest
from evenbatch.tasks.speech._vocabulary import alphabet_of
from evenbatch.training import Task
from evenbatch.training._internal import predictions

_log = logging.getLogger("evenbatch")
_WHOLE = 40  # seconds. Up to this, an utterance is one window.
_MIDDLE, _MARGIN = 24, 2  # seconds


@dataclass(frozen=True, slots=True)
class Word:
    """Times are in seconds. `confidence` is the mean, over its tokens, of each one's highest probability."""

    word: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class Transcript:
    """What was heard in a file. One that could not be read has no text and no words, and `error` says why."""

    text: str
    words: list[Word]
    error: str | None = None


class _Window(NamedTuple):
    utterance: int
    start: float
    stop: float
    kept: slice  # of its frames


class TranscriptionTask(Task):
    """Utterances to transcribe. Its metric is `wer` and `cer`, from 0 to 100, over all of them together.

    `empty` is as in `SpeechTask`.
    """

    model: Any
    layout: Layout = "packed"
    _is_trained = False  # a validation task is made before its model is trained

    def __init__(
        self, utterances: Sequence[Utterance], model: Any, extractor: Any, tokenizer: Any, *, empty: str = "refuse"
    ) -> None:
        self.model, self.utterances = model, with_transcripts(utterances, empty)
        self._acoustics, self._alphabet = Acoustics(model, extractor).prepared(), alphabet_of(model, tokenizer)
        rate = self._acoustics.frame_rate
        self._windows = [
            window for at, one in enumerate(self.utterances) for window in _windows(at, one.duration, rate)
        ]
        self.sizes = np.array([window.stop - window.start for window in self._windows], float)
        self.layout, self.cost = self._acoustics.layout, self._acoustics.cost

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> list[Any]:
        return [self._inputs(index) for index in indices]

    def predict(self, batch: list[Any]) -> list[Any]:
        """The likeliest token of each frame."""
        return [logits.argmax(-1).int().cpu().numpy() for logits in self._logits(batch)]

    def metric(self, results: list[NDArray[np.int32]]) -> dict[str, Any]:
        said, heard = self._compared(results)
        texts = [utterance.text for utterance in self.utterances]
        self._alphabet.report_tags(texts)
        if lacking := Counter(piece for text in texts for piece in self._alphabet.lacking(text)):
            listed = ", ".join(f"{piece!r} ({count:,})" for piece, count in lacking.most_common(30))
            _log.warning("The model cannot write these characters, so their words count as errors: %s.", listed)
        if not any(said):
            raise ValueError("Every transcript is empty, so there is no error rate. Use speech transcribe.")
        rates = {"wer": 100 * jiwer.wer(said, heard), "cer": 100 * jiwer.cer(said, heard)}
        return {**rates, "utterances": len(said), "hours": sum(one.duration for one in self.utterances) / 3600}

    def merit(self, metric: dict[str, Any]) -> float:
        return -metric["wer"]

    def identity(self) -> dict[str, Any]:
        return {"data": utterances_digest(self.utterances)}

    def sample_key(self, index: int) -> Hashable:
        return audio_key(self.utterances[self._windows[index].utterance])

    def _logits(self, inputs: list[Tensor]) -> list[Tensor]:
        if not self._is_trained:
            check_trained(self.model)
            self._is_trained = True
        return self._acoustics.logits(inputs)

    def _inputs(self, index: int) -> Tensor:
        at, start, stop, _ = self._windows[index]
        return self._acoustics.inputs(audio_of(self.utterances[at], self._acoustics.rate, start, stop))

    def _each_utterance(self, results: list[Any]) -> Iterator[list[tuple[_Window, Any]]]:
        for _, parts in groupby(zip(self._windows, results, strict=True), lambda part: part[0].utterance):
            yield list(parts)

    def _compared(self, results: list[NDArray[np.int32]]) -> tuple[list[str], list[str]]:
        """The references and the transcripts, as they are scored."""
        heard = []
        for parts in self._each_utterance(results):
            frames = np.concatenate([best[window.kept] for window, best in parts])
            heard.append(plain(self._alphabet.text(frames[self._alphabet.runs(frames)[0]].tolist())))
        return [self._alphabet.reference(one.text) for one in self.utterances], heard


def scored(task: TranscriptionTask, results: list[NDArray[np.int32]]) -> Iterator[dict[str, Any]]:
    """Each utterance's reference, transcript and errors in words."""
    for one, said, heard in zip(task.utterances, *task._compared(results), strict=True):
        found = jiwer.process_words(said, heard)
        errors = {kind: getattr(found, kind) for kind in ("substitutions", "deletions", "insertions")}
        place = {"audio_filepath": str(one.path), "offset": one.offset, "duration": one.duration, "text": one.text}
        counts = {"words": len(said.split()), "errors": sum(errors.values()), **errors}
        yield {**place, "reference": said, "transcript": heard, **counts}


class _Listening(TranscriptionTask):
    """A window gives its frames' tokens and their probabilities or, if it cannot be read, the reason."""

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> list[Tensor | str]:
        found: list[Tensor | str] = []
        for index in indices:
            try:
                found.append(self._inputs(index))
            except ValueError as error:
                found.append(str(error))
        return found

    def predict(self, batch: list[Tensor | str]) -> list[Any]:
        inputs = [one for one in batch if not isinstance(one, str)]
        best = (logits.float().softmax(-1).max(-1) for logits in (self._logits(inputs) if inputs else []))
        frames = ((tokens.int().cpu().numpy(), chances.cpu().numpy()) for chances, tokens in best)
        return [one if isinstance(one, str) else next(frames) for one in batch]

    def transcripts(self, results: list[Any]) -> Iterator[Transcript]:
        for one, parts in zip(self.utterances, self._each_utterance(results), strict=True):
            error = next((result for _, result in parts if isinstance(result, str)), None)
            yield Transcript("", [], error) if error else self._transcript(parts, one.duration)

    def _transcript(self, parts: list[tuple[_Window, Any]], duration: float) -> Transcript:
        hop = 1 / self._acoustics.frame_rate
        frames, chances = (np.concatenate([result[at][window.kept] for window, result in parts]) for at in (0, 1))
        times = np.concatenate([window.start + np.arange(len(best))[window.kept] * hop for window, (best, _) in parts])
        starts, stops = self._alphabet.runs(frames)
        peaks = [chances[start:stop].max() for start, stop in zip(starts, stops, strict=True)]
        text, words = [], []
        for word, first, last, spaced in self._alphabet.words(frames[starts].tolist()):
            start, end = (min(float(time), duration) for time in (times[starts[first]], times[stops[last] - 1] + hop))
            words.append(Word(word, round(start, 3), round(end, 3), round(float(np.mean(peaks[first : last + 1])), 3)))
            text.append(" " * spaced + word)
        return Transcript("".join(text).strip(), words)


def transcribe(
    files: Sequence[Audio],
    model: Any,
    extractor: Any,
    tokenizer: Any,
    *,
    budget: float = _defaults.SECONDS,
    device: str = "auto",
    channel: int | None = None,
    allow_damage: bool = False,
) -> list[str]:
    """Return each recording's transcript, in order. It does not depend on `budget`, or on the other recordings.

    Args:
        files: Each is a path, an `Utterance`, or a pair of samples and their rate, such as `soundfile.read` returns.
            Samples are an array or a tensor. Of two axes, the shorter is the channels. A dict with `array` and
            `sampling_rate` works too.
        model: A transformers CTC model. It, `extractor` and `tokenizer` are as from `load`.
        channel: The one to read, from 0. By default they are averaged.
        allow_damage: Take parts that cannot be decoded for silence, and do not refuse them.
    """
    utterances = list(utterances_of(files, channel, allow_damage))
    raise_unreadable([utterance for utterance in utterances if isinstance(utterance, str)])
    transcripts = transcripts_of(utterances, (model, extractor, tokenizer), budget, device)
    raise_unreadable([transcript.error for transcript in transcripts if transcript.error])
    return [transcript.text for transcript in transcripts]


def transcribe_words(
    files: Sequence[Audio],
    model: Any,
    extractor: Any,
    tokenizer: Any,
    *,
    budget: float = _defaults.SECONDS,
    device: str = "auto",
    channel: int | None = None,
    allow_damage: bool = False,
) -> list[Transcript]:
    """As `transcribe`, with each word's times. A file that cannot be read raises nothing: look at its `error`."""
    utterances = list(utterances_of(files, channel, allow_damage))
    return transcripts_of(utterances, (model, extractor, tokenizer), budget, device)


def transcripts_of(
    utterances: Sequence[Utterance | str], loaded: tuple[Any, Any, Any], budget: float, device: str
) -> list[Transcript]:
    """A string stands for audio that cannot be read, and is the reason."""
    task = _Listening([item for item in utterances if not isinstance(item, str)], *loaded, empty="silence")
    transcripts = task.transcripts(predictions(task, budget, None, device))
    return [Transcript("", [], item) if isinstance(item, str) else next(transcripts) for item in utterances]


def _windows(utterance: int, duration: float, frame_rate: float) -> list[_Window]:
    if duration <= _WHOLE:
        return [_Window(utterance, 0, duration, slice(None))]
    windows = []
    for middle in range(0, math.ceil(duration), _MIDDLE):
        start = max(middle - _MARGIN, 0)
        kept = slice(round((middle - start) * frame_rate), round((middle - start + _MIDDLE) * frame_rate))
        windows.append(_Window(utterance, start, min(middle + _MIDDLE + _MARGIN, duration), kept))
    return windows
