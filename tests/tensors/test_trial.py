"""Trying a model takes little, and leaves no trace."""

import logging

import peft
import pytest
import torch

from evenbatch.tensors import concat, log_probs, pad, padding_free, unpad
from evenbatch.tensors._internal import has_dropout
from evenbatch.tensors.models import _trial

from support.tiny_models import answers, assert_same, made


@pytest.fixture
def large(monkeypatch):
    """A model that counts as too large for a CPU to try, and the list of its first layer's calls."""
    monkeypatch.setattr(_trial, "_MOST_IN_FLOAT32", 1000)
    model, calls = made("llama"), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(None))
    return model, calls


@pytest.mark.parametrize("adapted", [False, True])
def test_a_large_model_is_not_run_on_the_cpu(large, adapted):
    model, calls = large
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    unpad(padding_free(model))
    assert not calls
    assert_same(model(**concat(answers())).loss, made("llama")(**pad(answers())).loss)


def test_a_large_model_with_a_part_that_its_config_lacks_is_tried_itself(large):
    class Running(torch.nn.Module):
        def forward(self, hidden):
            return hidden.cumsum(1)

    layer = large[0].model.layers[1]
    layer.mlp = torch.nn.Sequential(layer.mlp, Running())
    expected = large[0](**pad(answers())).loss
    assert_same(padding_free(large[0])(**concat(answers())).loss, expected)


def test_a_model_patched_with_kernels_for_a_gpu_is_judged_by_its_architecture():
    def only_on_a_gpu(_):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    model = made("llama")
    model.model.norm.forward = only_on_a_gpu
    padding_free(model)
    del model.model.norm.forward
    assert_same(model(**concat(answers())).loss, made("llama")(**pad(answers())).loss)


@pytest.mark.parametrize("lora", [False, True])
def test_a_first_call_inside_autocast_gives_every_weight_its_gradient(lora, device):
    model = made("llama").to(device)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    with torch.autocast(device.type, torch.bfloat16):
        scores = log_probs(model, answers())
    torch.cat(scores).sum().backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in model.parameters() if weight.requires_grad)


def test_dropout_is_seen_when_it_is_added_or_changed_later():
    model = made("llama").train()
    assert not has_dropout(model)
    model.model.layers[1].self_attn.attention_dropout = 0.1
    assert (has_dropout(model), has_dropout(model.eval()), has_dropout(model, True)) == (True, False, True)
    model.model.layers[1].self_attn.attention_dropout = 0.0
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1))
    assert has_dropout(adapted.train())


@pytest.mark.parametrize("share", [False, True])
def test_a_model_on_flash_attention_is_told_how_to_share_prefixes(caplog, share):
    model = made("llama")
    model.config._attn_implementation_internal = "flash_attention_2"
    with caplog.at_level(logging.WARNING, "evenbatch"):
        unpad(model, share)
    assert ['attn_implementation="sdpa"' in message for message in caplog.messages] == [True] * share
