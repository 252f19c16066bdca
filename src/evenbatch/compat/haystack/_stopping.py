"""Haystack's early stopping."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from evenbatch._support.checks import one_of, whole
from evenbatch._support.types import Source
from evenbatch.compat._refuse import refuse
from evenbatch.compat.haystack._data import DataSilo
from evenbatch.compat.haystack._model import AdaptiveModel
from evenbatch.compat.haystack._results import Ranking
from evenbatch.tasks.qa import AnswerTask
from evenbatch.tasks.qa._internal import Logits, scored_windows

_Results = Sequence[Mapping[str, Any]]  # one for each head


class EarlyStopping:
    """Stop once more than `patience` evaluations in a row have not beaten the best by over `min_delta`.

    Args:
        head: Must be 0, as there is one.
        metric: "loss", a key of `eval_on_file`'s such as "f1", as a share of 1, or a function of the list of results.
        save_dir: Where the best model is kept. Training then ends with that model.
        mode: Whether "min" or "max" is best.
        min_evals: Evaluations to pass over at the start.
    """

    def __init__(
        self,
        head: int = 0,
        metric: str | Callable[[_Results], float] = "loss",
        save_dir: Source | None = None,
        mode: str = "min",
        patience: int = 0,
        min_delta: float = 0.001,
        min_evals: int = 0,
    ) -> None:
        refuse("EarlyStopping", {"head": head or None})
        if not callable(metric):
            one_of("metric", metric, ("loss", *Ranking().metrics([], [])))
        self.head, self.metric, self.save_dir, self.min_delta = head, metric, save_dir, min_delta
        self.mode = one_of("mode", mode, ("min", "max"))
        self.patience, self.min_evals = whole("patience", patience, least=0), whole("min_evals", min_evals, least=0)
        self.eval_values: list[float] = []
        self.best_so_far, self.n_since_best = math.inf if mode == "min" else -math.inf, 0

    def check_stopping(self, eval_result: _Results) -> tuple[bool, bool, float]:
        """Return whether to stop, whether to save the model, and the metric."""
        value = float(self.metric(eval_result) if callable(self.metric) else eval_result[self.head][self.metric])
        if math.isnan(value):
            raise ValueError(f"metric={self.metric!r} has no value on the dev questions. Choose another.")
        self.eval_values.append(value)
        if len(self.eval_values) <= self.min_evals:
            return False, False, value
        better = (value - self.best_so_far) * (1 if self.mode == "max" else -1) > self.min_delta
        self.best_so_far, self.n_since_best = (value, 0) if better else (self.best_so_far, self.n_since_best + 1)
        return self.n_since_best > self.patience, better and bool(self.save_dir), value


class Stop(Exception):
    """Ends `fit` from inside an evaluation."""

    def __init__(self, evaluations: int, scores: dict[str, Any]) -> None:
        super().__init__(evaluations, scores)
        self.evaluations, self.scores = evaluations, scores


class WatchedTask(AnswerTask):
    """A silo's dev questions. Each evaluation is shown to `stopping`, which may save the model or end the training."""

    def __init__(self, stopping: EarlyStopping, model: AdaptiveModel, silo: DataSilo) -> None:
        self._dev, self._processor = silo._questions["dev"], silo.processor
        super().__init__(self._dev, model.model, self._processor.tokenizer, self._processor._windowing)
        self._stopping, self._adaptive, self._evaluations = stopping, model, 0
        self._best_in: Source | None = None

    def metric(self, results: list[Logits]) -> dict[str, Any]:
        scores, windows = super().metric(results), scored_windows(self, results)
        loss = fmean(window.loss() for own in windows for window in own)
        metrics = Ranking.of(self._adaptive.prediction_heads[0]).metrics(self._dev, windows)
        stop, save, _ = self._stopping.check_stopping([{"loss": loss, **metrics}])
        self._evaluations += 1
        if save and (folder := self._stopping.save_dir):
            self._adaptive.save(folder)
            self._processor.save(folder)
            self._best_in = folder
        if stop:
            raise Stop(self._evaluations, scores)
        return scores

    def restore_best(self) -> None:
        if self._best_in:
            best = AdaptiveModel.load(self._best_in, "cpu")
            self._adaptive.load_state_dict(best.state_dict(), strict=False)  # it has no pooler, which is never trained
