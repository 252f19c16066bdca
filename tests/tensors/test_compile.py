import numpy as np
import pytest
import torch
import transformers as hf
from torch._dynamo.testing import CompileCounterWithBackend

import evenbatch as eb
from evenbatch.tensors import concat, pad, padding_free, unpad
from evenbatch.tensors._internal import score_targets
from evenbatch.tensors.attention import _interface
from evenbatch.tensors.attention._spans import AttentionSpec

from support.tiny_models import WIDE, answers, assert_same, made, with_gradients


def compiled(model, backend="aot_eager", **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(model, backend=counter, **options), counter


def roberta():
    return hf.RobertaForMaskedLM(hf.RobertaConfig(**WIDE))


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("mistral", "aot_eager"),
        *(pytest.param(name, "aot_eager", marks=pytest.mark.long) for name in ("gpt2", "gemma2", "llama4", roberta)),
        pytest.param("llama", "inductor", marks=pytest.mark.long),
    ],
)
def test_an_epoch_of_filled_rows_is_one_graph(name, backend):
    model, sizes = padding_free(made(name)), np.random.default_rng(0).integers(2, 30, 25).tolist()
    fast, counter = compiled(model, backend, fullgraph=True)
    for batch in eb.BatchSampler(sizes, 64, layout="packed"):
        samples = [dict.fromkeys(("input_ids", "labels"), torch.randint(3, 99, (sizes[at],))) for at in batch]
        found = with_gradients(model, fast(**concat(samples, length=64)).loss)
        assert_same(found, with_gradients(model, model(**concat(samples)).loss))
    assert counter.frame_count == 1


@pytest.mark.long
def test_a_padded_call_has_no_break_and_an_unpadded_one_is_right():
    model, batch = padding_free(made("llama")), pad(answers())
    expected = model(**batch).loss
    assert_same(compiled(model, "eager", fullgraph=True)[0](**batch).loss, expected)
    assert_same(compiled(unpad(model), "eager")[0](**batch).loss, expected)


@pytest.mark.long
def test_scoring_is_one_graph_too():
    model = padding_free(made("cohere"))
    fast, counter = compiled(model, fullgraph=True)
    for count in (2, 3, 5):
        row = concat(answers()[:count], length=99)
        labels = row.pop("labels")
        total = score_targets(fast, row, labels.roll(-1), summed=True).log_probs
        found = with_gradients(model, -total / (labels != -100).sum())
        assert_same(found, with_gradients(model, model(**row, labels=labels).loss))
    assert counter.frame_count == 1


def test_the_operators_backward_pass_repeats_the_draws_of_its_dropout():
    query, key, value = (torch.randn(1, 2, 9, 4, requires_grad=True) for _ in range(3))
    bounds, upstream = torch.tensor([0, 4, 9]), torch.randn(1, 9, 2, 4)
    mixed = _interface._attend_as_operator(
        [query, key, value], [bounds, bounds, bounds[-1]], AttentionSpec(True, 0.5, 0.5)
    )
    mixed.backward(upstream)
    assert_same((value.grad * value).sum(), (mixed * upstream).sum())  # the output is linear in the values
