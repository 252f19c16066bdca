"""Haystack's optimiser and trainer, over the one loop."""

import inspect
import logging
import random
from typing import Any

import numpy as np
import torch
import transformers
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from evenbatch._support.checks import one_of
from evenbatch._support.types import Source
from evenbatch.compat._refuse import refuse
from evenbatch.compat.haystack._data import DataSilo
from evenbatch.compat.haystack._model import AdaptiveModel, one_device
from evenbatch.compat.haystack._stopping import EarlyStopping, Stop, WatchedTask
from evenbatch.tasks.qa import AnswerTask, QuestionTask
from evenbatch.training import Settings, evaluate, fit

_SCHEDULES = {
    "LinearWarmup": "get_linear_schedule_with_warmup",
    "ConstantWarmup": "get_constant_schedule_with_warmup",
    "Constant": "get_constant_schedule",
    "CosineWarmup": "get_cosine_schedule_with_warmup",
    "CosineWarmupWithRestarts": "get_cosine_with_hard_restarts_schedule_with_warmup",
}
_log = logging.getLogger("evenbatch")
_seed = 0  # the last that `set_all_seeds` was given


def set_all_seeds(seed: int, deterministic_cudnn: bool = False) -> None:
    """Seed Python, NumPy and PyTorch. A `Trainer` that is made later takes its shuffle and dropout from this seed."""
    global _seed
    _seed = seed
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.manual_seed(seed)
    if deterministic_cudnn:
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False


def initialize_device_settings(
    use_cuda: bool | None = None, local_rank: int = -1, **others: object
) -> tuple[torch.device, int]:
    """Return the device, and the number of GPUs that this process uses: one or none."""
    refuse("initialize_device_settings", {"local_rank": None if local_rank == -1 else local_rank, **others})
    gpu = use_cuda is not False and torch.cuda.is_available()
    return torch.device("cuda" if gpu else "cpu"), int(gpu)


def initialize_optimizer(
    model: AdaptiveModel,
    n_batches: int,
    n_epochs: int,
    device: Any,
    learning_rate: float,
    optimizer_opts: dict[str, Any] | None = None,
    schedule_opts: dict[str, Any] | None = None,
    *,
    grad_acc_steps: int = 1,
    use_amp: bool | str | None = None,
    **others: object,
) -> tuple[AdaptiveModel, Optimizer, LRScheduler]:
    """Return the model, an optimiser and a schedule for `n_epochs` of `n_batches` each.

    By default they are AdamW, with a linear warm-up over a tenth of the steps and then a linear decay.
    As in Haystack, it is `Trainer` that acts on `use_amp`.
    """
    refuse("initialize_optimizer", others)
    _is_mixed(use_amp)
    chosen = {**(optimizer_opts or {"name": "AdamW", "weight_decay": 0.01}), "lr": learning_rate}
    optimizer = _optimizer(model.to(one_device(device)), chosen)
    steps = -(-n_batches // grad_acc_steps) * n_epochs
    return (
        model,
        optimizer,
        _schedule(optimizer, dict(schedule_opts or {"name": "LinearWarmup", "num_warmup_steps": steps / 10}), steps),
    )


def _optimizer(model: AdaptiveModel, options: dict[str, Any]) -> Optimizer:
    name, spared = str(options.pop("name", None)), options.pop("no_decay", None) or []
    kind: Any = getattr(torch.optim, name, None)
    if not hasattr(kind, "step"):
        raise ValueError(f"optimizer_opts has the name {name!r}. Pass the name of a class in torch.optim.")
    if options.get("correct_bias") is True:
        del options["correct_bias"]
    _check_known("optimizer_opts", options, kind)
    groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "weight_decay": 0.0}]
    for path, parameter in model.named_parameters():
        groups[any(part in path for part in spared)]["params"].append(parameter)
    return kind([group for group in groups if group["params"]], **options)


def _schedule(optimizer: Optimizer, options: dict[str, Any], steps: int) -> LRScheduler:
    name, steps = str(options.pop("name", None)), options.pop("num_training_steps", steps)
    make: Any = (
        getattr(transformers, _SCHEDULES[name]) if name in _SCHEDULES else getattr(torch.optim.lr_scheduler, name, None)
    )
    if make is None:
        raise ValueError(
            f"schedule_opts has the name {name!r}. Pass one of {list(_SCHEDULES)}, or a class of PyTorch's."
        )
    if "warmup_proportion" in options:
        options.setdefault("num_warmup_steps", int(options.pop("warmup_proportion") * steps))
    if "num_training_steps" in inspect.signature(make).parameters:
        options["num_training_steps"] = steps
    _check_known("schedule_opts", options, make)
    return make(optimizer, **options)


def _check_known(owner: str, options: dict[str, Any], function: Any) -> None:
    for name in options.keys() - inspect.signature(function).parameters.keys():
        raise ValueError(f"{owner} does not support {name}={options[name]!r}. Leave {name} out.")


def _is_mixed(use_amp: bool | str | None) -> bool:
    """Older scripts pass one of Apex's levels."""
    if isinstance(use_amp, str):
        return one_of("use_amp", use_amp, ("O0", "O1", "O2", "O3")) != "O0"
    return use_amp is None or bool(use_amp)


class Trainer:
    """Trains a model on a silo's questions, with the optimiser and schedule of `initialize_optimizer`.

    After `train`, `dev_result` and `test_result` hold the last scores on the silo's other two files.
    Unless `use_amp` is off, a GPU that has bf16 uses it. A CPU stays in float32, as in Haystack.
    """

    def __init__(
        self,
        model: AdaptiveModel,
        optimizer: Optimizer,
        data_silo: DataSilo,
        epochs: int,
        n_gpu: int,
        device: Any,
        lr_schedule: LRScheduler | None = None,
        evaluate_every: int = 100,
        *,
        use_amp: bool | str | None = None,
        grad_acc_steps: int = 1,
        early_stopping: EarlyStopping | None = None,
        checkpoint_every: int | None = None,
        checkpoint_root_dir: Source | None = None,
        evaluator_test: bool = True,
        max_grad_norm: float | None = 1.0,
        **others: object,
    ) -> None:
        refuse("Trainer", {"n_gpu": n_gpu > 1 and n_gpu, **others})
        if checkpoint_every and not checkpoint_root_dir:
            raise ValueError("checkpoint_every needs a folder. Pass checkpoint_root_dir.")
        if early_stopping and not (evaluate_every and "dev" in data_silo._questions):
            raise ValueError("early_stopping needs evaluations. Pass evaluate_every, and dev_filename or dev_split.")
        if early_stopping and checkpoint_root_dir:
            raise ValueError("early_stopping cannot be resumed from a checkpoint. Leave it out, or the checkpoints.")
        self.early_stopping = early_stopping
        self.model, self.optimizer, self.lr_schedule, self.data_silo = model, optimizer, lr_schedule, data_silo
        self.global_step, self._tests = 0, evaluator_test
        self.dev_result: dict[str, Any] | None = None
        self.test_result: dict[str, Any] | None = None
        # Haystack counts batches, and the loop counts updates.
        evaluating, saving = (
            -(-(every or 0) // grad_acc_steps) or None for every in (evaluate_every, checkpoint_every)
        )
        self._settings = Settings(
            out=checkpoint_root_dir,
            max_samples=data_silo.batch_size,
            accumulate=grad_acc_steps,
            epochs=epochs,
            clip=max_grad_norm,
            seed=_seed,
            save_every=saving or Settings.save_every,
            evaluate_every=evaluating,
            device=str(one_device(device)),
            precision="auto" if _is_mixed(use_amp) else "fp32",
        )

    def train(self) -> AdaptiveModel:
        """Train the model in place, and return it. With `early_stopping` and its `save_dir`, it is the best one."""
        silo, settings = self.data_silo, self._settings
        questions, shared = silo._questions, (self.model.model, silo.processor.tokenizer, silo.processor._windowing)
        if "train" not in questions:
            raise ValueError("The processor has no train_filename. Pass one.")
        task = QuestionTask(questions["train"], *shared, answerless=None)
        evaluated = settings.evaluate_every and "dev" in questions
        watched = WatchedTask(self.early_stopping, self.model, silo) if self.early_stopping else None
        dev = AnswerTask(questions["dev"], *shared) if watched is None and evaluated else watched
        try:
            result = fit(task, settings, validation=dev, optimizer=self.optimizer, schedule=self.lr_schedule)
            self.global_step, self.dev_result = result.steps, result.validation
        except Stop as stop:
            last = -(-len(silo.loaders["train"] or ()) // settings.accumulate) * (settings.epochs or 1)
            self.global_step = min(stop.evaluations * (settings.evaluate_every or 1), last)
            self.dev_result = stop.scores
            _log.info("Stopped early, after step %d.", self.global_step)
        if watched:
            watched.restore_best()
        if self._tests and "test" in questions:
            test = AnswerTask(questions["test"], *shared)
            self.test_result = evaluate(
                test, None, max_samples=silo.eval_batch_size, device=settings.device, precision=settings.precision
            )
            _log.info("Test: %s", self.test_result)
        return self.model.eval()
