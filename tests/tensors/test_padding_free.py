import copy
from itertools import pairwise

import pytest
import torch
import transformers as hf
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evenbatch.tensors import _attention, concat, pad, padding_free

SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = SMALL | {"intermediate_size": 48, "initializer_range": 0.2}
GROUPED = WIDE | {"num_key_value_heads": 2, "head_dim": 8}
SERVED = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, initializer_range=0.2)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED)),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**GROUPED, sliding_window=8)),
    "opt": lambda: hf.OPTForCausalLM(hf.OPTConfig(**SMALL, ffn_dim=48)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**WIDE)),
    "distilbert": lambda: hf.DistilBertForQuestionAnswering(hf.DistilBertConfig(**SMALL, hidden_dim=48)),
    "roberta": lambda: hf.RobertaForTokenClassification(hf.RobertaConfig(**WIDE)),
    "modernbert": lambda: hf.ModernBertModel(hf.ModernBertConfig(**WIDE, local_attention=16, pad_token_id=0)),
}
REFUSED = {
    "convolutions": lambda: hf.Lfm2ForCausalLM(hf.Lfm2Config(**GROUPED, layer_types=["conv", "full_attention"])),
    "its own attention": lambda: hf.BloomForCausalLM(hf.BloomConfig(**SMALL)),
    "one output a row": lambda: hf.BertForSequenceClassification(hf.BertConfig(**WIDE)),
    "encoder and decoder": lambda: hf.T5Model(hf.T5Config(**SMALL)),
}


def made(build):
    torch.manual_seed(0)
    return build().eval()


def samples_of(*lengths):
    return [{"input_ids": torch.randint(0, 99, (length,))} for length in lengths]


def with_gradients(model, outputs):
    model.zero_grad()
    (outputs * torch.arange(outputs.numel()).view(outputs.shape).sin()).mean().backward()
    return [outputs, *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]


@pytest.mark.parametrize("name", SERVED)
def test_a_flat_row_gives_the_outputs_and_gradients_of_each_sample_alone(name):
    plain, samples = made(SERVED[name]), samples_of(7, 1, 30, 9, 8, 21)
    samples[2]["input_ids"][4] = 1  # RoBERTa's padding token, which it does not count
    flat = padding_free(copy.deepcopy(plain))
    expected = with_gradients(plain, torch.cat([plain(sample["input_ids"][None])[0] for sample in samples], dim=1))
    torch.testing.assert_close(with_gradients(flat, flat(**concat(samples))[0]), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(flat(**pad(samples))[0], plain(**pad(samples))[0])


def test_robertas_own_positions_are_not_shifted_again():
    model, samples = padding_free(made(SERVED["roberta"])), [{"input_ids": [0, 9, 8, 2]}] * 2
    own = [sample | {"position_ids": [2, 3, 4, 5]} for sample in samples]
    assert torch.equal(model(**concat(own)).logits, model(**concat(samples)).logits)


@pytest.mark.parametrize("name", ["gpt2", "mistral", "bert"])
def test_no_tensor_grows_with_the_square_of_the_row(name):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max([self.size, *(held.numel() for held in tree_leaves(result) if torch.is_tensor(held))])
            return result

    model, row = padding_free(made(SERVED[name]).train()), concat(samples_of(*[50] * 40))
    with Largest() as largest:
        model(**row)[0].sum().backward()
    assert largest.size <= 2000 * 128  # the widest layer


def test_checkpointing_the_models_own_loss_generation_and_saving_still_work(tmp_path):
    plain, samples = made(SERVED["mistral"]), samples_of(12, 5)
    flat = padding_free(padding_free(copy.deepcopy(plain)))
    prompt = samples[0]["input_ids"][None]
    assert torch.equal(flat.generate(prompt, max_new_tokens=5), plain.generate(prompt, max_new_tokens=5))
    flat.gradient_checkpointing_enable()
    labelled = [sample | {"labels": sample["input_ids"]} for sample in samples]
    found, expected = flat.train()(**concat(labelled)).loss, plain(**pad(labelled)).loss
    torch.testing.assert_close(with_gradients(flat, found + 0), with_gradients(plain, expected + 0))
    torch.testing.assert_close(*(with_gradients(m, m(**c(samples[:1]))[0]) for m, c in ((flat, concat), (plain, pad))))
    flat.save_pretrained(tmp_path)
    assert "evenbatch" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_cannot_be_served_is_refused_and_left_as_it_was(name):
    model = made(REFUSED[name]).train()
    before = model.config._attn_implementation, torch.get_rng_state().tolist()
    with pytest.raises(ValueError, match=r"cannot run padding-free.*tensors\.pad"):
        padding_free(model)
    assert (model.config._attn_implementation, torch.get_rng_state().tolist()) == before
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())


def test_a_flat_row_is_refused_once_the_attention_has_been_changed_back():
    model = padding_free(made(SERVED["bert"]))
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="padding_free"):
        model(**concat(samples_of(3, 4)))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_the_gpu_kernel_is_called_as_pytorch_documents_it(name, monkeypatch):
    def documented(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa):
        calls.append(max_q)
        options = {"scale": scale, "is_causal": window_size == (-1, 0), "enable_gqa": enable_gqa}
        pieces = [[held[a:b].transpose(0, 1) for held in (query, key, value)] for a, b in pairwise(cu_seq_q)]
        return torch.cat([scaled_dot_product_attention(*piece, **options).transpose(0, 1) for piece in pieces])

    model, row, calls = padding_free(made(SERVED[name])), concat(samples_of(7, 3, 9)), []
    expected = model(**row).logits
    monkeypatch.setattr(_attention, "_has_kernel", lambda *_: True)
    monkeypatch.setattr(_attention.varlen, "varlen_attn", documented)
    torch.testing.assert_close(model(**row).logits, expected, atol=1e-5, rtol=1e-4)
    assert calls == [9, 9]
