"""Load an encoder with a span head, and run it on windows."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import transformers
from torch import Tensor

from evenbatch._support.types import Source
from evenbatch.tasks._pretrained import layout_for, load_model, load_tokenizer
from evenbatch.tasks.qa._farm import farm_folder, farm_model, farm_tokenizer
from evenbatch.tasks.qa._squad import Question, listed, question_keys
from evenbatch.tasks.qa._windows import Encoded, Window, Windowing
from evenbatch.tensors import concat, pad
from evenbatch.tensors._internal import padding_position, to_device
from evenbatch.training import Task
from evenbatch.training._internal import known_cost

_log = logging.getLogger("evenbatch")
_PADDED: WeakSet[Any] = WeakSet()  # models that cannot run padding-free, which a service must not try for each query


def load(model: Source, *, seed: int = 0) -> tuple[Any, Any]:
    """Return a transformers encoder with a span head, and its tokenizer. `seed` initialises a head that it lacks.

    `model` is a hub name, a model's folder, a finished run, or a folder that Haystack 1 saved.
    """
    if folder := farm_folder(model):
        return farm_model(folder), farm_tokenizer(folder)
    network, tokenizer = load_model(transformers.AutoModelForQuestionAnswering, model, seed)[0], load_tokenizer(model)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{model} has no tokenizer that gives offsets. Save a tokenizer.json beside the model.")
    return network, with_vocabulary(tokenizer, model)


def with_vocabulary(tokenizer: Any, source: Source) -> Any:
    """Where its files are missing, transformers makes up a tokenizer to which every word is unknown."""
    if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) <= 1:  # some have a token for the space
        raise ValueError(f"{source} has no tokenizer. Save the model's tokenizer, or its processor, there too.")
    return tokenizer


class WindowTask(Task):
    """What training and answering share. A sample is a window, packed and padding-free where the model allows that."""

    model: Any
    _windows: list[Window]

    def __init__(self, questions: Sequence[Question], model: Any, tokenizer: Any, windowing: Windowing | None) -> None:
        self.model, self._tokenizer, self._windowing = model, tokenizer, windowing or Windowing()
        reserved = 0 if (padding := padding_position(model)) is None else padding + 1
        if 0 < (limit := getattr(model.config, "max_position_embeddings", 0) - reserved) < self._windowing.length:
            raise ValueError(f"A window has {self._windowing.length} tokens, and the model takes {limit}. Shorten it.")
        self._encoded = Encoded(questions, tokenizer, self._windowing)
        if cut := list(dict.fromkeys(self._encoded.cut_short)):  # `ask` repeats its question for each document
            most = self._windowing.question_length
            _log.warning("Questions of over %d tokens, whose ends are not read: %d (%s).", most, len(cut), listed(cut))
        self.layout, self.cost = "padded" if model in _PADDED else layout_for(model), known_cost(model)
        if self.layout == "padded":
            _PADDED.add(model)

    def sample_key(self, index: int) -> tuple[str, str]:
        """The window's question and its whole context."""
        return self._keys[self._windows[index].question]

    @cached_property
    def _keys(self) -> list[tuple[str, str]]:
        return question_keys(self._encoded.questions)

    def _serve(self, windows: list[Window]) -> None:
        self._windows, self.sizes = windows, np.array([self._encoded.size(window) for window in windows], np.int64)

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> dict[str, Any]:
        """The model's inputs for the windows at `indices`, each after its question."""
        samples, begins, nothing = zip(*(self._encoded.sample(self._windows[index]) for index in indices), strict=True)
        padding = {"input_ids": self._tokenizer.pad_token_id or 0}
        inputs = concat(samples) if self.layout == "packed" else pad(samples, values=padding)
        return {"inputs": inputs, "indices": indices, "begins": begins, "nothing": nothing}

    def _logits(self, batch: dict[str, Any]) -> Tensor:
        """(windows, longest, 2): each token as the start and as the end, and −∞ past a window's last."""
        output = self.model(**batch["inputs"])
        logits = torch.stack([output.start_logits, output.end_logits], dim=-1).float()
        lengths = self.sizes[batch["indices"]]
        real = to_device(np.arange(lengths.max()) < lengths[:, None], logits.device)[..., None]
        if self.layout == "packed":
            return logits.new_full((*real.shape[:2], 2), -torch.inf).masked_scatter(real, logits)
        return logits.masked_fill(~real, -torch.inf)
