"""Train `tiny` twice on the same documents, for the demo: on a plan, and on shuffled padded batches."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch import Tensor

from evenbatch.planning import Cost, plan
from evenbatch.tasks.lm._model import TINY, load
from evenbatch.tasks.lm._prepare import prepare
from evenbatch.tasks.lm._task import LanguageTask
from evenbatch.tasks.lm._tokenizer import BYTES
from evenbatch.training import Settings, Task, evaluate, fit

_BATCH_SIZE = 8
_CONTEXT = 1024
_LR = 2e-3


class _Shuffled(Task):
    """The same samples with their sizes hidden, which makes the plan a plain shuffle."""

    def __init__(self, task: LanguageTask) -> None:
        self._task, self.model, self.sizes = task, task.model, np.ones(len(task.sizes))
        task.layout = "padded"

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> Any:
        return self._task.batch(indices, rng)

    def loss(self, batch: Any) -> tuple[Tensor, int]:
        return self._task.loss(batch)


def race(documents: list[str]) -> dict[str, Any]:
    """Both take the same mean number of tokens a step. Each loss is over all the documents, after the epoch."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        text, tokens = Path(folder, "text.jsonl"), Path(folder, "tokens")
        text.write_text("\n".join(json.dumps({"text": document}) for document in documents))
        prepare(text, BYTES, tokens)
        planned, padded = (LanguageTask(tokens, *load(TINY), context=_CONTEXT) for _ in range(2))
        budget = max(_BATCH_SIZE * float(planned.sizes.mean()) * 1.01, _CONTEXT)
        runs = {
            "shuffled": (padded, fit(_Shuffled(padded), Settings(max_samples=_BATCH_SIZE, lr=_LR))),
            "evenbatch": (planned, fit(planned, Settings(budget=budget, lr=_LR))),
        }
        padded.layout = "packed"
        results = {
            name: {"steps": run.steps, "seconds": run.seconds, "loss": evaluate(task, budget)["loss"]}
            for name, (task, run) in runs.items()
        }
    assert isinstance(planned.cost, Cost)
    shuffle, costs = plan(np.ones(len(planned.sizes)), max_samples=_BATCH_SIZE), planned.cost(planned.sizes * 1.0)
    paid = np.maximum.reduceat(costs[shuffle.indices], shuffle.offsets[:-1]) @ np.diff(shuffle.offsets)
    return {
        "documents": len(documents),
        "batch_size": _BATCH_SIZE,
        **results,
        "predicted_speed_up": float(paid / costs.sum()),
        "measured_speed_up": results["shuffled"]["seconds"] / results["evenbatch"]["seconds"],
    }
