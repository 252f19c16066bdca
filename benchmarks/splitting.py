"""Context parallelism. Each function yields a table's heading, then its rows. As a script, it is one of the ranks."""

import json
import sys
import time
from functools import partial

import corpora
import numpy as np
from clock import spread, timed
from quick import amount
from ranks import on_ranks

import evenbatch as eb

LONGEST = 131_072
TIMED_BUDGET, ROUNDS = amount((8192, 3), (512, 1))


def split_plans():
    yield (
        *("budget, ranks, block", "whole samples", "split", "fill", "the most possible"),
        *("keys sent", "samples split", "time ÷ whole samples'"),
    )
    sizes = corpora.long_tail(7.5, 1.5, LONGEST)
    cases = [(LONGEST, ranks, ranks) for ranks in (8, 64, 1024)] + [(32_768, 64, 64), (32_768, 1024, 1024)]
    for budget, ranks, block in [*cases, (32_768, 64, 8)]:
        options = {"layout": "packed", "ranks": ranks, "cost": corpora.LONG_COST}
        whole = partial(eb.plan, sizes, LONGEST, **options)  # no smaller budget holds them
        split = partial(eb.plan, sizes, budget, context_parallel=block, **options)
        plan, before = split(), _level_and_fair(whole().stats())
        stats, (seconds, seconds_whole) = plan.stats(), timed(split, whole, rounds=5, clock=time.process_time)
        most = sizes.sum() / (-(-sizes.sum() // (budget * ranks)) * budget * ranks)
        yield (
            f"{budget:,}, {ranks:,}, {block:,}",
            before if budget == LONGEST else "refused",
            _level_and_fair(stats),
            *(f"{stats.fill:.2%}", f"{most:.2%}", f"{stats.keys_sent:.2f}", f"{_share_split(plan):.1%}"),
            spread(seconds / seconds_whole, ".1f"),
        )


def _level_and_fair(stats):
    return f"{stats.step_efficiency:.1%}, {stats.unfairness:.1f}"


def _share_split(plan):
    from evenbatch.planning._internal import blocks_of

    samples, _, starts, _ = blocks_of(plan).pieces(plan.indices, plan.offsets).T
    return len(np.unique(samples[starts > 0])) / len(plan.indices)


def split_step():
    yield "ranks, samples, longest", "turns", "the fewest", "efficiency by turns", "keys sent", "time, ms"
    for ranks, samples, longest in ((8, 256, 65_536), (64, 1024, LONGEST)):
        rows = []
        for seed in range(3):
            sizes = np.random.default_rng(seed).lognormal(np.log(2000), 1.3, samples).clip(1, longest).astype(int)
            options = {"layout": "packed", "ranks": ranks, "cost": corpora.LONG_COST, "context_parallel": "all"}
            job = partial(eb.plan_step, sizes, 8192, **options)
            plan, fewest = job(), -(-sizes.sum() // (8192 * ranks))
            stats, seconds = plan.stats(), np.median(timed(job, clock=time.process_time))
            rows.append([plan.slots / ranks, fewest, stats.step_efficiency, stats.keys_sent, 1000 * seconds])
        turns, fewest, efficiency, keys, milliseconds = np.transpose(rows)
        yield (
            f"{ranks}, {samples:,}, {longest:,}",
            *(f"{turns.mean():.1f}", f"{fewest.mean():.1f}", spread(efficiency, ".1%")),
            *(f"{keys.mean():.1f}", f"{milliseconds.mean():.0f}"),
        )


def split_training():
    yield "measure", "ratio", "what the plans' costs predict"
    for ranks, job, measure in (
        (2, "few_long", "speed-up over `fair=True` and whole samples: short samples, and one in 100 of the budget"),
        (2, "log_normal", "the same on the long contexts, 16 times shorter"),
        (2, "unsplit", "time of a turn of 8,192 tokens a rank that splits nothing ÷ that with no context parallelism"),
        (2, "small_unsplit", "the same for 2,048 tokens"),
        (4, "peak", "a rank's peak of activations for a sample of 4 × the budget ÷ one process's"),
    ):
        ratios, predicted = json.loads(on_ranks(ranks, __file__, job).splitlines()[-1])
        yield measure, spread(ratios, ".3f"), "" if predicted is None else f"{predicted:.2f}"


def _llama(width, layers):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from evenbatch.tensors import padding_free

    torch.manual_seed(0)
    heads = {"num_attention_heads": width // 32, "num_key_value_heads": width // 64}
    shape = {"hidden_size": width, "intermediate_size": 7 * width // 2, "num_hidden_layers": layers, **heads}
    return padding_free(LlamaForCausalLM(LlamaConfig(vocab_size=256, max_position_embeddings=8192, **shape))).train()


def _train(model, lengths, real=True):
    """Both sides score as `lm train` does, with no whole logits."""
    import torch

    from evenbatch.tensors import concat
    from evenbatch.tensors._internal import score_targets

    batch = concat([{"input_ids": torch.arange(length) % 256} for length in lengths])
    (score_targets(model, batch, batch["input_ids"], summed=True).log_probs * real).backward()


def _few_long():
    sizes = np.random.default_rng(0).lognormal(np.log(100), 1, amount(800, 40)).clip(2, TIMED_BUDGET).astype(int)
    sizes[::100] = TIMED_BUDGET
    return _speed_up(sizes)


def _log_normal():
    return _speed_up(np.maximum(corpora.long_tail(7.5, 1.5, LONGEST)[: amount(1000, 200)] * TIMED_BUDGET // LONGEST, 2))


def _speed_up(sizes):
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    from evenbatch.distributed import context_parallel
    from evenbatch.training import calibrate

    whole, split, budget = _llama(64, 2), _llama(64, 2), TIMED_BUDGET
    cost = calibrate(lambda indices: _train(whole, sizes[indices]), sizes, budget, rounds=1)
    options = {"layout": "packed", "cost": cost, "fair": True}
    samplers = [eb.BatchSampler(sizes, budget, context_parallel=block, **options) for block in (1, "all")]
    models = [DistributedDataParallel(model) for model in (whole, context_parallel(split, samplers[1]))]
    _train(models[1], [budget // (1 + dist.get_rank())])

    def epoch(model, sampler):
        for step in sampler.steps(sampler):
            _train(model, sizes[step.batches[0]], step.real[0])
        dist.barrier()

    seconds = timed(*(partial(epoch, *pair) for pair in zip(models, samplers, strict=True)), rounds=ROUNDS)
    before, after = (sampler.plan.stats().step_efficiency for sampler in samplers)
    return seconds[0] / seconds[1], after / before


def _unsplit(repeats, rounds):
    from torch.nn.parallel import DistributedDataParallel

    from evenbatch.distributed import context_parallel

    lengths = [512, 384, 256, 256, 192, 192, 128, 128] * repeats
    sampler = eb.BatchSampler(lengths * 2, sum(lengths), layout="packed", context_parallel="all")
    models = [DistributedDataParallel(model) for model in (_llama(128, 4), context_parallel(_llama(128, 4), sampler))]
    seconds = timed(*(partial(_train, model, lengths) for model in models), rounds=2 + 5 * rounds)[:, 2:]
    plain, wrapped = np.median(seconds.reshape(2, 5, rounds), axis=2)
    return wrapped / plain, None


def _peak():
    import torch.distributed as dist

    from evenbatch.distributed import context_parallel
    from evenbatch.distributed._internal import gathered

    length, model = amount(4096, 256), _llama(256, 4)
    model.activation_checkpointing_enable({"use_reentrant": False})
    _train(model, [8])  # the gradients are no activations
    alone = _peak_bytes(partial(_train, model, [length])) if dist.get_rank() == 0 else None
    sampler = eb.BatchSampler([length], length // 4, layout="packed", cost=eb.Cost(quadratic=1e-3), context_parallel=4)
    context_parallel(model, sampler)
    (step,) = sampler.steps(sampler)
    peaks = gathered(_peak_bytes(partial(_train, model, [length], step.real[0])))
    return np.array(peaks) / gathered(alone)[0], None


def _peak_bytes(work):
    import torch
    from budgets import peak_bytes

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    return peak_bytes(profile)


if __name__ == "__main__":
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    jobs = {"few_long": _few_long, "log_normal": _log_normal, "peak": _peak}
    jobs |= {"unsplit": partial(_unsplit, amount(4, 1), ROUNDS), "small_unsplit": partial(_unsplit, 1, 2 * ROUNDS)}
    ratios, predicted = jobs[sys.argv[1]]()
    if torch.distributed.get_rank() == 0:
        print(json.dumps([ratios.tolist(), predicted]))
    torch.distributed.destroy_process_group()
