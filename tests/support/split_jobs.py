"""Context parallelism on real processes, against one process that runs each sample whole and alone."""

import copy
import traceback
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import evenbatch as eb
from evenbatch.distributed import context_parallel
from evenbatch.distributed._internal import gathered, splitting
from evenbatch.tensors import concat, log_probs, pad

from support.gloo import averaging
from support.tiny_models import CAUSAL, GROUPED, made

BUDGET, COST = 32, eb.Cost(quadratic=1 / 24)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def run(names):
    """For each case, None or its traceback."""
    dist.init_process_group("gloo")
    failures = dict.fromkeys(names, "it was not reached")
    for name in names:
        try:
            failures[name] = CASES[name]()
        except BaseException:
            return failures | {name: traceback.format_exc()}
    dist.barrier()
    return failures


def samples_of(lengths):
    """Prompts are masked. The second sample has no target at all, and the first has none in its first half."""
    draws, samples = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        ids, prompt = draws.integers(3, 99, length), length if number == 1 else length // (2 + number)
        samples.append({"input_ids": ids.tolist(), "labels": [-100] * prompt + ids[prompt:].tolist()})
    return samples


def usual_samples(block=None):
    """One fills a block, and one leaves it just room for fillers."""
    room = BUDGET * (block or dist.get_world_size())
    return samples_of([room, 45, room - 13, 51, 33, 30, 20, 17, 12, 9, 9, 7, 5, 4, 3])


def sampler_of(samples, **options):
    sizes = [len(sample["input_ids"]) for sample in samples]
    return eb.BatchSampler(sizes, BUDGET, **{"layout": "packed", "cost": COST, "context_parallel": "all"} | options)


def turns(sampler):
    return [turn for step in sampler.steps(sampler) for turn in zip(step.batches, step.real, strict=True)]


def scores_alone(model, sample):
    ids, labels = torch.tensor([sample["input_ids"]]), torch.tensor(sample["labels"][1:])
    losses = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], labels, reduction="none")
    return -losses[labels != -100]


def targets_in(samples):
    return sum(label != -100 for sample in samples for label in sample["labels"][1:])


def by_loss(model, batch, collate=concat):
    return model(**collate(batch)).loss * targets_in(batch)


def by_log_probs(model, batch):
    return -torch.cat(log_probs(model, batch)).sum()


def assert_trains_alike(plain, wrap, samples=None, summed_loss=by_loss, tolerance=2e-4, **options):
    """Each rank weighs its own loss in its own way, so a gradient that went to the wrong rank would show."""
    samples = samples or usual_samples(options.get("context_parallel"))
    sampler, weight = sampler_of(samples, **options), 1 + dist.get_rank()
    model, weights = wrap(copy.deepcopy(plain), sampler), {}
    for indices, real in turns(sampler):
        batch = [samples[index] for index in indices]
        loss = summed_loss(model, batch)
        (loss * real * weight * sampler.ranks).backward()
        with torch.no_grad():
            expected = -sum(scores_alone(plain, sample).sum() for sample in batch)
        assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
        weights |= dict.fromkeys(indices if real else (), weight)

    weights = {index: weight for share in gathered(weights, options.get("group")) for index, weight in share.items()}
    assert len(weights) == len(samples) and sampler.plan.stats().keys_sent > 0
    sum(-scores_alone(plain, samples[index]).sum() * weight for index, weight in weights.items()).backward()
    pairs = [pair for pair in zip(model.parameters(), plain.parameters(), strict=True) if pair[1].grad is not None]
    gradients = [split.grad.full_tensor() if isinstance(split, DTensor) else split.grad for split, _ in pairs]
    largest = max(whole.grad.abs().max() for _, whole in pairs)
    for gradient, (_, whole) in zip(gradients, pairs, strict=True):
        torch.testing.assert_close(gradient, whole.grad, rtol=tolerance, atol=tolerance * largest)


def in_ddp(model, sampler, **options):
    return DistributedDataParallel(context_parallel(model, sampler), **options)


def in_fsdp(model, sampler):
    for layer in model.get_decoder().layers:
        fully_shard(layer)
    return context_parallel(averaging(fully_shard(model)), sampler)


def recomputing(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


def with_lora(model):
    import peft

    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, adapter)


@contextmanager
def recorded_exchanges(calls):
    """Each call's rows are noted, as (sent, received)."""
    plain = dist.all_to_all_single

    def noted(inbox, outbox, *arguments, **options):
        calls.append((len(outbox), len(inbox)) if inbox.ndim == 3 else "tokens")
        return plain(inbox, outbox, *arguments, **options)

    with mock.patch.object(dist, "all_to_all_single", noted):
        yield


@case
def grouped_heads_under_ddp():
    assert_trains_alike(made("llama"), in_ddp)


@case
def a_window_with_recomputation_wrapped_after_ddp():
    def wrap(model, sampler):
        return context_parallel(DistributedDataParallel(model), sampler)

    assert_trains_alike(recomputing(made("mistral")), wrap, accumulate=2)


@case
def lora_with_recomputation_under_fsdp():
    assert_trains_alike(with_lora(recomputing(made("llama"))), in_fsdp)


@case
def log_probs_under_fsdp():
    assert_trains_alike(made("llama"), in_fsdp, summed_loss=by_log_probs)


@case
def lora_under_ddp_with_padded_batches():
    assert_trains_alike(with_lora(made("llama")), in_ddp, summed_loss=lambda model, batch: by_loss(model, batch, pad))


@case
def reentrant_recomputation():
    assert_trains_alike(recomputing(made("llama"), reentrant=True), in_ddp)


@case
def samples_of_one_length_whose_fillers_are_copies():
    assert_trains_alike(made("llama"), in_ddp, samples_of([BUDGET + 9] * 5))


@case
def a_rank_with_nothing_to_compute():
    """Two tokens cannot be shared by more ranks, and the fillers are copies."""
    plain, samples = made("llama"), [{"input_ids": [5, 6], "labels": [5, 6]}]
    sampler = eb.BatchSampler([2], 2, layout="packed", context_parallel="all")
    model = in_ddp(copy.deepcopy(plain), sampler)
    ((_, real),) = turns(sampler)
    (by_loss(model, samples) * real * sampler.ranks).backward()
    (-scores_alone(plain, samples[0]).sum()).backward()
    for split, whole in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(split.grad, whole.grad, rtol=1e-4, atol=1e-4)


@case
def other_families():
    chunked = CAUSAL["llama4"]().config
    chunked.attn_temperature_tuning = False
    for build in ("gpt2", "opt", "cohere", "gemma2", "gpt-oss", lambda: hf.Llama4ForCausalLM(chunked)):
        assert_trains_alike(made(build), lambda model, sampler: in_ddp(model, sampler, find_unused_parameters=True))


@case
def a_router_loss_goes_home_with_the_tokens():
    samples, plain = usual_samples(), made("mixtral")
    sampler = sampler_of(samples)
    model = context_parallel(copy.deepcopy(plain), sampler)
    batch = concat([samples[index] for index in turns(sampler)[0][0]])
    router_loss = model(**batch).loss - model(**batch, output_router_logits=False).loss
    assert 0.9 < router_loss.item() < 2 and router_loss.requires_grad  # two experts a token, times a weight of 0.5


@case
def trls_fused_head():
    from trl.trainer.utils import add_fused_lm_head

    def wrap(model, sampler):
        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        return in_ddp(model, sampler)

    def summed_loss(model, batch):
        row = concat(batch)
        output = model(**row, fused_lm_head=True)
        assert torch.equal(output.label_mask, row["labels"][:, 1:] != -100) and output.is_top1.dtype == torch.bool
        assert torch.equal(output.entropy > 0, output.label_mask)
        assert output.loss.item() * targets_in(batch) == pytest.approx(-output.log_probs.sum().item())
        return -output.log_probs.sum()

    assert_trains_alike(made("llama"), wrap, summed_loss=summed_loss)


@case
def compiled():
    def wrap(model, sampler):
        model.model.layers[0].compile(backend="aot_eager", dynamic=True)
        return torch.compile(in_ddp(model, sampler), backend="aot_eager")

    assert_trains_alike(made("llama"), wrap)


@case
def blocks_within_the_ranks_and_within_a_group():
    if dist.get_world_size() == 4:
        assert_trains_alike(made("llama"), in_ddp, context_parallel=2)
        assert_trains_alike(made("llama"), in_fsdp, context_parallel=2)
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][dist.get_rank() % 2]

        def wrap(model, sampler):
            return in_ddp(model, sampler, process_group=group)

        assert_trains_alike(made("llama"), wrap, context_parallel=2, group=group)


@case
def the_model_computes_the_plans_pieces_and_fetches_its_keys():
    samples = samples_of(np.random.default_rng(1).lognormal(2.5, 1, 60).clip(2, 2 * BUDGET - 9).astype(int))
    sampler, calls, positions = sampler_of(samples), [], []
    model = context_parallel(made("llama"), sampler)
    by_loss(model, samples[:1])  # the first call tries the output layer
    model.model.rotary_emb.register_forward_hook(
        lambda _, args, kwargs, __: positions.append(kwargs.get("position_ids", args[-1])[0].tolist()), with_kwargs=True
    )
    for step, (indices, real) in enumerate(turns(sampler)):
        with torch.no_grad(), recorded_exchanges(calls):
            by_loss(model, [samples[index] for index in indices])
        planned = [at for _, start, stop in sampler.plan.pieces(step, sampler.rank) for at in range(start, stop)]
        assert len(positions[-1]) <= BUDGET
        if all(gathered(real)):
            assert positions[-1] == planned
    fetched = sum(gathered(sum(call[1] for call in calls if call != "tokens")))
    tokens = sum(len(sample["input_ids"]) for sample in samples)
    assert fetched == pytest.approx(2 * sampler.plan.stats().keys_sent * tokens, abs=4 * sampler.ranks)


@case
def a_window_fetches_only_its_keys_and_a_level_turn_none():
    samples, calls = samples_of([BUDGET * dist.get_world_size()]), []
    model = context_parallel(made("mistral"), sampler_of(samples))
    with recorded_exchanges(calls):
        by_loss(model, samples)
    fetched = [call[1] for call in calls if call != "tokens"]
    assert len(fetched) == 2 and max(fetched) <= 3 * 7
    with recorded_exchanges(calls := []):
        by_loss(model, [{"input_ids": [3 + dist.get_rank()] * 20, "labels": [7] * 20}]).backward()
    assert not calls


@case
def all_ranks_make_the_same_calls_in_one_order():
    samples, calls = usual_samples(), []

    def noted(group, bucket):
        calls.append(f"bucket {bucket.index()}")
        return allreduce_hook(group, bucket)

    for plain in (made("llama"), recomputing(made("llama"))):
        sampler = sampler_of(samples)
        model = in_ddp(plain, sampler, bucket_cap_mb=0.004)
        model.register_comm_hook(None, noted)
        with recorded_exchanges(calls):
            for indices, real in turns(sampler):
                (by_loss(model, [samples[index] for index in indices]) * real).backward()
    orders = gathered([call if isinstance(call, str) else "keys" for call in calls])
    assert all(order == orders[0] for order in orders) and {"keys", "tokens", "bucket 3"} <= set(orders[0])


@case
def fetched_keys_are_not_kept_for_the_backward_pass():
    from evenbatch.distributed.split import _keys

    samples, fetched, plain = samples_of([BUDGET * dist.get_world_size()]), [], _keys.attend_row
    model = context_parallel(made("llama"), sampler_of(samples))
    with mock.patch.object(
        _keys, "attend_row", lambda inputs, *rest: fetched.append(inputs[1]) or plain(inputs, *rest)
    ):
        loss = by_loss(model, samples)
    assert [keys.untyped_storage().nbytes() for keys in fetched] == [0, 0]
    loss.backward()


@case
def evaluation_takes_any_batches_and_other_calls_stay_local():
    samples, plain = usual_samples(), made("llama")
    model = context_parallel(copy.deepcopy(plain), sampler_of(samples))
    batch = pad(samples[dist.get_rank() :][:3], side="left")
    with torch.no_grad():
        output = copy.deepcopy(model)(**batch, num_items_in_batch=torch.tensor(2))
        expected = -sum(scores_alone(plain, sample).sum() for sample in samples[dist.get_rank() :][:3]) / 2
    assert output.loss.item() == pytest.approx(expected.item(), rel=1e-4) and list(output) == ["loss"]
    for read in (lambda: output.logits, lambda: output["logits"]):
        with pytest.raises((AttributeError, KeyError), match="holds no logits"):
            read()
    if dist.get_rank() == 0:
        prompt = torch.tensor([[5, 6, 7]])
        assert torch.equal(*(either.generate(prompt, max_new_tokens=3) for either in (model, plain)))
        with splitting(model, False):
            torch.testing.assert_close(model(**pad(samples[2:4])).logits, plain(**pad(samples[2:4])).logits)


@case
def a_fault_on_one_rank_is_raised_on_all():
    samples = usual_samples()
    model, is_last = context_parallel(made("llama"), sampler_of(samples)), dist.get_rank() == dist.get_world_size() - 1
    batch = concat(samples[-2:])
    with pytest.raises(ValueError, match=f"Rank {dist.get_world_size() - 1}'s batch .* it has pixel_values"):
        model(**batch, pixel_values=torch.zeros(1, 3, 4, 4) if is_last else None)
    with pytest.raises(ValueError, match="output_hidden_states"):
        model(**batch, output_hidden_states=is_last)
    with pytest.raises(ValueError, match="Call the model alike"), torch.set_grad_enabled(is_last):
        model(**batch)
    with pytest.raises(ValueError, match="over the budget of 32"):
        by_loss(model, samples[:2] if is_last else samples[-2:])
    with pytest.raises(ValueError, match="no labels, so it cannot be split"):
        model(torch.tensor([samples[0]["input_ids"]]))


@case
def what_cannot_be_split_is_refused_at_the_call():
    sampler = sampler_of(usual_samples())
    hybrid = hf.Lfm2Config(**GROUPED, layer_types=["conv", "full_attention"], block_multiple_of=8)
    with pytest.raises(ValueError, match=r"cannot split a sample|cannot run padding-free"):
        context_parallel(hf.Lfm2ForCausalLM(hybrid), sampler)
    with pytest.raises(ValueError, match="past 24 tokens"):
        context_parallel(made("phi3"), sampler)
    with pytest.raises(TypeError, match="causal language model"):
        context_parallel(hf.LlamaForSequenceClassification(hf.LlamaConfig(**GROUPED)), sampler)
    with pytest.raises(ValueError, match="no process group of them"):
        context_parallel(made("llama"), sampler_of(usual_samples(), rank=0, ranks=12))


@case
def the_check_passes():
    from evenbatch.check._splitting import split_samples

    assert "of whole ones" in split_samples(torch.device("cpu"), [torch.float32, torch.bfloat16])
