"""Samples as prompts and answers, and what a batch of them occupies and costs when it holds each prompt once."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from evenbatch._support.checks import array_of
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._labels import label_codes
from evenbatch.planning._problem import Problem
from evenbatch.planning._sorting import numbered
from evenbatch.planning._stats import Usage

SIZE, COST, COUNT = range(3)  # the columns of a load


class Answers(NamedTuple):
    """A batch's load is that of its answers, and of each of their prompts once."""

    prompts: Ints  # (answers,)
    loads: Floats  # (answers, 3)
    prompt_loads: Floats  # (prompts, 3)
    room: float
    max_samples: float

    def batch_loads(self, owners: Ints, batches: int) -> Floats:
        """The load of each batch, given each answer's."""
        firsts = numbered(owners * len(self.prompt_loads) + self.prompts)[1]
        loads = self.loads.copy()
        loads[firsts] += self.prompt_loads[self.prompts[firsts]]
        return np.column_stack([np.bincount(owners, column, batches) for column in loads.T]).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Prompts:
    codes: Ints  # (samples,) the number of each one's prompt
    sizes: Floats  # (prompts,)

    def answers(self, problem: Problem, samples: Ints) -> Answers:
        """An answer costs what its sample does, less its prompt. That leaves it its attention to the prompt."""
        (dimension,), prompts = problem.dimensions, self.codes[samples]
        prompt_costs = dimension.cost(self.sizes) - dimension.cost.per_sample
        prompt_loads = np.column_stack([self.sizes, prompt_costs, np.zeros(len(self.sizes))])
        sizes = problem.sizes[samples, 0].astype(np.float64)
        loads = np.column_stack([sizes, dimension.cost(sizes), np.ones(len(sizes))]) - prompt_loads[prompts]
        room = float(np.floor(dimension.room))
        return Answers(prompts, loads, prompt_loads, room, float(problem.options.max_samples or np.inf))

    def usage(self, unshared: Usage, problem: Problem, indices: Ints, offsets: Ints) -> Usage:
        owners = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        sizes, costs, _ = self.answers(problem, indices).batch_loads(owners, len(offsets) - 1).T
        occupied = problem.dimensions[0].rounded(sizes)
        return replace(unshared, size_sums=sizes[None], occupied=occupied[None], useful=costs, batch_costs=costs)


def prompts_of(labels: Any, prompt_sizes: Any, problem: Problem) -> Prompts:
    """Check `plan_step`'s two arguments."""
    if labels is None or prompt_sizes is None:
        raise ValueError("prompts and prompt_sizes go together. Pass both, with an entry for each sample.")
    sizes = problem.sizes[:, 0]
    if len(problem.dimensions) > 1 or problem.dimensions[0].padded or (sizes % 1 != 0).any():
        raise ValueError(
            'Only a packed row of tokens can share a prompt. Pass layout="packed" and one whole size for each sample, '
            "or leave prompts out."
        )
    codes = label_codes("prompts", labels, len(sizes))
    given = array_of(prompt_sizes, "prompt_sizes")
    if given.shape != sizes.shape or given.dtype.kind not in "iuf":
        raise ValueError(
            f"prompt_sizes holds {given.dtype} values in the shape {given.shape}, and sizes has {len(sizes):,} "
            "samples. Pass the size of each sample's prompt."
        )
    given = given.astype(np.float64)
    if (wrong := ~((given >= 0) & (given <= sizes) & (given == np.floor(given)))).any():
        sample = int(wrong.argmax())
        raise ValueError(
            f"prompt_sizes[{sample}] is {given[sample]:g}, and sizes[{sample}] is {sizes[sample]:g}. Pass whole "
            "sizes, with each sample's including its prompt's."
        )
    firsts = numbered(codes)[1]
    if (wrong := given != given[firsts][codes]).any():
        sample = int(wrong.argmax())
        first = firsts[codes[sample]]
        raise ValueError(
            f"Samples {first} and {sample} have the same prompt, but its sizes are {given[first]:g} and "
            f"{given[sample]:g}. Give each distinct prompt a label of its own."
        )
    return Prompts(codes, given[firsts])
