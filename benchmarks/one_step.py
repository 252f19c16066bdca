"""`eb.plan_step` beside verl's partitioner, and with shared prompts. Each function yields a heading, then rows."""

import math
from functools import partial
from itertools import count

import corpora
import numpy as np
import verl_peer
from clock import median_times

import evenbatch as eb


def verl_step(partition, sizes, budget, ranks, only=None):
    """As its trainer does: equal counts for the ranks, and then more batches on all of them until every batch fits."""
    work = 24576 * sizes + sizes**2
    shares = [np.array(share) for share in partition(work.tolist(), ranks, equal_size=True)]
    for batches in count(max(math.ceil(sizes[share].sum() / budget) for share in shares)):
        split = [[share[one] for one in partition(work[share].tolist(), batches, False)] for share in shares[:only]]
        if all(sizes[batch].sum() <= budget for own in split for batch in own):
            return [sorted(own, key=lambda batch: -work[batch].sum()) for own in split]


def _figures(by_rank, sizes):
    paid = np.array([[corpora.LONG_COST(sizes[batch]).sum() for batch in own] for own in by_rank])
    totals = paid.sum(axis=1)
    return paid.shape[1], f"{totals.mean() / paid.max(axis=0).sum():.2%}", f"{totals.mean() / totals.max():.2%}"


def one_step():
    yield "samples, budget, ranks", "method", "batches a rank", "efficiency by turns", "level totals", "time", "÷ ours"
    partition = verl_peer.functions().get_seqlen_balanced_partitions
    for name, samples, budget, ranks in corpora.ONE_STEP:
        sizes = corpora.step_sizes(name, samples)
        ours = partial(eb.plan_step, sizes, budget, layout="packed", ranks=ranks, cost=corpora.LONG_COST)
        theirs, step = partial(verl_step, partition, sizes, budget, ranks), ours()
        own, whole, one_rank = median_times(ours, theirs, partial(theirs, only=1), rounds=7)
        case = f"{samples:,} {name if isinstance(name, str) else f'rollouts up to {name:,}'}, {budget:,}, {ranks}"
        ratios = f"{whole / own:.0f} × ({one_rank / own:.1f} ×)"
        yield case, "verl", *_figures(theirs(), sizes), f"{whole * 1e3:.0f} ms ({one_rank * 1e3:.0f} ms)", ratios
        yield case, "evenbatch", *_figures(map(step.batches, range(ranks)), sizes), f"{own * 1e3:.1f} ms", ""


def shared_prompts():
    yield (
        "prompts × answers, answers' lengths, budget",
        "planned",
        "batches a rank",
        "tokens ÷ the fewest",
        "efficiency",
    )
    cases = (64, 8, (50, 500), 16_384), (1, 512, (50, 500), 16_384), (5, 64, (50, 500), 16_384)
    for groups, answers, lengths, budget in (*cases, (64, 8, (100, 16_000), 20_480)):
        sizes, prompts, prompt_sizes = corpora.rollouts(groups, answers, lengths)
        case = f"{groups} × {answers}, {lengths[0]} to {lengths[1]:,}, {budget:,}"
        ways = {"as whole samples": {}, "with `prompts`": {"prompts": prompts, "prompt_sizes": prompt_sizes}}
        for name, options in ways.items():
            step = eb.plan_step(sizes, budget, layout="packed", ranks=8, cost=corpora.LONG_COST, **options)
            tokens = sum(_shared(batch, sizes, prompts, prompt_sizes) for batch in step.batches())
            ratio = tokens / _shared(np.arange(len(sizes)), sizes, prompts, prompt_sizes)
            priced = corpora.LONG_COST(sizes), prompts, corpora.LONG_COST(prompt_sizes)
            costs = [_shared(batch, *priced) for batch in step.batches()]
            efficiency = np.mean(costs) / np.reshape(costs, (-1, 8)).max(axis=1).mean()
            yield case, name, step.slots // 8, f"{ratio:.2f}", f"{efficiency:.1%}"


def _shared(batch, sizes, prompts, prompt_sizes):
    """What a batch computes if it has each prompt once."""
    firsts = batch[np.unique(prompts[batch], return_index=True)[1]]
    return (sizes[batch] - prompt_sizes[batch]).sum() + prompt_sizes[firsts].sum()
