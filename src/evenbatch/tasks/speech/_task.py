"""Fine-tune a CTC model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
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
from evenbatch.tasks.speech._utterance import Utterance, audio_of, within, without
from evenbatch.tasks.speech._vocabulary import alphabet_of
from evenbatch.training import Task
from evenbatch.training._internal import digest_of, mean_loss

_Batch = tuple[list[Tensor], list[Tensor]]
_SLIVER, _FEW = 0.005, 3  # the share of the text that the vocabulary may lack, and the characters that it always may


class SpeechTask(Task):
    """Utterances to train on. Sizes are seconds, and the loss is CTC's, a label. What is left out is logged.

    Args:
        utterances: As from `read_utterances`. For a mixture, a dict of those.
        model: A transformers CTC model. It, `extractor` and `tokenizer` are as from `load`.
        min_duration: Leave out utterances shorter than this, in seconds.
        max_duration: Leave out those that are longer.
        train_convolutions: Also train the convolutions that read the waveform, which are otherwise frozen.
    """

    model: Any
    layout: Layout = "packed"
    unit = "audio seconds"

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
    ) -> None:
        self.model, self._acoustics, self._tokenizer = model, Acoustics(model, extractor).prepared(), tokenizer
        if not train_convolutions and hasattr(model, "freeze_feature_encoder"):
            model.freeze_feature_encoder()
        named = None
        if isinstance(utterances, Mapping):  # copies, so that one which two sources share can be told apart
            named = {name: list(map(copy, own)) for name, own in utterances.items()}
            utterances = [one for own in named.values() for one in own]
        timely, labels = _labelled(within(utterances, min_duration, max_duration), alphabet_of(model, tokenizer))
        # CTC needs a frame for each label, and a blank between two that are the same. With fewer, its loss is infinite.
        needed = [len(ids) + np.count_nonzero(ids[1:] == ids[:-1]) for ids in labels]
        crowded = (self._acoustics.frames(np.array([one.duration for one in timely], float)) < needed).tolist()
        self.utterances = without(timely, crowded, "whose transcript is too long for the audio")
        self._labels = [ids for ids, left_out in zip(labels, crowded, strict=True) if not left_out]
        if not any(map(len, self._labels)):
            raise ValueError("No utterance with a transcript is left. Check the durations and the model's characters.")
        self.sizes = np.array([one.duration for one in self.utterances])
        if named is not None:
            kept = set(map(id, self.utterances))
            self.sources = {name: sum(id(one) in kept for one in own) for name, own in named.items()}
        self.layout, self.cost = self._acoustics.layout, self._acoustics.cost

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> _Batch:
        inputs = [self._acoustics.inputs(audio_of(self.utterances[index], self._acoustics.rate)) for index in indices]
        return inputs, [torch.from_numpy(self._labels[index]).long() for index in indices]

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
        data = digest_of(
            (one.path.name, one.offset, one.text, *([] if one._channel is None else [one._channel]))
            for one in self.utterances
        )
        return {"data": data, "model": short_name(self.model)}

    def export(self, folder: Path) -> None:
        for part in (self.model, self._acoustics.extractor, self._tokenizer):
            part.save_pretrained(folder)

    def _losses(self, batch: _Batch) -> Tensor:
        logits, labels = self._acoustics.logits(batch[0]), batch[1]
        scores = torch.nn.utils.rnn.pad_sequence(logits).float().log_softmax(-1)
        frames, counts = (torch.tensor([len(row) for row in rows]) for rows in (logits, labels))
        blank = self._tokenizer.pad_token_id
        # Resampling may leave one frame fewer than was counted on, and so an infinite loss.
        return ctc_loss(scores, torch.cat(labels), frames, counts, blank, reduction="none", zero_infinity=True)


def _labelled(utterances: list[Utterance], alphabet: Alphabet) -> tuple[list[Utterance], list[NDArray[np.int32]]]:
    """Refuse text that the vocabulary cannot spell, which would teach the model that speech is silence."""
    lacking = [alphabet.lacking(one.text) for one in utterances]
    lengths = [len("".join(one.text.split())) for one in utterances]
    if (lost := sum(map(len, lacking))) > max(_FEW, _SLIVER * sum(lengths)):
        commonest = " ".join(letter for letter, _ in Counter("".join(lacking)).most_common(12))
        raise ValueError(
            f"The model's vocabulary lacks {lost / sum(lengths):.1%} of the transcripts' characters, such as "
            f"{commonest}. Pass --vocabulary extend to add them, or --vocabulary new to replace it. In Python, pass "
            "vocabulary and texts to load."
        )
    alphabet.report([one.text for one in utterances], "They are left out of the transcripts")
    labels = [np.array(alphabet.labels(one.text), np.int32) for one in utterances]
    unspelt = [
        2 * len(letters) > length or (length > 0 and not len(ids))
        for letters, length, ids in zip(lacking, lengths, labels, strict=True)
    ]
    kept = without(utterances, unspelt, "whose transcript is mostly characters that the model lacks")
    return kept, [ids for ids, left_out in zip(labels, unspelt, strict=True) if not left_out]
