"""The balancing loss of a mixture of experts.

transformers takes it over a whole batch, so a document's gradient would depend on its neighbours. Here it is taken over
each document, by the model's own function.
"""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

_log = logging.getLogger("evenbatch")


class Balancing:
    """`weight` is 0 for a model that has no such loss."""

    def __init__(self, network: Any) -> None:
        config = network.config.get_text_config()
        self.weight = getattr(network, "router_aux_loss_coef", getattr(config, "router_aux_loss_coef", None)) or 0
        self._network = network
        self._logits: tuple[Tensor, ...] = ()
        self._function: Any = getattr(inspect.getmodule(network.forward), "load_balancing_loss_func", None)
        self._counts = [
            getattr(network, name, getattr(config, name, None)) for name in ("num_experts", "num_experts_per_tok")
        ]
        if self._counts[0] in (0, 1):  # a dense Jamba or Granite has no router
            self.weight = 0
        if self.weight and not (self._function and all(self._counts)):
            _log.warning("%s has no balancing loss, so its router_aux_loss_coef is not used.", type(network).__name__)
            self.weight = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep the routers' logits from a call with `output_router_logits`."""

        def keep(_module: object, _inputs: object, output: Any) -> None:
            self._logits = output.router_logits

        with self._network.base_model.register_forward_hook(keep):
            yield

    def loss(self, stretches: list[int], targets: list[int]) -> Tensor | int:
        """`stretches` cuts the batch's tokens up, and each stretch's loss counts once for each of its `targets`."""
        if self._logits and "num_keys" in inspect.signature(self._function).parameters:
            raise ValueError(
                f"The balancing loss of {type(self._network).__name__} cannot be taken for each document. To train "
                "without it, set router_aux_loss_coef to 0 in the model's config."
            )
        layers, self._logits = [layer.flatten(0, -2).split(stretches) for layer in self._logits or ()], ()
        documents = zip(zip(*layers, strict=True), targets, strict=False)
        return self.weight * sum(count * self._function(logits, *self._counts) for logits, count in documents if count)
