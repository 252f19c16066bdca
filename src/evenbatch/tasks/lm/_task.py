"""Next-token prediction on whole documents."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evenbatch._support.checks import whole
from evenbatch._support.reading.tokens import Tokens, documents_in, open_source
from evenbatch._support.types import Source
from evenbatch._support.wrappers import unwrapped
from evenbatch.distributed._internal import splits_samples
from evenbatch.tasks._pretrained import check_trained, layout_for, short_name
from evenbatch.tasks.lm._adapter import base_identity, save_unnamed_base
from evenbatch.tasks.lm._experts import Balancing
from evenbatch.tasks.lm._model import context_of
from evenbatch.tasks.lm._pieces import Pieces, check_source, pieces_of
from evenbatch.tasks.lm._tokenizer import special_tokens, vocabulary_hash
from evenbatch.tensors import concat, pad
from evenbatch.tensors._internal import IGNORED, score_targets
from evenbatch.training import Task
from evenbatch.training._internal import known_cost, mean_loss

_USUAL_CONTEXT = 2048
_NO_LIMIT = 1 << 40
_CHATS_CUT = "chats cut"  # in a run's identity


class LanguageTask(Task):
    """A token file for a causal model, packed and padding-free where the model allows that.

    A text that is longer than the context is split. By default a chat is kept whole, and refused if the model cannot
    take it. Given a `context`, a chat keeps the whole turns that fit: `shortened` counts those that lost an answer, and
    `left_out` those that lost all.

    Args:
        tokens: A token file (evenbatch's, Megatron's, llm.c's, nanoGPT's or a `.npy`), a list or a folder of such
            shards, or a folder that `datasets` saved with `input_ids`. For a mixture, a dict of those.
        model: A transformers causal model, or PEFT's wrapper of one, as from `load`.
        tokenizer: Its tokenizer, or None. It is saved with the model, and says where a plain stream's documents end.
        context: The most tokens that the model sees at once. By default its own limit, and for a text up to 2,048.
        budget: That of the batches. By default no piece of a text is longer.
        recompute: Compute each layer's activations again in the backward pass, to save memory.
        whole_turns: False splits a long chat like a text. It is only for resuming a run that was begun that way.
    """

    model: Any
    unit = "tokens"

    def __init__(
        self,
        tokens: Source | Sequence[Source] | Mapping[str, Source | Sequence[Source]],
        model: Any,
        tokenizer: Any = None,
        *,
        context: int | None = None,
        budget: int | None = None,
        recompute: bool = False,
        whole_turns: bool = True,
    ) -> None:
        self.model, self._tokenizer = model, tokenizer
        named = tokens if isinstance(tokens, Mapping) else {"": tokens}
        sources = {name: open_source(source) for name, source in named.items()}
        self._files = [file for files in sources.values() for file in files]
        self._digest = ",".join(map(_digest_of, sources.values()))
        self.context = _usual_context(model, budget) if context is None else whole("context", context, least=1)
        if self.context > (context_of(model) or self.context):
            raise ValueError(f"context is {context:,}, and the model takes {context_of(model):,}. Lower it.")
        _check_vocabulary(self._files, model, tokenizer)
        network = unwrapped(model)
        self._special = special_tokens(tokenizer, network.config.get_text_config())
        by_source = {name: self._cut(files, context, whole_turns) for name, files in sources.items()}
        pieces = [part for parts in by_source.values() for part in parts]
        self.sizes = np.concatenate([part.sizes for part in pieces])
        self._starts = np.concatenate([part.starts for part in pieces])
        self._continued = np.concatenate([part.continued for part in pieces])
        self.shortened, self.left_out = sum(part.shortened for part in pieces), sum(part.left_out for part in pieces)
        self._ends = np.cumsum([len(part.sizes) for part in pieces])
        if named is tokens:
            self.sources = {name: sum(len(part.sizes) for part in parts) for name, parts in by_source.items()}
        self.layout, self.cost, self._balancing = layout_for(network), known_cost(network), Balancing(network)
        self._identity = {"context": self.context, "whole_turns": whole_turns, **base_identity(model)}
        self._identity[_CHATS_CUT] = bool(self.shortened or self.left_out)
        self._is_known_trained = False
        if recompute:
            if not network.supports_gradient_checkpointing:
                raise ValueError(f"{type(network).__name__} cannot recompute its activations. Leave --recompute out.")
            # transformers 5.20 has only the second name, which later releases deprecate.
            enable = getattr(network, "activation_checkpointing_enable", None) or network.gradient_checkpointing_enable
            enable({"use_reentrant": False})

    def _cut(self, files: list[Tokens], given_context: int | None, whole_turns: bool) -> list[Pieces]:
        longest_chat = given_context or context_of(self.model) or _NO_LIMIT
        end = None if self._tokenizer is None else self._special.end
        parts = [
            pieces_of(file, documents_in(file, self._special, end), self.context, longest_chat, whole_turns)
            for file in files
        ]
        is_one_file = files[0].path == files[-1].path
        path = files[0].path if is_one_file else files[0].path.parent
        check_source(path, parts, longest_chat, is_asked_for=given_context is not None)
        return parts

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
        if splits_samples(self.model):
            check_can_split(self)
        with self._balancing.watching():
            loss = self._summed_loss(batch, output_router_logits=True)
        sizes, counts = batch["sizes"], batch["counts"]
        if self.layout != "packed":  # each row's padding is a stretch with no targets
            sizes = [length for size in sizes for length in (size, max(sizes) - size)]
            counts = [number for count in counts for number in (count, 0)]
        return loss + self._balancing.loss(sizes, counts), len(batch["targets"])

    def predict(self, batch: dict[str, Any]) -> list[tuple[float, int]]:
        """Each sample's summed loss, and its count of targets."""
        if not self._is_known_trained:
            check_trained(self.model)
            self._is_known_trained = True
        scores = self._log_probs(batch, summed=False).cpu().double().split(batch["counts"])
        return [(-float(sample.sum()), len(sample)) for sample in scores]

    def metric(self, results: list[tuple[float, int]]) -> dict[str, Any]:
        loss, targets = mean_loss(results).values()
        return {"loss": loss, "perplexity": None if loss is None else math.exp(min(loss, 700)), "targets": targets}

    def blocks(self) -> list[nn.Module]:
        """Those of the text alone, as a model may have a vision tower too."""
        of_the_text = set(unwrapped(self.model).get_decoder().modules())
        return [block for block in super().blocks() if block in of_the_text]

    def identity(self) -> dict[str, Any]:
        return {"data": self._digest, "model": short_name(self.model), **self._identity}

    def sample_key(self, index: int) -> bytes:
        """A hash of the tokens. A text's last piece may be only a full stop, so it is known by what precedes it too."""
        file = self._files[int(self._ends.searchsorted(index, side="right"))]
        start, size = int(self._starts[index]), int(self.sizes[index])
        stop = start + size + 1
        ids = file.ids[stop - self.context - 1 if self._continued[index] else start : stop].astype("<i8")
        opened, closed = int(ids[0] == self._special.end), int(ids[-1] == self._special.end)  # formats differ in these
        return hashlib.blake2b(ids[opened : len(ids) - closed].data, digest_size=16).digest()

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
        sums = torch.stack([sample.sum() for sample in losses.detach().split(batch["counts"])])
        self.sample_losses = torch.stack([sums, sums.new_tensor(batch["counts"])], dim=1)
        return losses.sum()

    def _log_probs(self, batch: dict[str, Any], summed: bool, **options: bool) -> Tensor:
        inputs = batch["inputs"] | options
        return score_targets(self.model, inputs, batch["targets"], places=batch["places"], summed=summed).log_probs


def check_can_split(task: LanguageTask) -> None:
    if task._balancing.weight:
        raise ValueError(
            "A mixture of experts takes its balancing loss over a whole document, on one rank. Leave "
            "--context-parallel out, or set router_aux_loss_coef to 0 in the model's config."
        )


def cutting_of(begun: Mapping[str, Any], model: Any, context: int | None, budget: int | None) -> dict[str, Any]:
    """The arguments of `LanguageTask` that give a run the samples that it began with, whatever its budget is now.

    `begun` is the run's stored identity, or is empty for a new run.
    """
    if context is None and (stored := begun.get("context")):
        if begun.get(_CHATS_CUT, True) or stored > _usual_context(model, None):
            context = stored
        else:
            budget = stored  # which splits the texts there, and leaves the chats whole
    return {"context": context, "budget": budget, "whole_turns": not begun or begun.get("whole_turns", False)}


def _usual_context(model: Any, budget: int | None) -> int:
    limit = min(context_of(model) or _USUAL_CONTEXT, _USUAL_CONTEXT)
    return limit if budget is None else min(limit, whole("budget", budget, least=1))


def _digest_of(files: list[Tokens]) -> str:
    digests = [file.described["digest"] for file in files]
    return (digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest())[:16]


def _check_vocabulary(files: list[Tokens], model: Any, tokenizer: Any) -> None:
    known, remedy = model.get_input_embeddings().num_embeddings, "Prepare it again with the model's tokenizer."
    vocabularies = {file.described["vocabulary"]: file for file in files if "vocabulary" in file.described}
    for vocabulary, file in vocabularies.items():
        if tokenizer is not None and vocabulary != vocabulary_hash(tokenizer):
            made_with = file.described["tokenizer"]
            raise ValueError(f"{file.path} was made with {made_with}, which the model does not use. {remedy}")
    for file in files:
        if (largest := file.described["largest"]) >= known:
            raise ValueError(f"{file.path} has token {largest:,}, and the model knows {known:,}. {remedy}")
    if len(vocabularies) > 1:
        raise ValueError("The token files were made with different tokenizers. Prepare them all with the model's.")
