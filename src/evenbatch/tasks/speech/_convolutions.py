"""wav2vec2's convolutions, made faster on a CPU where no gradient is needed.

The first layer's output is a hundred times the waveform's size, so the usual way waits on memory. Here the layers are
matrix products over a second of audio at a time, which stays in cache. The normalisation over time would seem to forbid
that, but its mean and variance follow from those of the waveform's patches, and are folded into the first layer.
Those products run near the processor's peak, so the rest of the gain is from needing fewer of them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

_FRAMES = 50
_Product = Callable[[Tensor], Tensor]  # a convolution, from (frames, channels) to (frames, channels)


def features_of(encoder: Any, waveforms: list[Tensor]) -> list[Tensor]:
    """For each waveform of shape (1, samples), the encoder's output as (1, frames, channels)."""
    learning = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in encoder.parameters())
    if learning or not _suits(waveforms[0]):
        return [encoder(waveform).transpose(1, 2) for waveform in waveforms]
    layers = list(encoder.conv_layers)
    later = [_product(layer.conv) for layer in layers[1:]]
    return [_in_pieces(layers, [_first(layers[0], waveform[0]), *later], waveform[0])[None] for waveform in waveforms]


def positions_of(embedding: Any, rows: list[Tensor]) -> list[Tensor]:
    """The positional convolution of each row of shape (1, frames, channels).

    Its kernel is 128 frames wide, so it is cheaper as a product of spectra. The rows are joined, with zeros between.
    """
    conv = embedding.conv
    plain = isinstance(conv, nn.Conv1d) and getattr(embedding, "batch_norm", None) is None
    if torch.is_grad_enabled() or not plain or not _suits(rows[0]):
        return [embedding(row) for row in rows]
    width, groups, gap = conv.kernel_size[0], conv.groups, conv.padding[0]
    joined = torch.cat([pad(row[0], (0, 0, gap, 0)) for row in rows])
    blocks = pad(joined, (0, 0, 0, -len(joined) % width + width)).unfold(0, 2 * width, width)
    heard = torch.fft.rfft(blocks).unflatten(1, (groups, -1)).permute(3, 1, 2, 0)  # frequency, group, channel, block
    angles = torch.outer(torch.arange(width + 1.0, dtype=torch.double), torch.arange(width) * 1.0) * math.pi / width
    taps, parts = conv.weight.flatten(0, 1).T, torch.cat([heard.real, heard.imag], dim=-1)
    # The kernel's spectrum comes from a product, as an FFT's would need to be transposed, which takes longer.
    (cos_real, cos_imag), (sin_real, sin_imag) = (
        ((wave.float() @ taps).view(width + 1, groups, -1, heard.shape[2]) @ parts).chunk(2, dim=-1)
        for wave in (angles.cos(), angles.sin())
    )
    spectra = torch.complex(cos_real - sin_imag, cos_imag + sin_real).flatten(1, 2).permute(2, 1, 0)
    out = embedding.activation(torch.fft.irfft(spectra)[..., :width].transpose(1, 2).flatten(0, 1) + conv.bias)
    return list(out[None, : len(joined)].split([size for row in rows for size in (row.shape[1], gap)], dim=1)[::2])


def _suits(values: Tensor) -> bool:
    return values.device.type == "cpu" and values.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _first(layer: Any, samples: Tensor) -> _Product:
    """The first layer for these samples."""
    conv, norm = layer.conv, getattr(layer, "layer_norm", None)
    if not isinstance(norm, nn.GroupNorm):
        return _product(conv)
    patches, weight = samples.double().unfold(0, conv.kernel_size[0], conv.stride[0]), conv.weight[:, 0].double()
    variance = (weight @ patches.T.cov(correction=0) * weight).sum(1)
    weight = weight * (norm.weight / (variance + norm.eps).sqrt())[:, None]
    bias = norm.bias - weight @ patches.mean(0)
    return partial(_over_patches, conv, weight.T.contiguous().to(samples.dtype), bias.to(samples.dtype))


def _product(conv: Any) -> _Product:
    taps = conv.weight.permute(2, 1, 0).contiguous()
    usual = partial(_over_patches, conv, taps.flatten(0, 1), conv.bias)
    if (conv.kernel_size, conv.stride) != ((3,), (2,)):
        return usual
    return partial(_in_pairs, usual, (taps[0] + taps[2], taps[:2].flatten(0, 1), taps[[2, 1]].flatten(0, 1)), conv.bias)


def _over_patches(conv: Any, weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return linear(rows.unfold(0, conv.kernel_size[0], conv.stride[0]).transpose(1, 2).flatten(1), weight.T, bias)


def _in_pairs(usual: _Product, weights: tuple[Tensor, ...], bias: Tensor | None, rows: Tensor) -> Tensor:
    """Three taps at a stride of two, with five products for two outputs in place of six (Winograd's F(2, 2)).

    With taps A, B and C, inputs a to e give aA + bB + cC and cA + dB + eC. Both are had from c(A + C), by adding
    (a - c)A + bB to one, and dB + (e - c)C to the other. `rows` is overwritten.
    """
    count = (len(rows) - 1) // 2
    pairs, width = count // 2, rows.shape[1]
    outer, first, second = weights
    out = rows.new_empty(count, outer.shape[1])
    if count % 2:
        out[-1:] = usual(rows[4 * pairs : 4 * pairs + 3])
    a, c, e = (rows[start::4][:pairs] for start in (0, 2, 4))
    shared, fours = linear(c, outer.T, bias), rows[: 4 * pairs].view(pairs, 4 * width)
    a_less_c = a - c
    torch.sub(e, c, out=c)
    a.copy_(a_less_c)
    torch.addmm(shared, fours[:, : 2 * width], first, out=out[0::2][:pairs])
    torch.addmm(shared, fours[:, 2 * width :], second, out=out[1::2][:pairs])
    return out


def _in_pieces(layers: list[Any], products: list[_Product], samples: Tensor) -> Tensor:
    seen = hop = 1  # the samples under one frame, and between two
    for layer in layers:
        seen, hop = seen + (layer.conv.kernel_size[0] - 1) * hop, hop * layer.conv.stride[0]
    pieces = []
    for start in range(0, len(samples) - seen + 1, hop * _FRAMES):
        rows = samples[start : start + hop * (_FRAMES - 1) + seen, None]
        for layer, product in zip(layers, products, strict=True):
            rows, norm = product(rows), getattr(layer, "layer_norm", None)
            rows = layer.activation(norm(rows) if isinstance(norm, nn.LayerNorm) else rows)
        pieces.append(rows)
    return torch.cat(pieces)
