"""The budget from memory.

Three searches run real batches: single samples up to the longest, batches of the longest samples, and batches of the
most. Images and audio add a fourth. Each starts small, and the budget is the least of their answers.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.optim import Optimizer

from evenbatch._support.checks import array_of, checked_sizes, flag, number, one_of, whole
from evenbatch._support.launch import process_group
from evenbatch._support.types import Floats, Layout, Oversize
from evenbatch.distributed._internal import gathered
from evenbatch.training.budget._climb import Climb, Room
from evenbatch.training.budget._ladders import Ladder, WorstBatches
from evenbatch.training.budget._messages import bytes_in, in_words
from evenbatch.training.budget._meters import Alive, meter_for
from evenbatch.training.budget._optimizer import OptimizerMemory, optimizer_memory
from evenbatch.training.budget._trial import Trial

_log = logging.getLogger("evenbatch")
_TARGET, _LIMIT = 0.94, 0.97  # of `memory`. The rest is for batches of one size that differ in their content
_FIRST_SAMPLE = 1 / 32  # of the longest
_FIRST_COUNT = 4  # of the shortest samples
_HOPELESS = 4  # × `memory`. A batch that is predicted to need more is not tried
_SAVE_MEMORY = "recompute activations (--recompute), train an adapter (--lora), or shard the model (--shard)"


def find_budget(
    step: Callable[[list[int]], object],
    sizes: ArrayLike,
    *,
    layout: Layout = "padded",
    memory: float | str | None = None,
    optimizer: Optimizer | None = None,
    max_samples: int | None = None,
    multiple_of: int = 1,
    oversize: Oversize = "error",
    most: float | None = None,
    accumulates: bool = True,
    reserve: float = 0,
    media_sizes: ArrayLike | None = None,
    device: torch.device | str | None = None,
    group: Any = None,
) -> float:
    """Return about the largest budget at which every batch fits in memory. It is an `int` for whole sizes.

    It changes no weight, gradient, buffer or random state. In a process group, every rank must call it. All then run
    the same batches, and get the same budget.

    Args:
        step: Runs the forward and backward pass for a list of sample indices. It must not update the model.
        sizes: One number for each sample.
        layout: As you will pass it to the sampler.
        max_samples: Likewise.
        multiple_of: Likewise.
        memory: The most that the process's tensors may take on the device, weights and gradients included, in bytes
            or as "20GiB". By default it is what the device can give, less a margin. A CPU needs it given.
        optimizer: Room is left for its update, and for the state that it does not have yet.
        oversize: With "drop", samples that do not fit are left over the budget. Otherwise they are an error.
        most: The largest budget that is of any use, such as one rank's part of a step.
        accumulates: False if each step is one batch, so that no gradients are alive while it runs forward.
        reserve: Other bytes that training will take, and that are not taken yet.
        media_sizes: The part of each size that stands for images or audio, which take more memory than text.
        device: By default the GPU that holds trainable weights, or else the CPU.
        group: The data-parallel process group, when that is not the whole world.
    """
    flat, group = _flat_sizes(sizes), process_group(group)
    media = None if media_sizes is None else _media_sizes(media_sizes, len(flat))
    is_padded = one_of("layout", layout, ("padded", "packed")) == "padded"
    count = None if max_samples is None else whole("max_samples", max_samples, least=1)
    multiple = whole("multiple_of", multiple_of, least=1)
    drops = one_of("oversize", oversize, ("error", "drop", "alone")) == "drop"
    most = math.inf if most is None else number("most", most, "Pass a budget above zero.", least=1e-200)
    is_whole = bool(np.all(flat % 1 == 0))
    most = float(np.ceil(most)) if is_whole else most
    reserve = number("reserve", reserve, "Pass a number of bytes, zero or more.", least=0)

    alive = Alive.now()
    device = _device_of(alive) if device is None else torch.device(device)
    meter = meter_for(device, alive)
    allowed = min(gathered(meter.allowed(None if memory is None else bytes_in(memory)), group))
    of_optimizer = OptimizerMemory() if optimizer is None else optimizer_memory(optimizer, meter)

    with Trial(step, meter, of_optimizer.state + reserve, flag("accumulates", accumulates), group) as trial:
        trial.isolate(alive, device)
        del alive  # it would keep alive whatever the step replaces
        search = _Search(trial, allowed, lambda sizes: WorstBatches(sizes, is_padded, count, multiple, media), flat)
        search.check_model_fits(max(gathered(of_optimizer.temporary, group)))
        least, largest = search.budgets(most, drops)

    budget = _plain_number(largest, least, most)
    budget = math.floor(budget) if is_whole else budget
    _log.info("The budget is %s, for %s of memory.", f"{budget:,.10g}", in_words(allowed))
    return budget


class _Search:
    def __init__(self, trial: Trial, memory: int, batches_of: Callable[[Floats], WorstBatches], sizes: Floats) -> None:
        self._trial, self._memory, self._batches_of, self._sizes = trial, memory, batches_of, sizes
        self._single = batches_of(sizes).single()
        self._first_rung = max(self._single.rung_within(_FIRST_SAMPLE * self._single.occupied[-1]), 0)
        trial.peak_of(self._single.batch(self._first_rung))  # it makes the gradients, and whatever is made only once
        self._room = Room(trial.idle(), _TARGET * memory, _LIMIT * memory)

    def check_model_fits(self, for_update: float) -> None:
        if (need := self._trial.before_update() + for_update) > self._memory:
            raise ValueError(
                f"With no batch at all, the weights, gradients and optimiser need {in_words(need)}, and the memory is "
                f"{in_words(self._memory)}. Allow more memory, train an adapter (--lora), or shard the model over "
                "several GPUs (--shard)."
            )

    def budgets(self, most: float, drops: bool) -> tuple[float, float]:
        """The least budget that holds the longest sample, and the largest that memory holds."""
        singles = Climb(self._single, self._trial.peak_of, self._room)
        top = len(self._single.occupied) - 1
        longest = float(self._single.occupied[top])
        fitting = singles.largest_budget(self._first_rung, longest)
        if (need := self._need(singles, top)) > self._memory:
            if not drops or self._single.rung_within(fitting) < 0:
                raise self._too_long(need)
            kept = self._batches_of(np.where(self._sizes <= fitting, self._sizes, 0))
            return 0, self._with_most_media(kept, 0, self._with_most_samples(kept, 0, min(fitting, most)))

        batches = self._batches_of(self._sizes)
        ladder = batches.longest()
        of_longest = Climb(ladder, self._trial.peak_of, self._room, singles.anchor_for_more_samples())
        of_longest.peaks[0] = need
        budget = max(of_longest.largest_budget(0, min(most, ladder.occupied[-1])), longest)
        budget = self._with_most_samples(batches, longest, budget)
        budget = self._with_most_media(batches, 0 if drops else longest, budget)
        return longest if budget >= longest else 0, budget

    def _with_most_media(self, batches: WorstBatches, least: float, budget: float) -> float:
        """In a smaller budget, other samples may make the batch with the most, so those are tried in turn."""
        of_text = budget
        tried: list[Ladder] = []
        while (ladder := batches.most_media(budget)) is not None:
            rung = ladder.rung_within(budget)
            if any(earlier.batch(rung) == ladder.batch(rung) for earlier in tried):
                break
            tried.append(ladder)
            climb = Climb(ladder, self._trial.peak_of, self._room)
            largest = max(climb.largest_budget(0, budget), climb.budget_past_top(of_text))
            if largest < least and (rung := ladder.rung_within(least)) >= 0:
                self._check_media_fit(climb, rung)
            budget = min(budget, max(largest, least))
        return budget

    def _check_media_fit(self, climb: Climb, rung: int) -> None:
        if (need := self._need(climb, rung)) > self._memory:
            batch = climb.ladder.batch(rung)
            raise ValueError(
                f"A budget that holds the longest sample also holds {len(batch):,} with many images or much audio, "
                f"such as sample {batch[0]:,}. That batch needs {_need_in_words(need, self._memory)}. Leave the "
                f"longest samples out (oversize='drop'). Or allow more memory, {_SAVE_MEMORY}."
            )

    def _with_most_samples(self, batches: WorstBatches, least: float, budget: float) -> float:
        ladder = batches.most()
        of_most = Climb(ladder, self._trial.peak_of, self._room)
        first_rung = min(_FIRST_COUNT - 1, ladder.rung_within(budget))
        if first_rung < 1:  # no two samples share a batch
            return budget
        largest = of_most.largest_budget(first_rung, budget)
        if largest < least and (need := self._need(of_most, rung := ladder.rung_within(least))) > self._memory:
            fitting = len(ladder.batch(max(ladder.rung_within(largest), 0)))
            raise ValueError(
                f"A budget that holds the longest sample also holds {len(ladder.batch(rung)):,} short ones, which need "
                f"{_need_in_words(need, self._memory)}. Pass max_samples={fitting} (--max-samples {fitting})."
            )
        return max(largest, least)

    def _need(self, climb: Climb, rung: int) -> float:
        """The peak of a batch that has to fit. A prediction alone refuses it only if that is hopeless."""
        predicted = climb.predicted_peak(climb.ladder.occupied[rung])
        if rung not in climb.peaks and predicted > _HOPELESS * self._memory:
            return predicted
        peak = climb.peak(rung)
        return predicted if peak == math.inf and predicted > self._memory else peak

    def _too_long(self, need: float) -> ValueError:
        sample = self._single.batch(len(self._single.occupied) - 1)[0]
        return ValueError(
            f"sizes[{sample}] is {self._sizes[sample]:,.10g}, and that sample alone needs "
            f"{_need_in_words(need, self._memory)}. Cut long samples (--context or Chunks), or leave them out "
            f"(oversize='drop'). Or allow more memory, {_SAVE_MEMORY}."
        )


def _need_in_words(need: float, memory: int) -> str:
    amount = "more than the device has" if need == math.inf else f"about {in_words(need)}"
    return f"{amount}, with the model. The memory is {in_words(memory)}"


def _flat_sizes(sizes: ArrayLike) -> Floats:
    table = checked_sizes(array_of(sizes))
    if table.shape[1] != 1:
        raise ValueError(f"sizes has {table.shape[1]} dimensions, and memory gives only one budget. Pass the budgets.")
    if not table.any():
        raise ValueError("No size is above zero, so there is no budget to find. Pass the samples' sizes.")
    return table[:, 0].astype(float)


def _media_sizes(media_sizes: ArrayLike, count: int) -> Floats:
    table = checked_sizes(array_of(media_sizes))
    if table.shape != (count, 1):
        raise ValueError(f"media_sizes has the shape {np.shape(media_sizes)}. Give {count:,} numbers, as sizes has.")
    return table[:, 0].astype(float)


def _device_of(alive: Alive) -> torch.device:
    devices = {tensor.device for tensor in alive.trainable() if not tensor.is_cpu}
    if len(devices) > 1:
        raise ValueError(f"There are weights on {len(devices)} devices. Pass the one that fills first as device.")
    return devices.pop() if devices else torch.device("cpu")


def _plain_number(budget: float, least: float, most: float) -> float:
    """Three digits are as much as was measured."""
    if budget >= most:
        return float(max(budget, least))
    unit = 10.0 ** (math.floor(math.log10(budget)) - 2)
    return float(max(round(budget // unit * unit, 10), least))
