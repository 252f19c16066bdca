"""Measures of any epoch, ours or a peer's. An epoch is a list of steps, and a step a list of batches of indices."""

import numpy as np


def steps_of(plan):
    batches = np.split(plan.indices, plan.offsets[1:-1]) if len(plan) else []
    return [batches[start : start + plan.slots] for start in range(0, len(batches), plan.slots)]


def step_efficiency(steps, sizes, layout, quadratic=0.0):
    """Only the first serving of a sample is useful, so a peer gains nothing by repeating one."""
    costs = sizes + quadratic * sizes.astype(float) ** 2

    def paid(batch):
        return costs[batch].sum() if layout == "packed" else len(batch) * costs[batch].max()

    time = sum(max(paid(batch) for batch in step if len(batch)) for step in steps)
    served = np.unique(np.concatenate([batch for step in steps for batch in step if len(batch)]))
    return costs[served].sum() / (time * max(map(len, steps)))


def pairs_again(first, second, samples):
    """The share of the first epoch's pairs of batch-mates that share a batch in the second too."""

    def owners(steps):
        owner = -1 - np.arange(samples)
        for number, batch in enumerate(batch for step in steps for batch in step):
            owner[batch] = number
        return owner

    def pairs(labels):
        counts = np.unique(labels, return_counts=True)[1]
        return (counts * (counts - 1)).sum()

    before = owners(first)
    return pairs(before * 4 * samples + owners(second)) / pairs(before)


def unfairness(steps, sizes):
    """The deviation of a step's mean size, as a multiple of that in a plain shuffle with as many steps."""
    means = [sizes[np.concatenate(step)].mean() for step in steps]
    held = len(sizes) / len(steps)
    return np.std(means) / (sizes.std() * np.sqrt((1 - held / len(sizes)) / held))
