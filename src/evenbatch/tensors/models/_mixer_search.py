"""Find by trial the layers that mix a flat row's samples.

Every module of the language model is watched in one call. A module is a mixer if it raises on the row, or if a
gradient crosses from one sample to another in it. It is then run apart, so the modules around it are judged on their
own account, and only the innermost is marked.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evenbatch.tensors._row import FlatRow, in_progress
from evenbatch.tensors.models._mixers import hidden_among, run_apart, wrap_forward


@contextmanager
def finding_mixers(language_model: nn.Module) -> Iterator[list[type]]:
    """Yield a list that gains the mixers' classes in a flat call. That call's embeddings must want gradients."""
    mixers: list[type] = []
    with ExitStack() as undo:
        for module in language_model.modules():
            if not isinstance(module, PreTrainedModel | nn.Linear | nn.Embedding | nn.ModuleList | nn.ModuleDict):
                wrap_forward(module, partial(_watch, module, mixers), undo)
        yield mixers


def _watch(module: nn.Module, mixers: list[type], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    row, hidden = in_progress.row, hidden_among(args, kwargs)
    if row is None or hidden is None or hidden.shape[:2] != (1, row.tokens) or not hidden.requires_grad:
        return forward(*args, **kwargs)
    if type(module) not in mixers:
        with suppress(Exception):  # a layer may fail in any way on a row that it was not written for
            watched = hidden.clone()
            given = watched.clone()  # the layer may write into it
            output = forward(
                *(given if value is hidden else value for value in args),
                **{name: given if value is hidden else value for name, value in kwargs.items()},
            )
            if not _crosses_samples(output, watched, row):
                return output
    output = run_apart(module, forward, row, False, args, kwargs)
    if type(module) not in mixers:
        mixers.append(type(module))
    return output


def _crosses_samples(output: Any, hidden: Tensor, row: FlatRow) -> bool:
    """Whether the second sample's output depends on the others' inputs. An output of another shape is left to the
    module around this one.
    """
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(output, Tensor) or output.shape[:2] != hidden.shape[:2] or not output.requires_grad:
        return False
    start, stop = row.bounds.queries[1:3].tolist()
    second = output[:, start:stop].float()
    weights = torch.arange(second.numel(), device=second.device).sin().view(second.shape)
    (gradient,) = torch.autograd.grad(second, hidden, weights, retain_graph=True, materialize_grads=True)
    return bool(gradient[:, :start].any() or gradient[:, stop:].any())
