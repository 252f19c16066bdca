import copy
from itertools import pairwise

import pytest
import torch
import transformers as hf
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evenbatch.tensors import concat, log_probs, pad, padding_free, unpad

from support.tiny_models import (
    CAUSAL,
    GROUPED,
    SMALL,
    WIDE,
    Unflattenable,
    answers,
    assert_same,
    made,
    on,
    with_gradients,
)

SERVED = {
    **{name: CAUSAL[name] for name in ("llama", "mistral", "opt", "gemma2", "gpt-oss", "mixtral", "phi3", "llama4")},
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, initializer_range=0.2)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**WIDE)),
    "distilbert": lambda: hf.DistilBertForQuestionAnswering(hf.DistilBertConfig(**SMALL, hidden_dim=48)),
    "roberta": lambda: hf.RobertaForTokenClassification(hf.RobertaConfig(**WIDE)),
    "modernbert": lambda: hf.ModernBertModel(hf.ModernBertConfig(**WIDE, local_attention=16, pad_token_id=0)),
}
REFUSED = {
    "running sum": Unflattenable,
    "its own attention": lambda: hf.BloomForCausalLM(hf.BloomConfig(**SMALL)),
    "one output a row": lambda: hf.BertForSequenceClassification(hf.BertConfig(**WIDE)),
    "encoder and decoder": lambda: hf.T5Model(hf.T5Config(**SMALL)),
}


def samples_of(*lengths):
    return [{"input_ids": torch.randint(0, 99, (length,))} for length in lengths]


@pytest.mark.parametrize("name", SERVED)
def test_a_flat_row_gives_the_outputs_and_gradients_of_each_sample_alone(name, device):
    plain, samples = made(SERVED[name]), samples_of(7, 1, 30, 9, 8, 21)
    samples[2]["input_ids"][4] = 1  # RoBERTa's padding token, which it does not count
    plain.config.output_router_logits = False  # so that the logits come first
    flat = padding_free(copy.deepcopy(plain).to(device))
    expected = with_gradients(plain, torch.cat([plain(sample["input_ids"][None])[0] for sample in samples], dim=1))
    found = with_gradients(flat, flat(**on(device, concat(samples)))[0])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4, check_device=False)
    torch.testing.assert_close(flat(**on(device, pad(samples)))[0], plain.to(device)(**on(device, pad(samples)))[0])


def test_a_model_on_sdpa_which_leaves_the_soft_cap_out_stays_as_it_was():
    plain, samples = made("gemma2"), samples_of(7, 30)
    if not plain._supports_sdpa:
        pytest.skip("this transformers never puts a model with a soft cap on SDPA")
    plain.set_attn_implementation("sdpa")
    flat = padding_free(copy.deepcopy(plain))(**concat(samples)).logits
    assert_same(flat, torch.cat([plain(sample["input_ids"][None]).logits for sample in samples], dim=1))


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
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_a_flat_row_is_refused_once_the_attention_has_been_changed_back():
    model = padding_free(made(SERVED["bert"]))
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="padding_free"):
        model(**concat(samples_of(3, 4)))


def spanwise(query, key, value, bounds, key_bounds, causal, scale):
    """FlashAttention's variable-length function, as its documentation has it. Takes (tokens, heads, width)."""
    pieces = []
    for (a, b), (c, d) in zip(pairwise(bounds), pairwise(key_bounds), strict=True):
        span = [held.transpose(0, 1) for held in (query[a:b], key[c:d], value[c:d])]
        mask = torch.ones(b - a, d - c, dtype=torch.bool).tril(d - c - b + a) if causal else None
        pieces.append(scaled_dot_product_attention(*span, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(pieces)


def test_data_parallel_is_refused_as_its_copies_would_run_the_first_devices_weights():
    with pytest.raises(ValueError, match="torchrun --nproc-per-node"):
        padding_free(made("llama"))._replicate_for_data_parallel()


def test_a_model_on_flash_attention_keeps_it_and_is_not_run_before_it_is_placed(monkeypatch, caplog):
    def flash(module, query, key, value, mask, *, cu_seq_lens_q, cu_seq_lens_k, scaling, **_):
        calls.append(cu_seq_lens_q.tolist())
        inputs = (held[0].transpose(0, 1) for held in (query, key, value))
        return spanwise(*inputs, cu_seq_lens_q, cu_seq_lens_k, module.is_causal, scaling)[None], None

    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "flash_attention_2", flash)
    plain, model, samples, calls = made("llama"), made("llama"), answers()[:2], []
    model.config._attn_implementation_internal = "flash_attention_2"
    unpad(padding_free(model))
    assert (model.config._attn_implementation, calls) == ("flash_attention_2", [])
    for batch in (concat(samples), concat(samples, length=40), pad(samples)):
        assert_same(model(**batch).loss, plain(**pad(samples)).loss)
    assert_same(log_probs(model, samples), log_probs(plain, samples))
    assert calls[::2] == [[0, 13, 30], [0, 13, 30, 40], [0, 13, 30], [0, 13, 30]]
    assert sum("FlashAttention" in message for message in caplog.messages) == 1


def test_a_model_with_no_weights_yet_is_judged_by_its_architecture():
    with torch.device("meta"):
        large, mixing, model = (
            hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2)),
            Unflattenable(),
            made("gpt2"),
        )
    assert padding_free(large).device.type == "meta"
    with pytest.raises(ValueError, match="mixes tokens outside attention"):
        padding_free(mixing)
    plain = made("gpt2")
    padding_free(model).load_state_dict(plain.state_dict(), assign=True)
    assert_same(model(**concat(answers())).loss, plain(**pad(answers())).loss)


def test_dynamic_rotary_scaling_is_exact_up_to_its_length_and_refused_past_it():
    rotary = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = padding_free(
        hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, max_position_embeddings=20, rope_parameters=rotary))
    )
    samples = samples_of(20, 20, 21)
    assert_same(model(**concat(samples[:2])).logits[0], model(**pad(samples[:2])).logits.flatten(0, 1))
    with pytest.raises(ValueError, match="longer than 20 tokens"):
        model(**concat(samples))


@pytest.mark.parametrize("prepare", [padding_free, unpad])
def test_an_activated_lora_is_refused(prepare):
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], alora_invocation_tokens=[7])
    with pytest.raises(ValueError, match="activated LoRA"):
        prepare(peft.get_peft_model(made("llama"), adapter))
