import numpy as np
import pytest
import torch
import transformers as hf
from transformers import DataCollatorWithFlattening

from evenbatch.tensors import concat, pad, padding_free, unpad

from support.tiny_models import CAUSAL, GROUPED, WIDE, assert_same, made

SAMPLES = [{"input_ids": ids, "labels": ids} for ids in ([5, 6, 7], [8], [9, 4])]


def listed(batch):
    return {name: torch.as_tensor(value).tolist() for name, value in batch.items()}


def test_pad_fills_labels_with_minus_100_and_adds_a_mask():
    assert listed(pad(SAMPLES)) == {
        "input_ids": [[5, 6, 7], [8, 0, 0], [9, 4, 0]],
        "labels": [[5, 6, 7], [8, -100, -100], [9, 4, -100]],
        "attention_mask": [[1, 1, 1], [1, 0, 0], [1, 1, 0]],
    }


def test_pad_takes_frames_scalars_empty_labels_and_its_options():
    samples = [
        {"labels": [], "frames": np.ones((3, 2), np.float32), "speaker": 4},
        {"labels": np.array([60_000], np.uint16), "frames": torch.ones(5, 2), "speaker": 2},
    ]
    batch = pad(samples, values={"frames": -1}, multiple_of=4)
    assert (batch["frames"].shape, batch["frames"].dtype, batch["frames"].sum()) == ((2, 8, 2), torch.float32, 0)
    assert (batch["labels"].dtype, batch["labels"][:, 0].tolist()) == (torch.int64, [-100, 60_000])
    assert (batch["attention_mask"].sum(1).tolist(), batch["speaker"].tolist()) == ([3, 5], [4, 2])


def test_concat_agrees_with_transformers_flattening():
    theirs, ours = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(SAMPLES), concat(SAMPLES)
    assert ours.pop("attention_mask").sum() == 6
    assert listed(ours) == listed(theirs)
    assert all(ours[name].dtype == value.dtype for name, value in theirs.items() if torch.is_tensor(value))


def test_concat_keeps_own_positions_and_does_not_change_the_samples():
    sample = {"input_ids": [1, 2], "labels": torch.tensor([1, 2]), "position_ids": [2, 3], "attention_mask": [1, 1]}
    empty = {name: [] for name in sample}
    row = concat([sample, empty])
    assert (row["position_ids"].tolist(), sample["labels"].tolist()) == ([[2, 3]], [1, 2])
    assert not torch.is_tensor(row["attention_mask"])


def test_pad_on_the_left():
    batch = listed(pad(SAMPLES, side="left", multiple_of=4))
    assert (batch["labels"][2], batch["attention_mask"][1]) == ([-100, -100, 9, 4], [0, 0, 0, 1])
    with pytest.raises(ValueError, match="'right' or 'left'"):
        pad(SAMPLES, side="Left")


def test_concat_to_a_length_has_fixed_shapes_and_no_more_targets():
    rows = [concat(samples, length=6) for samples in (SAMPLES[:1], SAMPLES, SAMPLES[1:2] * 6)]
    assert [row.pop("attention_mask").sum() for row in rows] == [3, 6, 6]
    assert len({tuple(getattr(value, "shape", value) for value in row.values()) for row in rows}) == 1
    assert rows[0]["labels"].tolist() == [[-100, 6, 7, -100, -100, -100]]
    assert rows[0]["cu_seq_lens_q"].unique().tolist() == [0, 3, 6]
    with pytest.raises(ValueError, match="6 tokens, and length is 5"):
        concat(SAMPLES, length=5)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "empty"),
        ([[1, 2]], r"samples\[0\] is a list"),
        ([{"a": [1]}, {"b": [1]}], r"samples\[1\] has \['b'\]"),
        ([{"a": [1], "text": "hi"}], r"samples\[0\]\['text'\] is not numbers"),
        ([{"a": [[1]]}, {"a": [[1, 2]]}], r"samples\[1\]\['a'\] has shape"),
        ([{"input_ids": [1, 2], "labels": [1]}], "1 labels for 2 input_ids"),
        ([{"input_ids": [1, 0], "attention_mask": [1, 0]}], "is padded"),
    ],
)
def test_bad_samples_are_named(samples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        concat(samples)


def test_pad_fills_every_kind_of_labels_with_minus_100():
    batch = listed(pad([{"shift_labels": [6, 7], "tokens": [5, 6, 7]}, {"shift_labels": [9], "tokens": [8]}]))
    assert (batch["shift_labels"][1], batch["attention_mask"][1]) == ([9, -100], [1, 0, 0])


UNPREPARED = CAUSAL | {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**WIDE)),
    "deberta": lambda: hf.DebertaV2ForMaskedLM(hf.DebertaV2Config(**WIDE)),
    "bloom": lambda: hf.BloomForCausalLM(hf.BloomConfig(vocab_size=99, hidden_size=8, n_layer=1, n_head=1)),
    "mamba": lambda: hf.MambaForCausalLM(hf.MambaConfig(vocab_size=99, hidden_size=8, num_hidden_layers=1)),
}


@pytest.mark.parametrize("name", UNPREPARED)
def test_a_model_that_was_not_prepared_refuses_a_flat_row(name):
    with pytest.raises(ValueError, match=r"not prepared.*padding_free"):
        made(UNPREPARED[name])(**concat(SAMPLES))


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.BertForTokenClassification(hf.BertConfig(**WIDE, num_labels=9)),
        lambda: hf.BertForMaskedLM(hf.BertConfig(**WIDE)),
        lambda: hf.LlamaForTokenClassification(hf.LlamaConfig(**GROUPED, num_labels=9)),
        "llama",
    ],
)
def test_labels_that_are_not_the_tokens_count_in_a_flat_row_as_in_a_padded_batch(build):
    samples = [{"input_ids": [5, 6, 7], "labels": [1, 2, 3]}, {"input_ids": [9, 4], "labels": [8, 4]}]
    assert concat(samples)["labels"].tolist() == [[1, 2, 3, 8, 4]]
    assert concat(samples, causal=True)["labels"].tolist() == [[-100, 2, 3, -100, 4]]
    expected, model = made(build)(**pad(samples)).loss, padding_free(made(build))
    assert_same([model(**concat(samples, length)).loss for length in (None, 8)], [expected] * 2)


def test_an_unpadded_decoder_classifies_by_the_last_real_token_whatever_fills_the_padding():
    model = made(lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**GROUPED | {"pad_token_id": 98})))
    samples = [{"input_ids": sample["input_ids"]} for sample in SAMPLES]
    alone = torch.cat([model(**pad([sample])).logits for sample in samples])
    assert_same(unpad(model)(**pad(samples)).logits, alone)
