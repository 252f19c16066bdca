"""`attach` measures samples with images by itself, and keeps every rank's tower running."""

import pytest

from evenbatch.integrations.transformers._media import WithEveryTower, media_sizes

from support import media_jobs, multimodal, pictured_pairs
from support.launch import on_ranks

PLAIN, RECOMPUTED, BALANCED = ("packed", False, False), ("packed", True, False), ("packed", True, True)


@pytest.mark.parametrize("layout", ["packed", pytest.param("padded", marks=pytest.mark.long)])
def test_a_divided_step_has_one_padded_batchs_gradient(layout, tmp_path):
    assert media_jobs.error_of_a_step(media_jobs.MIXED, layout, tmp_path, gradient_accumulation_steps=3) < 1e-3


@pytest.mark.parametrize(
    ("how", "cases"),
    [
        ("fsdp2", [PLAIN]),
        pytest.param("fsdp2", [BALANCED], marks=pytest.mark.long),
        pytest.param("ddp", [PLAIN, RECOMPUTED, BALANCED, ("padded", True, False)], marks=pytest.mark.long),
    ],
)
def test_a_rank_with_only_text_hangs_no_other_and_spoils_no_gradient(how, cases, tmp_path):
    for errors in on_ranks(2, media_jobs.with_a_rank_of_text, how, cases, str(tmp_path)):
        assert isinstance(errors, list), errors
        assert max(errors) < 1e-3, errors


def test_a_balanced_tower_that_no_rank_needs_in_a_turn_spoils_no_gradient(tmp_path):
    assert on_ranks(2, media_jobs.with_a_turn_of_text, str(tmp_path)) == [pytest.approx([0, 0], abs=1e-3)] * 2


def test_an_image_that_no_filler_stands_for_stops_the_run():
    family = multimodal.Family(multimodal.tiny("llava"))
    collate = WithEveryTower(family.collate)
    collate.learn([family.sample(0, 4)])
    with pytest.raises(ValueError, match=r"pixel_values.*first in the training set"):
        collate([family.sample(1, 4)])


@pytest.mark.parametrize("max_length", [None, 45])
def test_a_pair_with_images_is_measured_as_its_collator_makes_it(max_length, tmp_path):
    trainer = pictured_pairs.trainer_of(pictured_pairs.MIXED, tmp_path, max_length=max_length)
    lengths = [trainer.data_collator([pair])["attention_mask"].sum(1).tolist() for pair in trainer.train_dataset]
    loader = trainer.get_train_dataloader()
    assert media_sizes(trainer, loader, False, False)[:, 0].tolist() == [2 * max(rows) for rows in lengths]
    assert media_sizes(trainer, loader, True, False)[:, 0].tolist() == list(map(sum, lengths))


@pytest.mark.long
@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_pairs_with_images_train_as_under_the_plain_trainer(layout, tmp_path):
    pictured_pairs.planned_as_plain(pictured_pairs.MIXED, layout, tmp_path)


@pytest.mark.long
def test_pairs_with_images_leave_no_ranks_tower_idle(tmp_path):
    for refusal in on_ranks(2, pictured_pairs.on_two_ranks, str(tmp_path)):
        assert refusal.startswith("Some of the pairs have no image"), refusal
