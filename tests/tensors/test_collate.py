import numpy as np
import pytest
import torch
from transformers import DataCollatorWithFlattening

from evenbatch.tensors import concat, pad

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
    assert listed(ours) == listed(theirs)
    assert all(ours[name].dtype == value.dtype for name, value in theirs.items() if torch.is_tensor(value))


def test_concat_keeps_own_positions_and_does_not_change_the_samples():
    sample = {"input_ids": [1, 2], "labels": torch.tensor([1, 2]), "position_ids": [2, 3], "attention_mask": [1, 1]}
    empty = {name: [] for name in sample}
    row = concat([sample, empty])
    assert (row["position_ids"].tolist(), sample["labels"].tolist()) == ([[2, 3]], [1, 2])
    assert "attention_mask" not in row


def test_pad_on_the_left():
    batch = listed(pad(SAMPLES, side="left", multiple_of=4))
    assert (batch["labels"][2], batch["attention_mask"][1]) == ([-100, -100, 9, 4], [0, 0, 0, 1])
    with pytest.raises(ValueError, match="'right' or 'left'"):
        pad(SAMPLES, side="Left")


def test_concat_to_a_length_has_fixed_shapes_and_no_more_targets():
    rows = [concat(samples, length=6) for samples in (SAMPLES[:1], SAMPLES, SAMPLES[1:2] * 6)]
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
