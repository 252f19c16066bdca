"""`attach(trainer, "auto")`. Tensors' bytes are counted in another way than the search counts them."""

import numpy as np
import pytest
import torch

from evenbatch.integrations.transformers import attach

from support import media_jobs, step_jobs, trainer_jobs
from support.launch import apart, on_ranks
from support.step_jobs import on_lengths

ROOM, ROOM_FOR_TRL = 600_000, 20_000_000  # TRL makes a wide buffer for each token
long = pytest.mark.long


def check(outcome):
    assert isinstance(outcome, dict), outcome
    assert 0.8 <= outcome["share"] <= 1
    np.testing.assert_array_equal(outcome["found"], outcome["given"])
    assert outcome["logs"][0] == outcome["logs"][1]


@pytest.mark.parametrize(
    ("task", "layout"),
    [("sft", "packed"), pytest.param("causal", "padded", marks=long), pytest.param("dpo", "packed", marks=long)],
)
def test_an_epoch_fills_the_memory_and_the_search_leaves_no_trace(task, layout, tmp_path):
    check(apart(step_jobs.within_memory, task, layout, ROOM if task == "causal" else ROOM_FOR_TRL, str(tmp_path)))


@long
@pytest.mark.parametrize("how", ["ddp", "fsdp2"])
def test_it_does_so_on_two_ranks(how, tmp_path):
    for outcome in on_ranks(2, step_jobs.within_memory, "causal", "packed", ROOM, str(tmp_path), how):
        check(outcome)


@long
@pytest.mark.parametrize(
    ("shapes", "tokenized"),
    [
        pytest.param([(1, 30)] * 30 + [(4, 1)] * 30 + [(1, 90)] * 20, False, id="most images in middling samples"),
        pytest.param([(0, 30)] * 30 + [(4, 1)] * 30 + [(0, 90)] * 20, True, id="not measured by attach"),
        pytest.param([(1, 3)] + [(0, 90)] * 80, False, id="one image"),
    ],
)
def test_the_batch_with_the_most_images_fills_the_memory(shapes, tokenized, tmp_path):
    assert 0.7 <= apart(media_jobs.share_of_memory, shapes, tokenized, 8_000_000, tmp_path) <= 1


@long
@pytest.mark.parametrize("form", ["list", "stream", "mixture"])
def test_a_resume_with_less_memory_keeps_the_step(form, tmp_path):
    budget, tokens = apart(step_jobs.six_steps_within, 2 * ROOM, form, tmp_path / "more")
    checkpoint = str(tmp_path / "more/checkpoint-2")
    smaller, resumed_tokens = apart(step_jobs.six_steps_within, ROOM, form, tmp_path / "less", checkpoint)
    assert smaller < 0.6 * budget
    assert resumed_tokens == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize(
    ("kind", "budget", "options", "message"),
    [
        ("causal", "auto", {}, "A CPU does not say"),
        ("causal", "auto", {"memory": "lots"}, "lots"),
        ("causal", "Auto", {}, 'or "auto"'),
        ("causal", 64, {"memory": "1GiB"}, "only one"),
        ("causal", "auto", {"memory": "1GiB", "buckets": [0] * 41}, "with buckets"),
        ("t5", "auto", {"memory": "1GiB"}, "encoder-decoder"),
    ],
)
def test_what_cannot_be_found_is_refused_at_the_call(kind, budget, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        attach(trainer_jobs.trainer_of(kind, tmp_path), budget, **options)


def test_there_are_no_batches_to_look_at_before_the_budget_is_found(tmp_path):
    with pytest.raises(RuntimeError, match="not known until"):
        attach(on_lengths(tmp_path), "auto", memory="1GiB").get_train_dataloader()


def test_running_out_of_memory_names_the_batch(tmp_path):
    def run_out(*_):
        raise torch.OutOfMemoryError("out of memory")

    trainer = attach(on_lengths(tmp_path), 256, targets="tokens", layout="packed")
    trainer.model.register_forward_pre_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError, match=r"a batch of \d+ samples.*loses nothing"):
        trainer.train()
