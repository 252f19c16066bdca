"""Score targets inside a causal model's own forward pass, in place of its logits.

For one call, the output layer scores the targets and hands the model an empty tensor that is tied to the scores. So
whatever wraps the model or that layer, such as DDP or FSDP, sees an ordinary forward and backward pass.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from evenbatch._support.modes import without_gradients
from evenbatch.tensors.head._chunks import LogitTransform, block_size, linear_scores
from evenbatch.tensors.models._internal import on_trial, preparation_of, transformer_in

_log = logging.getLogger("evenbatch")
_scorers: WeakKeyDictionary[nn.Module, "_Scorer | None"] = WeakKeyDictionary()


class Scored(NamedTuple):
    log_probs: Tensor
    router_loss: Tensor | None


def score_targets(
    model: Any, inputs: Mapping[str, Any], targets: Tensor, *, places: Tensor | None = None, summed: bool = False
) -> Scored:
    """Call `model(**inputs)` once, and return its targets' log-probabilities, without ever holding all the logits.

        scored = score_targets(model, concat(samples), targets, summed=True)
        loss = -scored.log_probs
        if scored.router_loss is not None:
            loss = loss + scored.router_loss * count_of_targets

    Args:
        model: A causal model, as you would call it: inside DDP, FSDP2, PEFT or `torch.compile` if it is wrapped.
        inputs: A flat or padded batch, with no `labels`. Keep a padded batch's `attention_mask` for a mixture of
            experts, whose router loss would otherwise count the padding.
        targets: In the shape of `input_ids`, the token that each position predicts, so already shifted. −100 scores 0.
            With `places`, there is one target for each of those instead, and the other positions cost nothing.
        places: Indices into the flattened `input_ids`. They may repeat.
        summed: Return only the sum, which saves a quarter of the output layer's work in training.

    Returns:
        `log_probs` in the shape of `targets`, or their sum, in float32. `router_loss` is the term that the model would
        add to its *mean* loss: its `aux_loss` times `router_aux_loss_coef`. It is None unless the config or `inputs`
        sets `output_router_logits`.

    A scale or a soft cap on the logits is found by trying the model once, with no communication. A model that does
    anything else to them is still exact, but its logits are held whole, with a warning.
    """
    inner = transformer_in(model)
    if (preparation := preparation_of(inner)) and preparation.splits_samples:  # it scores each where it is computed
        output = model(**inputs, scored_targets=targets, scored_places=places, scored_sum=summed)
        return Scored(output.log_probs, output.router_loss)
    return score_through(model, inner, inputs, targets, places, summed)


def score_through(
    call: Callable[..., Any],
    inner: Any,
    inputs: Mapping[str, Any],
    targets: Tensor,
    places: Tensor | None,
    summed: bool,
) -> Scored:
    """`score_targets` on this rank's row. `call` runs the transformers model `inner`, from outside or from within."""
    if inner not in _scorers:
        transform = _transform_of(inner)
        _scorers[inner] = None if transform is None else _Scorer(transform)
    inputs, scorer = {"use_cache": False, **inputs, "return_dict": True}, _scorers[inner]
    if scorer is None:
        output = call(**inputs)
        scores = _picked(_at(output.logits, places), targets.flatten())
        scores = scores.sum() if summed else scores
    else:
        with scorer.in_place_of(inner.get_output_embeddings(), targets.flatten(), places, summed):
            output = call(**inputs)
            scores = scorer.scores + output.logits.sum().to(scorer.scores)
    balance = getattr(output, "aux_loss", None)
    weight = getattr(inner, "router_aux_loss_coef", getattr(inner.config.get_text_config(), "router_aux_loss_coef", 0))
    return Scored(
        scores if summed else scores.view(targets.shape), weight * balance if torch.is_tensor(balance) else None
    )


class _Scorer:
    """Stands in for an output layer's `forward`. A model keeps one, as the compiler would start again for a new one."""

    def __init__(self, transform: LogitTransform) -> None:
        self._transform, self._lock = transform, threading.Lock()
        self._request: Any = None
        self.scores: Any = None

    @contextmanager
    def in_place_of(self, head: Any, targets: Tensor, places: Tensor | None, summed: bool) -> Iterator[None]:
        with self._lock:
            patched = vars(head).get("forward")
            plain = type(head).forward is nn.Linear.forward and patched is None
            self._request, head.forward = (head, None if plain else head.forward, targets, places, summed), self
            try:
                yield
            finally:
                self._request = self.scores = None
                del head.forward
                if patched is not None:
                    head.forward = patched

    def __call__(self, hidden: Tensor) -> Tensor:
        head, forward, targets, places, summed = self._request
        rows, targets = _at(hidden, places), targets.to(hidden.device)
        if len(rows) != len(targets):
            raise ValueError(f"There are {len(targets)} targets for {len(rows)} tokens. Give each token one, or -100.")
        if forward is None:
            scores = linear_scores(rows, head.weight, head.bias, targets, self._transform, summed)
        else:  # it has an adapter or is quantised, so only its own forward will do

            def chunk(rows: Tensor, targets: Tensor) -> Tensor:
                return _picked(self._transform(forward(rows)), targets)

            size = block_size(getattr(head, "out_features", 1 << 17), rows.device)
            chunks = zip(rows.split(size), targets.split(size), strict=True)
            scores = torch.cat([checkpoint(chunk, *pair, use_reentrant=False) for pair in chunks])
            scores = scores.sum() if summed else scores
        self.scores = scores
        return scores.reshape(1, -1, 1)[:, :0].clone()


def _at(outputs: Tensor, places: Tensor | None) -> Tensor:
    rows = outputs.flatten(0, -2)
    return rows if places is None else rows.index_select(0, places.to(rows.device))


def _picked(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return -cross_entropy(logits, targets.to(logits.device), reduction="none")


def _transform_of(model: Any) -> LogitTransform | None:
    """Feed known values from the output layer, and see what the model makes of them."""
    fed: list[Tensor] = []
    logits = None

    def feed(_head: object, _inputs: object, logits: Tensor) -> Tensor:
        sweep = torch.linspace(-60, 60, logits.shape[-1], device=logits.device)
        fed.append(torch.stack([torch.full_like(sweep, 2.0**-20), torch.full_like(sweep, 2.0**40), sweep])[None])
        return fed[-1].clone()

    with suppress(ValueError), on_trial(model) as tried, without_gradients():
        if (head := tried.get_output_embeddings()) is not None:
            ids = torch.arange(3, device=tried.get_input_embeddings().weight.device)[None]
            with head.register_forward_hook(feed):
                logits = tried(input_ids=ids, use_cache=False, return_dict=True).logits
    if len(fed) == 1 and logits is not None and logits.shape == fed[0].shape:
        scale, top = logits[0, 0, 0].item() * 2.0**20, logits[0, 1, 0].item()
        transform = LogitTransform(scale, top if top < scale * 2.0**39 else 0.0)
        if torch.allclose(transform(fed[0]), logits.to(fed[0]), rtol=1e-5, atol=1e-5):
            return transform
    _log.warning("%s makes its logits in a way of its own, so they are held whole.", type(model).__name__)
    return None
