"""Models that mix tokens outside attention. test_architectures.py sweeps them all."""

import copy
from functools import partial

import pytest
import torch
import transformers as hf
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers.models.lfm2 import modeling_lfm2

from evenbatch.tensors import concat, log_probs, pad, padding_free, unpad
from evenbatch.tensors.models import _mixers

from support import hybrid_jobs
from support.hybrid_jobs import HYBRIDS, samples_of
from support.launch import on_ranks
from support.tiny_models import answers, assert_same, made, on, scored_alone, with_gradients

LENGTHS = [9, 150, 1, 11, 70, 10]


def alone(model, samples):
    logits = [model(input_ids=sample["input_ids"][None], use_cache=False).logits[0] for sample in samples]
    return with_gradients(model, torch.cat(logits))


def calls_of(layer):
    """The shape of each batch that reaches a linear layer."""
    shapes = []
    layer.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[:2])))
    return shapes


@pytest.mark.parametrize("name", HYBRIDS)
def test_each_sample_gets_its_own_outputs_and_gradients(name, device):
    plain, samples = made(HYBRIDS[name]), samples_of(LENGTHS)
    model = padding_free(copy.deepcopy(plain).to(device))
    assert_same(with_gradients(model, model(**on(device, concat(samples))).logits[0]), alone(plain, samples))


@pytest.mark.parametrize("name", ["jamba", "mamba"])  # these drop the keywords on the way to the mixer
@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "around each layer"])
def test_a_recomputed_layer_keeps_the_samples_apart_too(name, how):
    plain, samples = made(HYBRIDS[name]), samples_of([9, 4, 12])
    model = padding_free(copy.deepcopy(plain)).train()
    if how == "around each layer":
        apply_activation_checkpointing(model, check_fn=lambda part: part in list(model.base_model.layers))
    else:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    assert_same(with_gradients(model, model(**concat(samples)).logits[0]), alone(plain, samples))


def test_only_the_mixer_runs_apart_and_like_sizes_share_a_call():
    model = padding_free(made(HYBRIDS["lfm2"]))
    layer = model.model.layers[0]
    mixed, fed = calls_of(layer.conv.out_proj), calls_of(layer.feed_forward.w1)
    model(**concat(samples_of(LENGTHS)))
    assert (mixed, fed) == ([(2, 150), (4, 11)], [(1, sum(LENGTHS))])


def test_a_filled_row_has_the_same_loss():
    model, samples = padding_free(made(HYBRIDS["qwen3_5"])), samples_of([9, 4, 12])
    assert_same(model(**concat(samples, length=40)).loss, model(**concat(samples)).loss)


def test_prompts_are_shared_around_a_mixer():
    plain, samples = made(HYBRIDS["qwen3_5"]), answers()
    model = copy.deepcopy(plain)
    scores = with_gradients(model, torch.cat(log_probs(model, samples)))
    assert_same(scores, with_gradients(plain, torch.cat(scored_alone(plain, samples))))
    fed, batch = calls_of(unpad(model).model.layers[0].mlp.up_proj), pad(samples)
    assert_same(model(**batch).loss, plain(**batch).loss)
    assert fed[0][1] < 0.6 * batch["attention_mask"].sum()


def test_generating_is_unchanged():
    plain, prompt = made(HYBRIDS["lfm2"]), torch.tensor([[5, 6, 7]])
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(unpad(copy.deepcopy(plain)).generate(prompt, **options), plain.generate(prompt, **options))


def _convolve(plain, keeps_apart, states, *arguments, seq_idx=None, **options):
    """As causal-conv1d does, or as a kernel that takes the boundaries and ignores them."""
    options.pop("cu_seq_lens_q", None)
    lengths = seq_idx[0].bincount().tolist() if seq_idx is not None and keeps_apart else [states.shape[-1]]
    return torch.cat([plain(part, *arguments, **options) for part in states.split(lengths, -1)], -1)


@pytest.mark.skipif(not hasattr(modeling_lfm2, "causal_conv1d_forward"), reason="this LFM2 passes no boundaries on")
@pytest.mark.parametrize(("keeps_apart", "calls"), [(True, 1), (False, 2)])
def test_a_kernel_gets_the_boundaries_only_if_it_proves_that_it_keeps_them(keeps_apart, calls, monkeypatch):
    plain, samples = made(HYBRIDS["lfm2"]), samples_of(LENGTHS)
    expected = alone(plain, samples)
    monkeypatch.setattr(_mixers, "_takes_boundaries", {})
    monkeypatch.setattr(
        modeling_lfm2, "causal_conv1d_fn", partial(_convolve, modeling_lfm2.causal_conv1d_fn, keeps_apart)
    )
    model = padding_free(copy.deepcopy(plain))
    mixed = calls_of(model.model.layers[0].conv.out_proj)
    assert_same(with_gradients(model, model(**concat(samples)).logits[0]), expected)
    assert len(mixed) == calls


def test_a_forward_that_is_replaced_later_is_kept_apart_again():
    plain, samples = made(HYBRIDS["lfm2"]), samples_of([9, 4])
    model = padding_free(copy.deepcopy(plain))
    del model.model.layers[0].conv.forward
    assert_same(with_gradients(model, model(**concat(samples)).logits[0]), alone(plain, samples))


def test_a_model_of_a_real_size_is_tried_in_miniature():
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.Lfm2Config(num_hidden_layers=2, layer_types=["conv"] * 2))
    assert [kind.__name__ for kind in padding_free(model)._evenbatch.capabilities.mixers] == ["Lfm2ShortConv"]


def test_ranks_with_unlike_batches_stay_in_step_when_the_weights_inside_a_mixer_are_sharded():
    for result, expected in on_ranks(2, hybrid_jobs.sharded_inside):
        assert_same(result, expected)
