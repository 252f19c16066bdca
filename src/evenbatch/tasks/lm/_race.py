"""Train `tiny` twice on the same documents, for the demo: on a plan, and on shuffled padded batches."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evenbatch.tasks.lm._model import TINY, load
from evenbatch.tasks.lm._prepare import prepare
from evenbatch.tasks.lm._task import LanguageTask
from evenbatch.tasks.lm._tokenizer import BYTES
from evenbatch.training import evaluate
from evenbatch.training._internal import race as race_tasks

_BATCH_SIZE = 8
_CONTEXT = 1024
_LR = 2e-3


def race(documents: list[str]) -> dict[str, Any]:
    """Both take the same mean number of tokens a step. Each loss is over all the documents, after the epoch."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        text, tokens = Path(folder, "text.jsonl"), Path(folder, "tokens")
        text.write_text("\n".join(json.dumps({"text": document}) for document in documents))
        prepare(text, BYTES, tokens)

        def new_task(padded: bool) -> LanguageTask:
            task = LanguageTask(tokens, *load(TINY), context=_CONTEXT)
            task.layout = "padded" if padded else task.layout
            return task

        planned, shuffled = race_tasks(new_task, _BATCH_SIZE, lr=_LR)
        shuffled.task.layout = planned.task.layout
        results = {
            name: {"steps": lap.steps, "seconds": lap.seconds, "loss": evaluate(lap.task, 4 * _CONTEXT)["loss"]}
            for name, lap in (("shuffled", shuffled), ("evenbatch", planned))
        }
    return {
        "documents": len(documents),
        "batch_size": _BATCH_SIZE,
        **results,
        "predicted_speed_up": shuffled.cost / planned.cost,
        "measured_speed_up": shuffled.seconds / planned.seconds,
    }
