"""Random windows of a token stream, for loops that ignore documents."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from evenbatch._support.checks import whole


def get_batch(
    dataset: ArrayLike,
    batch_size: int,
    context_length: int,
    device: str | torch.device,
    generator: torch.Generator | np.random.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Return windows that start uniformly at random, and their next tokens: int64, (batch_size, context_length) each.

    Only the windows are read, in one gather, so `dataset` may be a memory map of any size. With no `generator`, the
    starts come from PyTorch's global one.
    """
    tokens, count = np.asarray(dataset), whole("batch_size", batch_size, least=1)
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise ValueError(f"dataset holds {tokens.dtype} in shape {tokens.shape}. Pass one row of integer tokens.")
    places = len(tokens) - whole("context_length", context_length, least=1)
    if places < 1:
        raise ValueError(f"dataset has {len(tokens)} tokens. Pass a context_length below that, not {context_length}.")
    if isinstance(generator, np.random.Generator):
        starts = generator.integers(places, size=count)
    else:
        where = "cpu" if generator is None else generator.device
        starts = torch.randint(places, (count,), generator=generator, device=where).cpu().numpy()
    windows = np.lib.stride_tricks.as_strided(tokens, (places, context_length + 1), tokens.strides * 2)[starts]
    inputs, targets = (torch.from_numpy(part.astype(np.int64)).to(device) for part in (windows[:, :-1], windows[:, 1:]))
    return inputs, targets
