"""wav2vec2's convolutions, made faster on a CPU where no gradient is needed.

The first layer's output is a hundred times the waveform's size, so the usual way waits on memory. Here the layers are
matrix products over a second of audio at a time, which stays in cache. The normalisation over time would seem to forbid
that, but its mean and variance follow from those of the waveform's patches, and are folded into the first layer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_FRAMES = 50


def features_of(encoder: Any, waveforms: list[Tensor]) -> list[Tensor]:
    """For each waveform of shape (1, samples), the encoder's output as (1, frames, channels)."""
    learning = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in encoder.parameters())
    if learning or waveforms[0].device.type != "cpu":
        return [encoder(waveform).transpose(1, 2) for waveform in waveforms]
    layers = list(encoder.conv_layers)
    later = [(layer.conv.weight.transpose(1, 2).flatten(1), layer.conv.bias) for layer in layers[1:]]
    return [_in_pieces(layers, [_first(layers[0], waveform[0]), *later], waveform[0])[None] for waveform in waveforms]


def _first(layer: Any, samples: Tensor) -> tuple[Tensor, Tensor | None]:
    """The first layer's weight and bias for these samples."""
    conv, norm = layer.conv, getattr(layer, "layer_norm", None)
    if not isinstance(norm, nn.GroupNorm):
        return conv.weight[:, 0], conv.bias
    patches, weight = samples.double().unfold(0, conv.kernel_size[0], conv.stride[0]), conv.weight[:, 0].double()
    variance = (weight @ patches.T.cov(correction=0) * weight).sum(1)
    weight = weight * (norm.weight / (variance + norm.eps).sqrt())[:, None]
    return weight.to(samples.dtype), (norm.bias - weight @ patches.mean(0)).to(samples.dtype)


def _in_pieces(layers: list[Any], weights: list[tuple[Tensor, Any]], samples: Tensor) -> Tensor:
    seen = hop = 1  # the samples under one frame, and between two
    for layer in layers:
        seen, hop = seen + (layer.conv.kernel_size[0] - 1) * hop, hop * layer.conv.stride[0]
    pieces = []
    for start in range(0, len(samples) - seen + 1, hop * _FRAMES):
        rows = samples[start : start + hop * (_FRAMES - 1) + seen, None]
        for layer, (weight, bias) in zip(layers, weights, strict=True):
            patches = rows.unfold(0, layer.conv.kernel_size[0], layer.conv.stride[0]).transpose(1, 2).flatten(1)
            rows, norm = linear(patches, weight, bias), getattr(layer, "layer_norm", None)
            rows = layer.activation(norm(rows) if isinstance(norm, nn.LayerNorm) else rows)
        pieces.append(rows)
    return torch.cat(pieces)
