"""Costs that only a GPU would show, counted without one. Each function yields a heading, then rows."""

import time
from functools import partial

import numpy as np
import torch
import transformers
from clock import spread, timed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evenbatch.tensors import log_probs, pad, unpad
from evenbatch.tensors.head import _chunks

TOKENS = 8192
LAYERS = {"Qwen3-8B": (151_936, 4096), "Gemma 3 27B": (262_208, 5376)}
# These touch one value a row, or none, of their largest tensor.
_SPARSE = ("gather", "scatter_add", "nll_loss_forward", "empty")
_OVERWRITING = ("copy_", "zero_")


class Traffic(TorchDispatchMode):
    """Counts the bytes that operators read and write, as if nothing were cached, and the logits that are alive."""

    def __init__(self, weight):
        super().__init__()
        self.bytes = self.most_logits = 0
        self._weight_shape, self._logits = weight.shape, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        if name == "sweep":
            with self:
                return _chunks.sweep(*args, **kwargs)
        result = function(*args, **kwargs)
        written = [tensor for tensor in tree_leaves(result) if torch.is_tensor(tensor)]
        if not function.is_view and not any(word in name for word in _SPARSE):
            read = [tensor for tensor in tree_leaves(args[name in _OVERWRITING :]) if torch.is_tensor(tensor)]
            self.bytes += sum(tensor.nbytes for tensor in read + written)
        self._note_logits(written)
        return result

    def _note_logits(self, tensors):
        vocabulary, width = self._weight_shape
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if tensor.shape[1:] == (vocabulary,) and (tensor.is_contiguous() or len(tensor) != width):
                self._logits[storage._cdata] = (
                    torch.multiprocessing.reductions.StorageWeakRef(storage),
                    storage.nbytes(),
                )
        alive = sum(size for reference, size in self._logits.values() if not reference.expired())
        self.most_logits = max(self.most_logits, alive)


def _plain(hidden, weight, targets):
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="sum")


def _chunked(function, hidden, weight, targets):
    return function.apply(hidden, weight, weight.new_empty(0), targets, 1.0, 0.0, [True, True, False]).sum()


def output_layer():
    yield "output layer", "way", "GB of traffic", "÷ plain", "GB of logits alive"
    ways = {
        "plain cross-entropy": _plain,
        "evenbatch, a summed loss": partial(_chunked, _chunks._SummedScores),
        "evenbatch, a score a token": partial(_chunked, _chunks._TokenScores),
    }
    for model, (vocabulary, width) in LAYERS.items():
        plain = None
        for way, loss in ways.items():
            with torch.device("meta"):
                hidden, weight = (
                    torch.empty(rows, width, dtype=torch.bfloat16, requires_grad=True) for rows in (TOKENS, vocabulary)
                )
                targets = torch.empty(TOKENS, dtype=torch.int64)
            with Traffic(weight) as traffic:
                loss(hidden, weight, targets).backward()
            plain = plain or traffic.bytes
            counted = f"{traffic.bytes / 1e9:.0f}", f"{traffic.bytes / plain:.2f}", f"{traffic.most_logits / 1e9:.2f}"
            yield model, way, *counted


def host_time():
    """The layers do nothing and the rows are short, which leaves what the host does in every call."""
    yield "call, with 36 layers", "ms on the host", "ms more than the plain model's"
    shape = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 8,
    }
    config = partial(transformers.Qwen3Config, **shape, vocab_size=32, num_hidden_layers=36, use_cache=False)
    plain, unpadded, scored = (transformers.Qwen3ForCausalLM(config()).train() for _ in range(3))
    rng = np.random.default_rng(0)
    prompts = rng.integers(32, size=(2, 40)).repeat(4, axis=0)
    rows = [torch.tensor([*prompt, *rng.integers(32, size=rng.integers(10, 40))]) for prompt in prompts]
    samples = [{"input_ids": row, "labels": row} for row in rows]
    batch = pad([{"input_ids": row} for row in rows])
    unpad(unpadded), log_probs(scored, samples)
    for model in (plain, unpadded, scored):
        for layer in model.model.layers:
            layer.forward = lambda hidden, **_: hidden
    calls = {
        "the plain model": lambda: plain(batch["input_ids"]),
        "`unpad`": lambda: unpadded(**batch),
        "`log_probs`": lambda: log_probs(scored, samples),
    }
    times = 1e3 * timed(*calls.values(), rounds=41, clock=time.process_time)[:, 1:]
    for name, row in zip(calls, times, strict=True):
        yield name, spread(row), f"{np.median(row - times[0]):.2f}"
