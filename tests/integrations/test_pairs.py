import pytest
import torch

from evenbatch.integrations.transformers import attach
from evenbatch.integrations.transformers._pairs import pair_sizes, uneven_gather

from support import preference_jobs
from support.launch import on_ranks


@pytest.mark.parametrize(
    ("kind", "lora"), [("dpo", True), ("kto", False), ("reward", False), ("grpo", True), ("rloo", False)]
)
def test_unpad_leaves_a_trainers_losses_and_updates_as_they_were(kind, lora, tmp_path):
    assert preference_jobs.unpadded_as_plain([kind], tmp_path, lora) == "same"


@pytest.mark.parametrize(
    ("kind", "layout", "changes"),
    [
        ("dpo", "packed", {"max_length": 16, "loss_type": ["sigmoid", "ipo"], "use_weighting": True}),
        ("dpo", "padded", {"pad_to_multiple_of": 4, "precompute_ref_log_probs": True}),
        ("reward", "packed", {"center_rewards_coefficient": 0.1}),
    ],
)
def test_a_plan_of_pairs_gives_the_plain_trainers_update_within_the_budget(kind, layout, changes, tmp_path):
    assert preference_jobs.planned_as_plain(kind, layout, tmp_path, **changes)["loss"] > 0


def test_two_ranks_with_unequal_counts_of_pairs_train_as_the_plain_trainer_does(tmp_path):
    first, second = on_ranks(2, preference_jobs.planned_as_plain, "dpo", "packed", str(tmp_path), 14)
    assert first["rewards/margins"] == second["rewards/margins"]


@pytest.mark.long
def test_every_trainer_and_layout_on_two_ranks(tmp_path):
    assert on_ranks(2, preference_jobs.on_two_ranks, str(tmp_path)) == ["same", "same"]


def test_a_pairs_size_counts_its_prompt_once_unless_it_is_padded_or_has_dropout(tmp_path):
    def size(packed, **options):
        rows = [{"prompt": "3 4 5 6", "chosen": " 7 8 ", "rejected": " 7 9 22 23 "}]  # TRL ends each with a token
        trainer = preference_jobs.trainer_of("dpo", tmp_path, rows, **options)
        return pair_sizes(trainer, trainer.get_train_dataloader(), packed).tolist()

    assert (size(True), size(False), size(True, config={"attention_dropout": 0.1})) == ([11], [18], [16])


def test_a_fillers_rewards_are_not_logged(monkeypatch):
    monkeypatch.setattr(
        "evenbatch.integrations.transformers._pairs.gather_object", lambda own: [*own, (True, torch.ones(3))]
    )
    assert [len(uneven_gather(None, real)(torch.zeros(2))) for real in (True, False)] == [5, 3]


@pytest.mark.parametrize(
    ("kind", "changes"), [("kto", {}), ("grpo", {}), ("rloo", {}), ("dpo", {"loss_type": ["sigmoid", "aot"]})]
)
def test_a_loss_that_depends_on_the_batch_is_refused_in_favour_of_unpad(kind, changes, tmp_path):
    with pytest.raises(ValueError, match=r"share a batch.*tensors\.unpad"):
        attach(preference_jobs.trainer_of(kind, tmp_path, **changes), budget=64, sizes=[9] * 12)
