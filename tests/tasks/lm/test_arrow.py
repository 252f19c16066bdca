"""A folder that `datasets` saved gives, in place, the samples that `lm prepare` makes of it."""

import datasets
import numpy as np
import pytest

from evenbatch.tasks import lm


def samples_of(source, context=8):
    task = lm.LanguageTask(source, *lm.load("tiny"), context=context)
    batches = (task.batch([index], None) for index in range(len(task.sizes)))
    return [(batch["inputs"]["input_ids"].tolist(), batch["targets"].tolist()) for batch in batches]


def record(rng, form):
    ids = [*rng.integers(1, 256, rng.integers(1, 13)).tolist(), 256]
    prompt, padding = int(rng.integers(len(ids))), 14 - len(ids)
    return {
        "plain": {"input_ids": ids, "text": "unused"},
        "labels": {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:], "attention_mask": [1] * len(ids)},
        "mask": {"input_ids": ids, "completion_mask": [False] * prompt + [True] * (len(ids) - prompt)},
        "left": {"input_ids": [7] * padding + ids, "attention_mask": [0] * padding + [1] * len(ids)},
        "right": {"input_ids": ids + [7] * padding, "attention_mask": [1] * len(ids) + [0] * padding},
        "unmasked": {"input_ids": ids + [256] * padding},
    }[form]


@pytest.mark.parametrize("form", ["plain", "labels", "mask", "left", "right", "unmasked"])
def test_a_saved_dataset_gives_the_samples_of_its_token_file(tmp_path, form):
    rng = np.random.default_rng(0)
    datasets.Dataset.from_list([record(rng, form) for _ in range(30)]).save_to_disk(tmp_path / "saved", num_shards=3)
    lm.prepare(tmp_path / "saved", "bytes", tmp_path / "tokens")
    assert samples_of(tmp_path / "saved") == samples_of(tmp_path / "tokens")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_ids": None, "text": "a"}, "not a list of numbers"),
        ({"labels": [2, 3, 4]}, 'rows 1 to 1: "labels" differ'),
        ({"labels": [1, 2]}, "not as long"),
        ({"attention_mask": [1, 0, 1]}, "zeros between its ones"),
        ({"label_mask": [0, 1, 1]}, "run lm prepare on it, and pass --ignore"),
    ],
)
def test_a_saved_dataset_that_would_teach_wrongly_is_refused(tmp_path, fields, message):
    datasets.Dataset.from_list([{"input_ids": [1, 2, 3]} | fields]).save_to_disk(tmp_path / "saved")
    with pytest.raises(ValueError, match=message):
        samples_of(tmp_path / "saved")
