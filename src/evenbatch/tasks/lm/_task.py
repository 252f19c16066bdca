"""Next-token prediction on whole documents.

A sample is a run of input tokens, and its targets are the same run one token later. So the last token of a document is
only a target, and where a long document is split, no target falls between the pieces.
"""

import inspect
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from evenbatch._support.checks import MOST_SAMPLES, whole
from evenbatch._support.types import Ints, Source
from evenbatch.tasks._pretrained import layout_for, short_name
from evenbatch.tasks.lm._formats import open_tokens, places_of
from evenbatch.tasks.lm._model import context_of
from evenbatch.tasks.lm._token_file import Tokens
from evenbatch.tasks.lm._tokenizer import end_of, vocabulary_hash
from evenbatch.tensors import concat, pad
from evenbatch.tensors._internal import IGNORED
from evenbatch.training import Task
from evenbatch.training._internal import known_cost, mean_loss

_USUAL_CONTEXT = 2048
_log = logging.getLogger("evenbatch")


class LanguageTask(Task):
    """A token file for a causal model, packed and padding-free where the model allows that.

    Args:
        tokens: A token file: evenbatch's, Megatron's, llm.c's, nanoGPT's or a `.npy`.
        model: A transformers causal model, as from `load`.
        tokenizer: Its tokenizer, or None. It is saved with the model, and says where a plain stream's documents end.
        context: The most tokens that the model sees at once. By default its own limit, up to 2,048.
    """

    model: Any
    unit = "tokens"

    def __init__(self, tokens: Source, model: Any, tokenizer: Any = None, *, context: int | None = None) -> None:
        self.model, self._tokenizer, self._tokens = model, tokenizer, open_tokens(Path(tokens))
        self.context = usual_context(model) if context is None else whole("context", context, least=1)
        if self.context > (context_of(model) or self.context):
            raise ValueError(f"context is {context:,}, and the model takes {context_of(model):,}. Lower it.")
        _check_vocabulary(self._tokens, model, tokenizer)
        self._starts, self.sizes = _pieces(self._tokens, self.context, tokenizer and end_of(tokenizer))
        self.layout, self.cost = layout_for(model), known_cost(model)
        self._picks_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> dict[str, Any]:
        samples = []
        for start, size in zip(self._starts[indices].tolist(), self.sizes[indices].tolist(), strict=True):
            ids = self._tokens.ids[start : start + size + 1].astype(np.int64)
            masked = np.searchsorted(self._tokens.edges, np.arange(start + 1, start + size + 1), side="right") % 2
            samples.append({"input_ids": ids[:-1], "targets": np.where(masked, IGNORED, ids[1:])})
        batch = concat(samples) if self.layout == "packed" else pad(samples, values={"targets": IGNORED})
        batch.pop("attention_mask", None)  # a causal model never looks at padding on the right
        targets = batch.pop("targets").flatten()
        places = (targets != IGNORED).nonzero()[:, 0]
        return {"inputs": batch, "places": places, "targets": targets[places]}

    def loss(self, batch: dict[str, Any]) -> tuple[Tensor, int]:
        return self._losses(batch).sum(), len(batch["targets"])

    def predict(self, batch: dict[str, Any]) -> list[tuple[float, int]]:
        """Each sample's summed loss, and its count of targets."""
        ids, bounds = batch["inputs"]["input_ids"], batch["inputs"].get("cu_seq_lens_q")
        ends = np.arange(1, len(ids) + 1) * ids.shape[1] if bounds is None else bounds[1:].cpu().numpy()
        owners, losses = np.searchsorted(ends, batch["places"].tolist(), side="right"), self._losses(batch).tolist()
        sums, counts = (np.bincount(owners, weights, len(ends)).tolist() for weights in (losses, None))
        return list(zip(sums, counts, strict=True))

    def metric(self, results: list[tuple[float, int]]) -> dict[str, Any]:
        loss, targets = mean_loss(results).values()
        return {"loss": loss, "perplexity": None if loss is None else math.exp(min(loss, 700)), "targets": targets}

    def identity(self) -> dict[str, Any]:
        return {"data": self._tokens.described["digest"][:16], "model": short_name(self.model), "context": self.context}

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(folder)

    def _losses(self, batch: dict[str, Any]) -> Tensor:
        """The loss at each target. The head, which is a large part of a small model, skips a masked prompt."""
        inputs, places = batch["inputs"], batch["places"]
        if self._picks_logits and self.layout == "packed":
            logits = self.model(**inputs, logits_to_keep=places).logits.flatten(0, 1)
            return cross_entropy(logits.float(), batch["targets"], reduction="none")
        logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
        targets = places.new_full((len(logits),), IGNORED).index_copy(0, places, batch["targets"])
        return cross_entropy(logits.float(), targets, reduction="none")[places]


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


def _pieces(tokens: Tokens, context: int, end: int | None) -> tuple[Ints, Ints]:
    """Return each sample's first input and its number of inputs."""
    if tokens.bounds is not None:
        starts, lengths = tokens.bounds[:-1], np.maximum(np.diff(tokens.bounds) - 1, 0)
        if short := np.count_nonzero(lengths == 0):
            _log.warning("Documents with one token or none, so with nothing to predict: %d.", short)
    else:  # An end token closes one document and opens the next, whichever of them the file meant it for.
        last = len(tokens.ids) - 1
        cuts = np.union1d([0, last], [last] if end is None else places_of(tokens.ids, end))
        starts, lengths = cuts[:-1], np.diff(cuts)
    counts = -(-lengths // context)
    if not 0 < counts.sum() <= MOST_SAMPLES:
        raise ValueError(f"{tokens.path} gives {counts.sum():,} samples. Pass a file and a context that give some.")
    within = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * context
    return np.repeat(starts, counts) + within, np.minimum(np.repeat(lengths, counts) - within, context)
