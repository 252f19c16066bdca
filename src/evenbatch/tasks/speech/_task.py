"""Fine-tune a CTC model."""

import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import ctc_loss

from evenbatch._support.types import Layout
from evenbatch.tasks._pretrained import short_name
from evenbatch.tasks.speech._acoustics import Acoustics
from evenbatch.tasks.speech._alphabet import Alphabet
from evenbatch.tasks.speech._augmentation import Augmentation, at_speed
from evenbatch.tasks.speech._silence import with_transcripts
from evenbatch.tasks.speech._utterance import Utterance, audio_key, audio_of, named, utterances_digest, within, without
from evenbatch.tasks.speech._vocabulary import alphabet_of
from evenbatch.training import Task
from evenbatch.training._internal import digest_of, mean_loss

_log = logging.getLogger("evenbatch")
_Batch = tuple[list[Tensor], list[Tensor]]
_SKIP = "--skip-unusable to leave those utterances out. In Python, that is skip_unusable=True"


class SpeechTask(Task):
    """Utterances to train on. Sizes are seconds, and the loss is CTC's, a label. What is left out is logged.

    Args:
        utterances: As from `read_utterances`. For a mixture, a dict of those.
        model: A transformers CTC model. It, `extractor` and `tokenizer` are as from `load`.
        min_duration: Leave out utterances shorter than this, in seconds.
        max_duration: Leave out those that are longer.
        train_convolutions: Also train the convolutions that read the waveform, which are otherwise frozen.
        empty: What becomes of an utterance with sound and no transcript: "refuse", "silence" or "skip".
        skip_unusable: Leave out, and do not refuse, utterances that the model cannot spell or has too few frames for.
        augmentation: Changes of speed, and noise. Each speed of an utterance is a sample, with a size of its own.
    """

    model: Any
    layout: Layout = "packed"
    unit = "audio seconds"
    _spelt_in_full = True

    def __init__(
        self,
        utterances: Sequence[Utterance] | Mapping[str, Sequence[Utterance]],
        model: Any,
        extractor: Any,
        tokenizer: Any,
        *,
        min_duration: float | None = None,
        max_duration: float | None = None,
        train_convolutions: bool = False,
        empty: str = "refuse",
        skip_unusable: bool = False,
        augmentation: Augmentation | None = None,
    ) -> None:
        self._augmentation = augmentation or Augmentation()
        self._augmentation_identity = self._augmentation._identity()  # which opens the noise, before any work
        self.model, self._acoustics, self._tokenizer = model, Acoustics(model, extractor).prepared(), tokenizer
        if not train_convolutions and hasattr(model, "freeze_feature_encoder"):
            model.freeze_feature_encoder()
        sources = None
        if isinstance(utterances, Mapping):  # copies, so that one which two sources share can be told apart
            sources = {name: list(map(copy, source)) for name, source in utterances.items()}
            utterances = [utterance for source in sources.values() for utterance in source]
        alphabet = alphabet_of(model, tokenizer)
        transcribed = with_transcripts(within(utterances, min_duration, max_duration), empty)
        spelt = self._spellable(transcribed, alphabet, skip_unusable)
        alphabet.report_tags([utterance.text for utterance in spelt])
        labels = [np.array(alphabet.labels(utterance.text), np.int32) for utterance in spelt]
        # CTC needs a frame for each label, and a blank between two that are the same. With fewer, its loss is infinite.
        needed = [len(ids) + np.count_nonzero(ids[1:] == ids[:-1]) for ids in labels]
        durations = np.array([utterance.duration for utterance in spelt], float)
        crowded = (self._acoustics.frames(durations) < needed).tolist()
        if any(crowded) and not skip_unusable:
            raise ValueError(
                f"{sum(crowded):,} of {len(spelt):,} utterances have more labels than the model has frames for. The "
                f"first is {named(spelt[crowded.index(True)])}. Check their transcripts and times, or pass {_SKIP}."
            )
        self.utterances = without(spelt, crowded, "whose transcript is too long for the audio")
        self._labels = [ids for ids, left_out in zip(labels, crowded, strict=True) if not left_out]
        if not any(map(len, self._labels)):
            raise ValueError("No utterance with a transcript is left. Check the durations and the model's characters.")
        usable = ~np.array(crowded)
        self._speeds = self._speeds_that_fit(durations[usable], np.array(needed)[usable])
        self.sizes = (durations[usable, None] / self._speeds).ravel()
        self._copies = self._speeds.shape[1]
        if sources is not None:
            kept = set(map(id, self.utterances))
            self.sources = {
                name: self._copies * sum(id(utterance) in kept for utterance in source)
                for name, source in sources.items()
            }
        self.layout, self.cost = self._acoustics.layout, self._acoustics.cost

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> _Batch:
        inputs = [self._acoustics.inputs(self._audio(index, rng)) for index in indices]
        return inputs, [torch.from_numpy(self._labels[index // self._copies]).long() for index in indices]

    def loss(self, batch: _Batch) -> tuple[Tensor, int]:
        losses, counts = self._losses(batch), [max(len(labels), 1) for labels in batch[1]]  # silence is one target
        if self.sources:
            self.sample_losses = torch.stack([losses.detach(), losses.new_tensor(counts)], dim=1)
        return losses.sum(), sum(counts)

    def predict(self, batch: _Batch) -> list[tuple[float, int]]:
        """Each utterance's loss, and its count of targets."""
        return list(zip(self._losses(batch).tolist(), (max(len(labels), 1) for labels in batch[1]), strict=True))

    def metric(self, results: list[tuple[float, int]]) -> dict[str, Any]:
        return mean_loss(results)

    def identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"data": utterances_digest(self.utterances), "model": short_name(self.model)}
        if self._augmentation_identity:  # a stored run with no entry for it would take any
            data = digest_of([identity["data"], self._augmentation_identity])
            identity = {"augmentation": self._augmentation_identity, **identity, "data": data}
        return identity | {"spelt in full": self._spelt_in_full, "augmentation": self._augmentation_identity}

    def sample_key(self, index: int) -> Hashable:
        return audio_key(self.utterances[index // self._copies])

    def export(self, folder: Path) -> None:
        for part in (self.model, self._acoustics.extractor, self._tokenizer):
            part.save_pretrained(folder)

    def _speeds_that_fit(self, durations: NDArray[np.float64], frames: NDArray[np.int64]) -> NDArray[np.float64]:
        """(utterances, speeds). An utterance keeps its own speed where another would leave too few `frames`."""
        speeds = self._augmentation.speeds
        fits = np.column_stack([self._acoustics.frames(durations / speed) >= frames for speed in speeds])
        if not fits.all():
            _log.info("%d samples keep their own speed, as a higher one leaves too few frames.", (~fits).sum())
        return np.where(fits, speeds, 1.0)

    def _audio(self, index: int, rng: np.random.Generator | None) -> NDArray[np.float32]:
        rate = self._acoustics.rate
        samples = at_speed(audio_of(self.utterances[index // self._copies], rate), float(self._speeds.flat[index]))
        return samples if rng is None else self._augmentation._with_noise(samples, rate, rng)

    def _losses(self, batch: _Batch) -> Tensor:
        logits, labels = self._acoustics.logits(batch[0]), batch[1]
        scores = torch.nn.utils.rnn.pad_sequence(logits).float().log_softmax(-1)
        frames, counts = (torch.tensor([len(row) for row in rows]) for rows in (logits, labels))
        blank = self._tokenizer.pad_token_id
        # Resampling may leave one frame fewer than was counted on, and so an infinite loss.
        return ctc_loss(scores, torch.cat(labels), frames, counts, blank, reduction="none", zero_infinity=True)

    def _spellable(self, utterances: list[Utterance], alphabet: Alphabet, skip: bool) -> list[Utterance]:
        """Text that the vocabulary cannot spell would teach the model that speech is silence."""
        lacking = [alphabet.lacking(utterance.text) for utterance in utterances]
        unspelt = list(map(bool, lacking))
        if any(unspelt) and not skip:
            commonest = " ".join(piece for piece, _ in Counter(chain.from_iterable(lacking)).most_common(12))
            raise ValueError(
                f"{sum(unspelt):,} of {len(utterances):,} transcripts have characters that the model lacks, such as "
                f"{commonest}. The first is {named(utterances[unspelt.index(True)])}. Write them as they are spoken. "
                "Or pass --vocabulary extend to add them, or --vocabulary new to replace the vocabulary, which in "
                f"Python are vocabulary and texts of load. Or pass {_SKIP}."
            )
        return without(utterances, unspelt, "with characters that the model lacks")


class StoredRunTask(SpeechTask):
    """For a stored run whose identity lacks "spelt in full". It resumes only on the utterances that it began with."""

    _spelt_in_full = False

    def _spellable(self, utterances: list[Utterance], alphabet: Alphabet, skip: bool) -> list[Utterance]:
        def is_mostly_lacking(text: str) -> bool:
            length = len("".join(text.split()))
            return 2 * len(alphabet.lacking(text)) > length or (length > 0 and not any(map(str.isalnum, text)))

        unspelt = [is_mostly_lacking(utterance.text) for utterance in utterances]
        return without(utterances, unspelt, "whose transcript is mostly characters that the model lacks")
