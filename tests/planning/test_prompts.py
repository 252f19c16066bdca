"""One step whose batches pay for each prompt once."""

import pickle

import numpy as np
import pytest
import torch
from corpora import LONG_COST, rollouts
from transformers import LlamaConfig, LlamaForCausalLM

import evenbatch as eb
from evenbatch.tensors import log_probs

from support.oracle import batches_of


def shared(batch, sizes, prompts, prompt_sizes, cost=None):
    """The tokens that a batch computes, or their cost, from the definition."""
    cost = cost or eb.Cost()
    once = {prompts[sample]: cost(prompt_sizes[sample]) - cost.per_sample for sample in batch}
    return sum(once.values()) + sum(cost(sizes[sample]) - once[prompts[sample]] for sample in batch)


def planned(sizes, prompts, prompt_sizes, budget=16_384, **options):
    options = {"layout": "packed", "ranks": 8, "cost": LONG_COST} | options
    return eb.plan_step(sizes, budget, prompts=prompts, prompt_sizes=prompt_sizes, **options)


def parts(step, prompts):
    return sum(len(set(prompts[batch])) for batch in step.batches())


@pytest.mark.parametrize("cases", [250, pytest.param(5000, marks=pytest.mark.long)])
def test_every_sample_is_planned_within_the_budget_and_in_no_more_turns_than_without_prompts(cases):
    rng = np.random.default_rng(7)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    for _ in range(cases):
        prompts = rng.integers(pick(1, 3, 20, 500), size=pick(0, 1, 2, 7, 40, 150))
        prompt_sizes = rng.integers(pick(1, 5, 30, 51), size=500)[prompts]
        sizes = prompt_sizes + rng.integers(pick(1, 3, 20, 51), size=len(prompts))
        options = {
            "layout": "packed",
            "ranks": pick(1, 2, 3, 8),
            "cost": pick(eb.Cost(), eb.Cost(quadratic=0.02), eb.Cost(per_sample=3), eb.Cost(per_sample=1, linear=0)),
            "max_samples": pick(None, None, 1, 3, 20),
            "multiple_of": pick(1, 1, 8),
            "oversize": pick("drop", "alone"),
            "min_batches": pick(1, 1, 5),
            "batches_multiple_of": pick(1, 1, 3),
        }
        budget, case = pick(50, 104, 104.5, 400), (sizes, prompts, prompt_sizes)
        step, room = planned(*case, budget, **options), budget // options["multiple_of"] * options["multiple_of"]
        batches, turns = batches_of(step), step.slots // options["ranks"]
        kept = np.flatnonzero((sizes <= room) | (options["oversize"] == "alone")).tolist()
        assert sorted(sample for batch in batches for sample in batch) == kept
        assert all(shared(batch, *case) <= room or len(batch) == 1 for batch in batches)
        assert max(map(len, batches)) <= (options["max_samples"] or len(sizes))
        assert batches.count([]) == max(step.slots - len(kept), 0)
        assert step.slots <= eb.plan_step(sizes, budget, **options).slots
        assert turns >= options["min_batches"] and turns % options["batches_multiple_of"] == 0

        costs = np.array([shared(batch, *case, options["cost"]) for batch in batches], float).reshape(turns, -1)
        time = costs.max(axis=1).sum() * options["ranks"]
        stats = pickle.loads(pickle.dumps(step)).stats()
        assert stats.step_efficiency == pytest.approx(costs.sum() / time if time else 1)
        assert stats.fill == pytest.approx(sum(shared(batch, *case) for batch in batches) / budget / step.slots)


@pytest.mark.parametrize("seed", range(5))
def test_rollouts_take_the_fewest_tokens_and_turns(seed):
    case = rollouts(seed=seed)
    step, fewest = planned(*case), shared(range(512), *case)
    assert sum(shared(batch, *case) for batch in step.batches()) <= 1.01 * fewest
    assert step.slots == 8 * -(-fewest // (8 * 16_384))
    assert step.stats().step_efficiency >= 0.99


@pytest.mark.parametrize("scale", [8, pytest.param(1, marks=pytest.mark.long)])
def test_log_probs_runs_the_tokens_that_were_planned(scale):
    sizes, prompts, prompt_sizes = rollouts()
    sizes, prompt_sizes = sizes // scale, prompt_sizes // scale
    case = sizes, prompts, prompt_sizes
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, counted = LlamaForCausalLM(LlamaConfig(vocab_size=576, **shape)), []

    def sample(index):
        ids = [prompts[index]] * prompt_sizes[index] + [64 + index] * (sizes[index] - prompt_sizes[index])
        return {"input_ids": np.array(ids), "labels": np.array([-100] * (len(ids) - 1) + ids[-1:])}

    log_probs(model, [sample(0)])  # which first tries the model on a few tokens
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: counted.append(inputs[0].shape[-2]))
    step = planned(*case, budget=16_384 // scale)
    with torch.no_grad():
        for batch in step.batches():
            log_probs(model, list(map(sample, batch)))
    assert counted == [shared(batch, *case) for batch in step.batches()]
    assert max(counted) <= 16_384 // scale
    assert sum(counted) <= 1.05 * shared(range(512), *case)
    assert len(counted) == 16


def test_one_prompt_with_many_answers_is_in_every_batch():
    step = planned(*rollouts(1, 512))
    assert step.slots == 16
    assert step.stats().step_efficiency >= 0.99


def test_fewer_prompts_than_ranks_are_divided_only_as_far_as_they_level_the_ranks():
    case = rollouts(5, 64)
    step = planned(*case)
    assert (step.slots, step.stats().empty_slots) == (8, 0)
    assert parts(step, case[1]) <= 5 + 7
    assert step.stats().step_efficiency >= 0.97


def test_a_prompt_that_would_leave_the_ranks_uneven_is_divided_and_no_other():
    prompts = np.repeat(np.arange(4), [40, 2, 2, 2])
    step = planned(np.full(46, 300), prompts, np.full(46, 100), ranks=2)
    assert parts(step, prompts) == 5
    assert step.stats().step_efficiency >= 0.97


def test_a_prompt_is_not_divided_where_computing_it_again_takes_longer_than_waiting():
    prompts = np.repeat([0, 1], [8, 4])
    assert parts(planned(np.full(12, 2100), prompts, np.full(12, 2000), ranks=2), prompts) == 2


def test_answers_of_16000_tokens_are_level():
    case = rollouts(lengths=(100, 16_000))
    step = planned(*case, budget=20_480)
    assert max(shared(batch, *case) for batch in step.batches()) <= 20_480
    assert step.slots <= eb.plan_step(case[0], 20_480, layout="packed", ranks=8).slots
    assert step.stats().step_efficiency >= 0.98


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_sizes": None}, "go together"),
        ({"prompts": None}, "go together"),
        ({"layout": "padded"}, 'layout="packed"'),
        ({"sizes": [4, 5.5, 6]}, "one whole size"),
        ({"prompts": ["a", "b"]}, "prompts has 2 labels"),
        ({"prompt_sizes": [2, 3]}, "size of each sample's prompt"),
        ({"prompt_sizes": [2, 2, 7]}, r"prompt_sizes\[2\] is 7, and sizes\[2\] is 6"),
        ({"prompt_sizes": [2, 3, 3]}, "Samples 0 and 1 have the same prompt"),
        ({"equal_counts": True}, "equal_counts and prompts"),
        ({"context_parallel": "all"}, "context_parallel and prompts"),
    ],
)
def test_what_cannot_share_prompts_is_refused(change, message):
    given = {"sizes": [4, 5, 6], "layout": "packed", "prompts": ["a", "a", "b"], "prompt_sizes": [2, 2, 3]}
    with pytest.raises(ValueError, match=message):
        eb.plan_step(budget=16, **given | change)
