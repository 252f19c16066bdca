import copy
import inspect
import pickle

import pytest
import torch
import transformers as hf

from evenbatch.tensors import concat, log_probs, pad, padding_free, unpad
from evenbatch.tensors._internal import capabilities_of

from support.tiny_models import (
    CAUSAL,
    GROUPED,
    WIDE,
    Unflattenable,
    answers,
    assert_same,
    made,
    on,
    scored_alone,
    with_gradients,
)
from support.trainer_jobs import tokenizer

ENCODERS = {
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**WIDE)),
    "albert": lambda: hf.AlbertForSequenceClassification(hf.AlbertConfig(**WIDE, embedding_size=8)),
    "roberta": lambda: hf.RobertaForSequenceClassification(hf.RobertaConfig(**WIDE, pad_token_id=0)),
    "distilbert": lambda: hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**WIDE, hidden_dim=48)),
    "modernbert": lambda: hf.ModernBertForSequenceClassification(
        hf.ModernBertConfig(**WIDE, local_attention=16, pad_token_id=0, classifier_pooling="mean")
    ),
    "llama": lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**GROUPED)),
}


def inputs_of(samples, side="right"):
    return pad([{"input_ids": sample["input_ids"]} for sample in samples], side=side)


def computed(model, call):
    """The shape of what the model embedded, and the call's result."""
    shapes = []
    with model.get_input_embeddings().register_forward_hook(lambda *held: shapes.append(tuple(held[2].shape[:2]))):
        result = call()
    return shapes[-1], result


def prefixes(samples):
    return len({tuple(held["input_ids"][: end + 1]) for held in samples for end in range(len(held["input_ids"]))})


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [name for name in CAUSAL if name not in ("phi", "cohere")])
def test_real_tokens_have_the_padded_calls_outputs_and_gradients(name, side, device):
    plain, model, batch = made(name), unpad(made(name).to(device)), inputs_of(answers(), side)
    real = batch["attention_mask"].bool()
    shape, found = computed(model, lambda: model(**on(device, batch)).logits)
    assert_same(with_gradients(model, found[real]), with_gradients(plain, plain(**batch).logits[real]))
    if name in ("phi3", "llama4"):  # the longest row is past the length at which they change
        assert shape == real.shape
    elif (name, side) != ("gpt2", "left"):  # its positions count the padding
        assert shape == (1, prefixes(answers()))


@pytest.mark.parametrize("seed", range(8))
def test_any_tree_of_rows_is_computed_once_and_exactly(seed):
    torch.manual_seed(seed)
    samples = [{"input_ids": torch.randint(3, 5, (length,)).tolist()} for length in (14, *torch.randint(0, 12, (11,)))]
    plain, model, batch = made("mistral"), unpad(made("mistral")), inputs_of(samples, ("left", "right")[seed % 2])
    shape, found = computed(model, lambda: model(**batch).logits)
    assert shape == (1, prefixes(samples))
    assert_same(found[batch["attention_mask"] > 0], plain(**batch).logits[batch["attention_mask"] > 0])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ENCODERS)
def test_classifiers_give_the_same_loss_and_gradients(name, side):
    plain, model = made(ENCODERS[name]), unpad(made(ENCODERS[name]))
    batch = inputs_of(answers(), side) | {"labels": torch.arange(7) % 2}
    shape, found = computed(model, lambda: model(**batch).loss)
    assert_same(with_gradients(model, found), with_gradients(plain, plain(**batch).loss))
    assert (shape[0] == 1) == (side == "right" or name == "llama")


def test_a_mixtures_loss_counts_each_row_of_a_shared_prefix_under_checkpointing():
    plain, model, batch = made("mixtral").train(), unpad(made("mixtral").train()), pad(answers())
    model.gradient_checkpointing_enable()
    shape, found = computed(model, lambda: model(**batch).loss)
    assert shape == (1, prefixes(answers()))
    assert_same(with_gradients(model, found), with_gradients(plain, plain(**batch).loss))


def test_other_ways_to_call_the_backbone():
    plain, model, batch = made("gpt2").transformer, unpad(made("gpt2")).transformer, inputs_of(answers(), "left")
    ids, mask = batch.values()
    for options in (
        {"input_ids": ids, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "token_type_ids": ids % 2},
        {"input_ids": ids, "position_ids": torch.arange(ids.shape[1])[None] + 5},
        {"inputs_embeds": plain.wte(ids)},
    ):
        options |= {"attention_mask": mask, "output_hidden_states": True, "return_dict": False}
        (last, every), expected = model.forward(**options), plain(**options, use_cache=False)
        assert not last[mask == 0].any()
        assert_same(
            [held[mask > 0] for held in (last, *every)], [held[mask > 0] for held in (expected[0], *expected[1])]
        )


def test_prefixes_are_not_shared_under_dropout_or_when_turned_off():
    batch, model = inputs_of(answers()), unpad(hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, attention_dropout=0.1)))
    every = (1, batch["attention_mask"].sum())
    assert computed(model.train(), lambda: model(**batch))[0] == every
    assert computed(model.eval(), lambda: model(**batch))[0] == (1, prefixes(answers()))
    assert computed(unpad(model, share_prefixes=False), lambda: model(**batch))[0] == every


def test_a_call_that_would_change_stays_padded():
    plain, model, batch = made("llama"), unpad(made("llama")), inputs_of(answers(), "left")
    ids, mask = batch.values()
    for call in (
        batch | {"labels": ids.masked_fill(mask == 0, -100)},  # the padding predicts each row's first token
        batch | {"attention_mask": mask * (torch.arange(mask.shape[1]) != 24)},
        batch | {"use_cache": True},
        {"input_ids": ids[:2], "position_ids": torch.arange(ids.shape[1])[None] % 9, "use_cache": False},
    ):
        shape, found = computed(model, lambda call=call: model(**call))
        assert shape == call["input_ids"].shape
        assert_same(found[0], plain(**call)[0])


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss"])
def test_generation_is_unchanged(name):
    batch, options = inputs_of(answers()[:3], "left"), {"max_new_tokens": 4, "do_sample": False}
    expected, model = made(name).generate(**batch, **options), unpad(made(name))
    for way in ({}, {"use_cache": False}):
        assert torch.equal(model.generate(**batch, **options, **way), expected)


def test_a_copy_runs_on_its_own_weights_and_the_signature_stays():
    model, batch = unpad(made("llama")), inputs_of(answers())
    assert inspect.signature(model.forward) == inspect.signature(made("llama").forward)
    expected, copies = model(**batch).logits, [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.model.norm.weight.data.zero_()
    for other in copies:
        assert_same(other(**batch).logits, expected)


def test_a_sentence_transformer_gives_the_same_embeddings(tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    made(ENCODERS["bert"]).bert.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    model, texts = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu"), ["51617", "8", "919"]
    expected = model.encode(texts)
    shape, found = computed(model[0].auto_model, lambda: unpad(model).encode(texts))
    assert shape == (1, 9)
    assert_same(found, expected)


def test_a_module_may_hold_the_model_if_it_holds_one():
    holder, batch = unpad(torch.nn.Sequential(made("llama").model, torch.nn.Identity())), inputs_of(answers())
    assert computed(holder[0], lambda: holder[0].forward(**batch))[0] == (1, prefixes(answers()))
    with pytest.raises(TypeError, match="several"):
        unpad(holder.append(made("llama")))


@pytest.mark.parametrize("name", ["gpt2", "opt", "llama"])
def test_half_precision_does_not_blur_how_a_model_counts_positions(name):
    found = [vars(capabilities_of(unpad(made(name).to(dtype)))) for dtype in (torch.float32, torch.bfloat16)]
    assert found[0] == found[1]
    assert (found[0]["counts_padding"], found[0]["shares_prefixes"]) == (name == "gpt2", True)


def test_a_refused_model_is_left_as_it_was():
    model = made(Unflattenable)
    with pytest.raises(ValueError, match="mixes tokens outside attention"):
        unpad(model)
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(part) for part in model.modules())
    assert_same(log_probs(model, answers()), scored_alone(model, answers()))


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "phi3", "llama4"])
def test_log_probs_are_those_of_each_sample_alone(name, device):
    plain, model, samples = made(name), made(name).to(device), answers()
    samples += [{"input_ids": [4, 5], "labels": [-100, -100]}, {"input_ids": [4, 5, 6], "labels": [9, 8, 7]}]
    shape, found = computed(model, lambda: log_probs(model, samples))
    expected = scored_alone(plain, samples)
    assert list(map(len, found)) == list(map(len, expected))
    assert_same(with_gradients(model, torch.cat(found)), with_gradients(plain, torch.cat(expected)))
    assert shape == (1, prefixes(samples)) or name in ("phi3", "llama4")


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"input_ids": [3, 4]}, "of labels"),
        ({"input_ids": [3, 4], "labels": [3]}, "1 labels for 2"),
        ({"input_ids": [3, 4], "labels": [3, -1]}, "no token"),
        ({"input_ids": [3, 0], "labels": [3, 4], "attention_mask": [1, 0]}, "is padded"),
        ({"input_ids": [3, 4], "labels": [3, 4], "position_ids": [5, 6]}, "only"),
    ],
)
def test_log_probs_names_a_bad_sample(sample, message):
    with pytest.raises(ValueError, match=message):
        log_probs(made("llama"), [sample])


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "phi3", "llama4"])
def test_filling_changes_no_loss_or_gradient(name):
    model = padding_free(made(name))
    expected = with_gradients(model, model(**concat(answers())).loss)
    assert_same(with_gradients(model, model(**concat(answers(), length=1100)).loss), expected)
