import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evenbatch.tensors import pad
from evenbatch.tensors._internal import score_targets
from evenbatch.tensors.head import _chunks, _scores

from support.tiny_models import answers, assert_same, made, with_gradients


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_chunks, "chunk_size", lambda *_: 7)
    for module in (_chunks, _scores):
        monkeypatch.setattr(module, "block_size", lambda *_: 3)


def with_adapter():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(made("phi"), lora)


def with_own_logits():
    def bend(_model, _inputs, output):
        output.logits = output.logits.sin()

    model = made("llama")
    model.register_forward_hook(bend)
    return model


def batch():
    inputs = pad(answers())
    labels = inputs.pop("labels")
    return inputs, labels, torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("build", ["gpt2", "phi", "cohere", "gemma2", with_adapter, with_own_logits])
def test_scores_and_gradients_are_those_of_the_models_own_logits(build, summed):
    model, (inputs, _, targets) = made(build), batch()
    expected = -torch.nn.functional.cross_entropy(model(**inputs).logits.mT, targets, reduction="none")
    expected = with_gradients(model, expected.sum() / 50 if summed else expected)
    found = score_targets(model, inputs, targets, summed=summed).log_probs
    assert_same(with_gradients(model, found / 50 if summed else found), expected)


def test_the_router_loss_completes_the_models_own_loss():
    model, (inputs, labels, targets) = made("mixtral"), batch()
    total, router = score_targets(model, inputs, targets, summed=True)
    found = with_gradients(model, router - total / (targets != -100).sum())
    assert_same(found, with_gradients(model, model(**inputs, labels=labels).loss))


def test_autocast_and_a_batch_with_no_targets():
    model, (inputs, _, targets) = made("llama"), batch()
    expected = with_gradients(model, score_targets(model, inputs, targets).log_probs)
    with torch.autocast("cpu", torch.bfloat16):
        found = score_targets(model, inputs, targets).log_probs
    torch.testing.assert_close(with_gradients(model, found), expected, atol=0.05, rtol=0.05)
    nothing = score_targets(model, inputs, torch.full_like(targets, -100), summed=True).log_probs
    assert not any(held.any() for held in with_gradients(model, nothing))


@pytest.mark.parametrize(
    "transform", [_chunks.LogitTransform(), _chunks.LogitTransform(0.3), _chunks.LogitTransform(1.0, 5.0)]
)
@pytest.mark.parametrize("summed", [False, True])
def test_in_bf16_the_softmax_is_still_taken_in_float32(transform, summed, device):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in ((40, 16), (999, 16))]
    targets = torch.randint(999, (40,), device=device).index_fill(0, torch.tensor([3, 20], device=device), -100)
    logits = transform((inputs[0] @ inputs[1].T).float())
    expected = -torch.nn.functional.cross_entropy(logits, targets, reduction="sum" if summed else "none")
    found = _chunks.linear_scores(*inputs, None, targets, transform, summed)
    torch.testing.assert_close(found, expected)
    for got, wanted in zip(*(torch.autograd.grad(scores.sum(), inputs) for scores in (found, expected)), strict=True):
        assert (got - wanted).float().norm() < 0.005 * wanted.float().norm()


@pytest.mark.parametrize("build", ["gemma2", with_adapter])
def test_no_more_than_a_chunk_of_logits_is_made(build):
    class Logits(TorchDispatchMode):
        most = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            shapes = [held.shape for held in tree_leaves(result) if torch.is_tensor(held)]
            self.most = max([self.most, *(shape[:-1].numel() for shape in shapes if shape[-1:] == (99,))])
            return result

    model, (inputs, _, targets) = made(build), batch()
    with Logits() as logits:
        score_targets(model, inputs, targets).log_probs.sum().backward()
    assert 0 < logits.most <= 32  # the head's own weight, transposed
