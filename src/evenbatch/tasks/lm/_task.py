"""Next-token prediction on whole documents."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evenbatch._support.checks import whole
from evenbatch._support.types import Source
from evenbatch._support.wrappers import unwrapped
from evenbatch.tasks._pretrained import layout_for, short_name
from evenbatch.tasks.lm._adapter import base_identity, save_unnamed_base
from evenbatch.tasks.lm._experts import Balancing
from evenbatch.tasks.lm._formats import open_tokens
from evenbatch.tasks.lm._model import context_of
from evenbatch.tasks.lm._pieces import pieces_of
from evenbatch.tasks.lm._token_file import Tokens
from evenbatch.tasks.lm._tokenizer import end_of, vocabulary_hash
from evenbatch.tensors import concat, pad
from evenbatch.tensors._internal import IGNORED, score_targets
from evenbatch.training import Task
from evenbatch.training._internal import known_cost, mean_loss

_USUAL_CONTEXT = 2048


class LanguageTask(Task):
    """A token file for a causal model, packed and padding-free where the model allows that.

    A text that is longer than the context is split. A chat keeps the whole turns that fit: `shortened` counts those
    that lost an answer, and `left_out` those that lost all.

    Args:
        tokens: A token file: evenbatch's, Megatron's, llm.c's, nanoGPT's or a `.npy`. For a mixture, a dict of them.
        model: A transformers causal model, or PEFT's wrapper of one, as from `load`.
        tokenizer: Its tokenizer, or None. It is saved with the model, and says where a plain stream's documents end.
        context: The most tokens that the model sees at once. By default its own limit, up to 2,048.
        recompute: Compute each layer's activations again in the backward pass, to save memory.
        whole_turns: False splits a long chat like a text. It is only for resuming a run that was begun that way.
    """

    model: Any
    unit = "tokens"

    def __init__(
        self,
        tokens: Source | Mapping[str, Source],
        model: Any,
        tokenizer: Any = None,
        *,
        context: int | None = None,
        recompute: bool = False,
        whole_turns: bool = True,
    ) -> None:
        self.model, self._tokenizer = model, tokenizer
        paths = tokens if isinstance(tokens, Mapping) else {"": tokens}
        self._files = [open_tokens(Path(path)) for path in paths.values()]
        self.context = usual_context(model) if context is None else whole("context", context, least=1)
        if self.context > (context_of(model) or self.context):
            raise ValueError(f"context is {context:,}, and the model takes {context_of(model):,}. Lower it.")
        for file in self._files:
            _check_vocabulary(file, model, tokenizer)
        if len({file.described.get("vocabulary") for file in self._files} - {None}) > 1:
            raise ValueError("The token files were made with different tokenizers. Prepare them all with the model's.")
        pieces = [pieces_of(file, self.context, tokenizer and end_of(tokenizer), whole_turns) for file in self._files]
        self._starts, self.sizes = (
            np.concatenate([one.starts for one in pieces]),
            np.concatenate([one.sizes for one in pieces]),
        )
        self.shortened, self.left_out = sum(one.shortened for one in pieces), sum(one.left_out for one in pieces)
        self._ends = np.cumsum([len(one.sizes) for one in pieces])
        if paths is tokens:
            self.sources = {name: len(one.sizes) for name, one in zip(paths, pieces, strict=True)}
        network = unwrapped(model)
        self.layout, self.cost, self._balancing = layout_for(network), known_cost(network), Balancing(network)
        self._identity = {"context": self.context, "whole_turns": whole_turns, **base_identity(model)}
        if recompute:
            if not network.supports_gradient_checkpointing:
                raise ValueError(f"{type(network).__name__} cannot recompute its activations. Leave --recompute out.")
            # transformers 5.20 has only the second name, which later releases deprecate.
            enable = getattr(network, "activation_checkpointing_enable", None) or network.gradient_checkpointing_enable
            enable({"use_reentrant": False})

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> dict[str, Any]:
        samples, sizes = [], self.sizes[indices].tolist()
        files = [self._files[number] for number in np.searchsorted(self._ends, indices, side="right").tolist()]
        for file, start, size in zip(files, self._starts[indices].tolist(), sizes, strict=True):
            ids = file.ids[start : start + size + 1].astype(np.int64)
            masked = np.searchsorted(file.edges, np.arange(start + 1, start + size + 1), side="right") % 2
            samples.append({"input_ids": ids[:-1], "targets": np.where(masked, IGNORED, ids[1:])})
        batch = concat(samples) if self.layout == "packed" else pad(samples, values={"targets": IGNORED})
        batch.pop("attention_mask", None)  # a causal model never looks at padding on the right
        targets = batch.pop("targets").flatten()
        places = (targets != IGNORED).nonzero()[:, 0]
        counts = [int(np.count_nonzero(sample["targets"] != IGNORED)) for sample in samples]
        return {"inputs": batch, "places": places, "targets": targets[places], "sizes": sizes, "counts": counts}

    def loss(self, batch: dict[str, Any]) -> tuple[Tensor, int]:
        if not self._balancing.weight:
            return self._summed_loss(batch), len(batch["targets"])
        with self._balancing.watching():
            loss = self._summed_loss(batch, output_router_logits=True)
        sizes, counts = batch["sizes"], batch["counts"]
        if self.layout != "packed":  # each row's padding is a stretch with no targets
            sizes = [length for size in sizes for length in (size, max(sizes) - size)]
            counts = [number for count in counts for number in (count, 0)]
        return loss + self._balancing.loss(sizes, counts), len(batch["targets"])

    def predict(self, batch: dict[str, Any]) -> list[tuple[float, int]]:
        """Each sample's summed loss, and its count of targets."""
        scores = self._log_probs(batch, summed=False).cpu().double().split(batch["counts"])
        return [(-float(own.sum()), len(own)) for own in scores]

    def metric(self, results: list[tuple[float, int]]) -> dict[str, Any]:
        loss, targets = mean_loss(results).values()
        return {"loss": loss, "perplexity": None if loss is None else math.exp(min(loss, 700)), "targets": targets}

    def blocks(self) -> list[nn.Module]:
        """Those of the text alone, as a model may have a vision tower too."""
        own = set(unwrapped(self.model).get_decoder().modules())
        return [block for block in super().blocks() if block in own]

    def identity(self) -> dict[str, Any]:
        data = ",".join(file.described["digest"][:16] for file in self._files)
        return {"data": data, "model": short_name(self.model), **self._identity}

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        save_unnamed_base(self.model, folder)
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(folder)

    def _summed_loss(self, batch: dict[str, Any], **options: bool) -> Tensor:
        """A mixture needs each sample's part too, which costs the output layer a little more."""
        if not self.sources:
            return -self._log_probs(batch, summed=True, **options)
        losses = -self._log_probs(batch, summed=False, **options)
        sums = torch.stack([own.sum() for own in losses.detach().split(batch["counts"])])
        self.sample_losses = torch.stack([sums, sums.new_tensor(batch["counts"])], dim=1)
        return losses.sum()

    def _log_probs(self, batch: dict[str, Any], summed: bool, **options: bool) -> Tensor:
        inputs = batch["inputs"] | options
        return score_targets(self.model, inputs, batch["targets"], places=batch["places"], summed=summed).log_probs


def usual_context(model: Any) -> int:
    return min(context_of(model) or _USUAL_CONTEXT, _USUAL_CONTEXT)


def _check_vocabulary(tokens: Tokens, model: Any, tokenizer: Any) -> None:
    described, known = tokens.described, model.get_input_embeddings().num_embeddings
    remedy = "Prepare it again with the model's tokenizer."
    if tokenizer is not None and described.get("vocabulary") not in (None, vocabulary_hash(tokenizer)):
        raise ValueError(
            f"{tokens.path} was made with {described['tokenizer']}, which the model does not use. {remedy}"
        )
    if described["largest"] >= known:
        raise ValueError(f"{tokens.path} has token {described['largest']:,}, and the model knows {known:,}. {remedy}")
