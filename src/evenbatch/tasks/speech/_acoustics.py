"""Run a CTC model on a batch, so that no utterance depends on another.

Padding changes wav2vec2's output even under an attention mask, because its first convolution is normalised over time.
So for its family nothing is padded: the convolutions run on each utterance at its own length, and the transformer on
all of them as one flat row. The conformers' encoders do honour a mask, so they take a padded batch. Any other model
runs one utterance at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from evenbatch._support.modes import evaluating, without_gradients
from evenbatch._support.private_transformers import frames_after_convolutions, frames_after_subsampling, spec_augmented
from evenbatch._support.types import Layout
from evenbatch.planning import Cost
from evenbatch.tasks.speech._convolutions import features_of, positions_of
from evenbatch.tensors._internal import ATTENTION, FlatRow, register_attention
from evenbatch.training._internal import known_cost

_FLAT = ("wav2vec2", "hubert")  # the families whose encoders `_flat` follows
_PARAKEET, _BERT = "parakeet_ctc", "wav2vec2-bert"
_SHORTEST = 0.05  # seconds. Less is filled up with silence, as the convolutions would refuse it.


@dataclass(eq=False)
class Acoustics:
    """From samples of audio to each frame's logits."""

    model: Any
    extractor: Any

    def __post_init__(self) -> None:
        self.rate: int = self.extractor.sampling_rate
        self._family, self._takes_waveform = self.model.config.model_type, self.model.main_input_name == "input_values"
        self._is_flat = self._family in _FLAT and not getattr(self.model.config, "add_adapter", False)
        self.layout: Layout = "padded" if self._family in (_PARAKEET, _BERT) else "packed"

    def prepared(self) -> "Acoustics":
        """Give the model the attention that a flat row needs."""
        if self._is_flat:
            register_attention()
            self.model.set_attn_implementation(ATTENTION)
        return self

    def inputs(self, samples: NDArray[np.float32]) -> Tensor:
        samples = np.pad(samples, (0, max(0, round(_SHORTEST * self.rate) - len(samples))))
        features = self.extractor(samples, sampling_rate=self.rate, return_tensors="pt")
        values, mask = features[self.model.main_input_name].float(), features.get("attention_mask")
        padded = mask is not None and mask.shape == values.shape[:2]  # some extractors pad even one utterance
        return values[:, : int(mask.sum())] if padded else values

    def frames(self, seconds: NDArray[np.float64]) -> NDArray[np.int64]:
        """Exact for the families above and any that takes the waveform. For others it is scaled from silence."""
        samples = torch.as_tensor(np.maximum(seconds, _SHORTEST) * self.rate).round().long()
        if self._takes_waveform:
            return frames_after_convolutions(self.model, samples).numpy()
        if self._family == _PARAKEET:
            return frames_after_subsampling(self.model, samples // self.extractor.hop_length).long().numpy()
        if self._family == _BERT:  # its extractor's windows are 400 samples long, and 160 apart
            stacked = (1 + (samples - 400) // 160) // self.extractor.stride
            return frames_after_convolutions(self.model, stacked).numpy()
        short, long = self._frames_in_silence
        return np.maximum(short + (seconds - 1) * (long - short) / 8, 1).astype(np.int64)

    @cached_property
    def frame_rate(self) -> float:
        return float(np.diff(self.frames(np.array([1.0, 1001.0])))[0]) / 1000

    @property
    def cost(self) -> Cost | None:
        return known_cost(getattr(self.model.config, "encoder_config", self.model), self.frame_rate)

    @cached_property
    def _frames_in_silence(self) -> list[int]:
        with without_gradients(), evaluating(self.model):
            silences = (np.zeros(seconds * self.rate, np.float32) for seconds in (1, 9))
            return [len(self._alone(self.inputs(silence).to(self.model.device))) for silence in silences]

    def logits(self, inputs: list[Tensor]) -> list[Tensor]:
        """For each utterance, (frames, vocabulary)."""
        if self.layout == "padded":
            return self._parakeet(inputs) if self._family == _PARAKEET else self._bert(inputs)
        with parametrize.cached():  # the positional convolution would normalise its weight for each utterance
            return self._flat(inputs) if self._is_flat else [self._alone(one) for one in inputs]

    def _parakeet(self, inputs: list[Tensor]) -> list[Tensor]:
        features, mask = _padded(inputs)
        with _stored_statistics(self.model):
            logits = self.model(features, attention_mask=mask).logits
        frames = frames_after_subsampling(self.model, mask.sum(1)).tolist()
        return [row[:count] for row, count in zip(logits, frames, strict=True)]

    def _bert(self, inputs: list[Tensor]) -> list[Tensor]:
        base = self.model.base_model
        rows = [self._masked(base.feature_projection(one)[0]) for one in inputs]
        hidden, mask = _padded(rows)
        hidden = base.encoder(hidden, attention_mask=mask).last_hidden_state
        if base.intermediate_ffn is not None:
            hidden = hidden + base.intermediate_ffn(hidden) / 2
        rows = [row[None, : one.shape[1]] for row, one in zip(hidden, inputs, strict=True)]
        if base.adapter is not None:  # whose convolutions would read the padding
            rows = [base.adapter(row) for row in rows]
        return self._scored(torch.cat(rows, dim=1), [row.shape[1] for row in rows])

    def _masked(self, row: Tensor) -> Tensor:
        """SpecAugment, which refuses a row that is shorter than a mask."""
        fits = row.shape[1] >= self.model.config.mask_time_length
        return spec_augmented(self.model, row) if fits else row

    def _scored(self, row: Tensor, lengths: list[int]) -> list[Tensor]:
        return list(self.model.lm_head(self.model.dropout(row))[0].split(lengths))

    def _alone(self, inputs: Tensor) -> Tensor:
        base, config = self.model.base_model, self.model.config
        span = getattr(config, "mask_time_length", 0) + 2
        frames = frames_after_convolutions(self.model, inputs.shape[1]) if self._takes_waveform else inputs.shape[1]
        training, base.training = base.training, base.training and bool(frames >= span)  # masking refuses fewer frames
        try:
            return self.model(inputs).logits[0]
        finally:
            base.training = training

    def _flat(self, waveforms: list[Tensor]) -> list[Tensor]:
        base, config, rows = self.model.base_model, self.model.config, []
        encoder = base.encoder
        for features in features_of(base.feature_extractor, waveforms):
            projected = base.feature_projection(features)
            rows.append(self._masked(projected[0] if isinstance(projected, tuple) else projected))
        lengths = [row.shape[1] for row in rows]
        row = torch.cat(rows, dim=1) + torch.cat(positions_of(encoder.pos_conv_embed, rows), dim=1)
        flat_row = FlatRow.of_lengths(lengths)

        row = encoder.dropout(row if config.do_stable_layer_norm else encoder.layer_norm(row))
        for layer in encoder.layers:
            if not (encoder.training and torch.rand(()) < config.layerdrop):
                row = layer(row, attention_mask=None, flat_row=flat_row)
        return self._scored(encoder.layer_norm(row) if config.do_stable_layer_norm else row, lengths)


def _padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Rows of shape (1, frames, width) as one batch, and its mask."""
    mask = pad_sequence([row.new_ones(row.shape[1], dtype=torch.long) for row in rows], batch_first=True)
    return pad_sequence([row[0] for row in rows], batch_first=True), mask


@contextmanager
def _stored_statistics(model: nn.Module) -> Iterator[None]:
    """Batch norm uses the statistics that it was saved with. A batch's own would tie its utterances together."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d) and module.training]
    for norm in norms:
        norm.eval()
    try:
        yield
    finally:
        for norm in norms:
            norm.train()
