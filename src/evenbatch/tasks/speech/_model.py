"""Load a CTC model, and run it so that no utterance depends on another.

Padding changes wav2vec2's output even under an attention mask, because its first convolution is normalised over time.
So nothing is padded here. The convolutions run on each utterance at its own length, and the transformer on all of them
as one flat row.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import parametrize

from evenbatch._support.types import Source
from evenbatch.tasks import _pretrained
from evenbatch.tasks._weights import seeded
from evenbatch.tasks.speech._alphabet import tokenizer_for
from evenbatch.tasks.speech._convolutions import features_of
from evenbatch.tensors._internal import ATTENTION, register_attention

_FLAT = ("wav2vec2", "hubert")  # the families whose encoders `_flat` follows
_SHORTEST = 0.05  # seconds. Less is filled up with silence, as the convolutions would refuse it.


def load(model: Source, *, texts: Iterable[str] | None = None, seed: int = 0) -> tuple[Any, Any, Any]:
    """Return a transformers CTC model, its feature extractor and its tokenizer.

    Args:
        model: A hub name, a folder or a finished run.
        texts: The training transcripts. A checkpoint with no CTC head, or no tokenizer, gets its vocabulary from them.
        seed: Initialises new weights.
    """
    config = _pretrained.load(transformers.AutoConfig, model)
    config.vocab_size = getattr(config, "vocab_size", None) or 1  # a checkpoint with no head may not say
    network, missing = _pretrained.load_model(transformers.AutoModelForCTC, model, seed, config=config)
    folder = _pretrained.local_folder(model)
    if folder and not any(folder.glob("*processor_config.json")) and network.main_input_name == "input_values":
        extractor = transformers.Wav2Vec2FeatureExtractor()
    else:
        extractor = _pretrained.load(transformers.AutoFeatureExtractor, model)
    tokenizer = None if any("_head." in name for name in missing) else _pretrained.load_tokenizer(model)

    with seeded(seed):
        if "masked_spec_embed" in missing:  # transformers leaves it as whatever the memory held
            nn.init.uniform_(network.base_model.masked_spec_embed)
        if tokenizer is None:
            if texts is None or not hasattr(network, "lm_head"):
                raise ValueError(f"{model} has no CTC head or no vocabulary. Fine-tune it first, with speech train.")
            tokenizer = tokenizer_for(texts)
            network.lm_head = nn.Linear(network.lm_head.in_features, len(tokenizer))
            ids = {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": None, "eos_token_id": None}
            network.config.update({"vocab_size": len(tokenizer), **ids})
    return network, extractor, tokenizer


@dataclass(eq=False)
class Acoustics:
    """From samples of audio to each frame's logits."""

    model: Any
    extractor: Any

    def __post_init__(self) -> None:
        self.rate: int = self.extractor.sampling_rate
        config = self.model.config
        self._is_flat = config.model_type in _FLAT and not getattr(config, "add_adapter", False)
        if self._is_flat:
            register_attention()
            self.model.set_attn_implementation(ATTENTION)

    def inputs(self, samples: NDArray[np.float32]) -> Tensor:
        samples = np.pad(samples, (0, max(0, round(_SHORTEST * self.rate) - len(samples))))
        features = self.extractor(samples, sampling_rate=self.rate, return_tensors="pt")
        return features[self.model.main_input_name].float()

    def frames(self, seconds: NDArray[np.float64]) -> NDArray[np.int64]:
        """Exact for a model that takes the waveform. For others it is scaled from one second of silence."""
        if self.model.main_input_name != "input_values":
            return (seconds * self._frames_in_silence[0]).astype(np.int64)
        samples = torch.as_tensor(np.maximum(seconds, _SHORTEST) * self.rate).round().long()
        return self.model._get_feat_extract_output_lengths(samples).numpy()

    @property
    def frame_rate(self) -> float:
        if self.model.main_input_name != "input_values":
            return (self._frames_in_silence[1] - self._frames_in_silence[0]) / 4
        return float(np.diff(self.frames(np.array([1.0, 1001.0])))[0]) / 1000

    @cached_property
    def _frames_in_silence(self) -> list[int]:
        with torch.no_grad():
            inputs = [
                self.inputs(np.zeros(seconds * self.rate, np.float32)).to(self.model.device) for seconds in (1, 5)
            ]
            return [len(logits) for logits in self.logits(inputs)]

    def logits(self, inputs: list[Tensor]) -> list[Tensor]:
        """For each utterance, (frames, vocabulary)."""
        with parametrize.cached():  # the positional convolution would normalise its weight for each utterance
            return self._flat(inputs) if self._is_flat else [self._alone(one) for one in inputs]

    def _alone(self, inputs: Tensor) -> Tensor:
        base, config = self.model.base_model, self.model.config
        span = getattr(config, "mask_time_length", 0) + 2
        waveform = self.model.main_input_name == "input_values"
        frames = self.model._get_feat_extract_output_lengths(inputs.shape[1]) if waveform else inputs.shape[1]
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
            row = projected[0] if isinstance(projected, tuple) else projected
            if row.shape[1] >= config.mask_time_length:
                row = base._mask_hidden_states(row)
            rows.append(row + encoder.pos_conv_embed(row))
        lengths, row = [row.shape[1] for row in rows], torch.cat(rows, dim=1)
        bounds = {
            "sample_lengths": lengths,
            "cu_seq_lens_q": torch.tensor([0, *accumulate(lengths)], device=row.device),
        }

        row = encoder.dropout(row if config.do_stable_layer_norm else encoder.layer_norm(row))
        for layer in encoder.layers:
            if not (encoder.training and torch.rand(()) < config.layerdrop):
                row = layer(row, attention_mask=None, **bounds)
        row = encoder.layer_norm(row) if config.do_stable_layer_norm else row
        return list(self.model.lm_head(self.model.dropout(row))[0].split(lengths))
