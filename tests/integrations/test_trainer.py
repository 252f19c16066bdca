import json
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import transformers

from evenbatch.integrations.transformers import attach
from evenbatch.tensors import pad

from support import trainer_jobs
from support.launch import on_ranks

EVERY = list(range(trainer_jobs.COUNT))
RELEASED = Path(__file__).parents[1] / "fixtures" / "trainer-state-1.json"
SEEN_BY_RELEASED = [6, 8, 10, 18, 20, 21, 24, 27, 37, 38, 40]  # in its two steps


def served(steps):
    return sorted(number for step in steps for number in step)


@pytest.mark.parametrize(("kind", "layout"), [("causal", "packed"), ("t5", "padded"), ("sft", "packed")])
def test_two_ranks_train_as_one_sample_at_a_time_would_and_resume_anywhere(kind, layout, tmp_path):
    found, other = on_ranks(2, trainer_jobs.two_epochs_and_resumes, kind, layout, str(tmp_path))
    assert found == other
    steps, half = found["steps"], found["announced"] // 2
    assert len(steps) == found["announced"]
    assert served(steps[:half]) == served(steps[half:]) == EVERY
    assert steps[:half] != steps[half:]
    assert (found["same"], found["end"]) == (steps[1:], steps[half:])
    assert served(steps[:2] + found["smaller"]) == served(steps[:1] + found["larger"]) == sorted(EVERY * 2)


def test_fillers_weigh_nothing_and_ranks_must_share_a_seed(tmp_path):
    assert on_ranks(2, trainer_jobs.fewer_samples_than_slots, str(tmp_path)) == [2, 2]
    assert all("same plan" in str(error) for error in on_ranks(2, trainer_jobs.other_seeds, str(tmp_path)))


@pytest.mark.parametrize(
    ("kind", "layout", "changes"),
    [
        ("classifier", "padded", {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}),
        ("tagger", "packed", {}),
        ("flat", "packed", {"gradient_checkpointing": True}),
        ("causal", "padded", {"max_steps": 7, "gradient_accumulation_steps": 3}),
        ("sft", "padded", {}),
    ],
)
def test_other_heads_and_collators_get_the_mean_over_the_steps_targets(kind, layout, changes, tmp_path):
    trainer, oracle = trainer_jobs.trainer_of(kind, tmp_path, **changes), trainer_jobs.model_of(kind)
    steps = trainer_jobs.steps_of(attach(attach(trainer, budget=999), budget=56, layout=layout))
    assert 4 < len(steps) == trainer.state.max_steps
    trainer_jobs.replayed(kind, oracle, steps)
    torch.testing.assert_close(trainer.model.state_dict(), oracle.state_dict(), atol=2e-5, rtol=1e-4)


def test_a_step_with_no_targets_makes_no_update(tmp_path):
    trainer = trainer_jobs.trainer_of(
        "causal", tmp_path, trainer_jobs.samples("causal")[5:6], optim="adamw_torch", weight_decay=0.5
    )
    assert attach(trainer, budget=56).train().training_loss == 0
    torch.testing.assert_close(trainer.model.state_dict(), trainer_jobs.model_of("causal").state_dict(), rtol=0, atol=0)


def test_evaluation_is_left_as_it_was(tmp_path):
    trainer, held = trainer_jobs.trainer_of("causal", tmp_path), trainer_jobs.samples("causal")
    before = trainer.predict(held)
    after = attach(trainer, budget=56, layout="packed").predict(held)
    assert (after.predictions == before.predictions).all()
    assert after.metrics["test_loss"] == before.metrics["test_loss"]


def test_a_checkpoint_with_no_plan_or_other_data_needs_ignore_data_skip(tmp_path):
    trainer_jobs.trainer_of("causal", tmp_path, max_steps=1, save_strategy="steps", save_steps=1).train()
    with pytest.raises(ValueError, match="ignore_data_skip=True"):
        attach(trainer_jobs.trainer_of("causal", tmp_path), budget=56).train(resume_from_checkpoint=True)
    trainer = trainer_jobs.trainer_of(
        "causal", tmp_path, ignore_data_skip=True, num_train_epochs=1, save_strategy="epoch"
    )
    assert served(trainer_jobs.steps_of(attach(trainer, budget=56), True)) == EVERY
    with pytest.raises(ValueError, match="other sizes"):
        attach(trainer_jobs.trainer_of("causal", tmp_path, trainer_jobs.samples("causal", 30)), budget=56).train(True)


@pytest.mark.parametrize("restore", [False, True])
def test_a_released_trainer_state_resumes_and_so_does_the_next_checkpoint(restore, tmp_path):
    def made():
        saving = {"save_strategy": "steps", "save_steps": 1, "restore_callback_states_from_checkpoint": restore}
        return attach(trainer_jobs.trainer_of("causal", tmp_path, num_train_epochs=1, **saving), budget=56)

    made().save_model(tmp_path / "released")
    shutil.copy(RELEASED, tmp_path / "released" / "trainer_state.json")
    rest = trainer_jobs.steps_of(made(), str(tmp_path / "released"))
    assert served([SEEN_BY_RELEASED, *rest]) == EVERY
    assert trainer_jobs.steps_of(made(), str(tmp_path / "checkpoint-3")) == rest[1:]


def test_a_checkpoint_holds_one_position_and_a_plain_trainer_loads_it(tmp_path):
    trainer = trainer_jobs.trainer_of("causal", tmp_path, max_steps=2, save_strategy="steps", save_steps=2)
    for budget in (999, 56):
        attach(trainer, budget=budget).train()
    saved, released = (
        json.loads(path.read_text())["stateful_callbacks"]
        for path in (tmp_path / "checkpoint-2" / "trainer_state.json", RELEASED)
    )
    assert (saved.keys(), saved["evenbatch"].keys()) == (
        released.keys(),
        {*released["evenbatch"], "checksum", "recent_targets", "run"},
    )
    plain = trainer_jobs.trainer_of("causal", tmp_path, max_steps=3, restore_callback_states_from_checkpoint=True)
    assert len(trainer_jobs.steps_of(plain, True)) == 1


def test_save_state_writes_the_position_of_now_and_not_the_last_checkpoints(tmp_path):
    def made(**changes):
        return attach(trainer_jobs.trainer_of("causal", tmp_path, num_train_epochs=1, **changes), budget=56)

    trainer = made(max_steps=3, save_strategy="no")
    checkpoint = transformers.TrainerCallback()
    checkpoint.on_step_end = lambda _, state, control, **__: setattr(control, "should_save", state.global_step == 1)
    trainer.add_callback(checkpoint)
    seen = trainer_jobs.steps_of(trainer)
    trainer.save_model()
    trainer.save_state()
    assert served(seen + trainer_jobs.steps_of(made(), str(tmp_path))) == EVERY


@pytest.mark.parametrize("kind", ["compiled", "own class"])
def test_no_sample_predicts_the_next_ones_first_token_whatever_the_model_is_called(kind, tmp_path):
    class Mine(transformers.LlamaPreTrainedModel):
        def __init__(self, plain):
            super().__init__(plain.config)
            self.model, self.lm_head = plain.model, plain.lm_head

        def forward(self, input_ids, labels=None, **options):
            return (self.lm_head(self.model(input_ids, **options)[0]),)

    model = trainer_jobs.model_of("causal")
    model = torch.compile(model, backend="eager") if kind == "compiled" else Mine(model)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, remove_unused_columns=False)
    trainer = transformers.Trainer(model, arguments, pad, [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 2)
    batch = next(iter(attach(trainer, budget=8, layout="packed").get_train_dataloader()))
    assert batch["labels"].tolist() == [[-100, 4, 5, -100, 4, 5]]


@pytest.mark.parametrize("state", ["on flash", "partitioned"])
def test_a_model_that_cannot_run_before_training_places_it_is_packed(state, tmp_path):
    trainer = trainer_jobs.trainer_of("causal", tmp_path)
    if state == "on flash":
        trainer.model.config._attn_implementation_internal = "flash_attention_2"
    else:  # as ZeRO-3 leaves the weights
        for number, weight in enumerate(trainer.model.parameters()):
            weight.data, weight.ds_id = torch.empty(0), number
    assert len(next(iter(attach(trainer, budget=56, layout="packed").get_train_dataloader()))["input_ids"]) == 1
    assert (trainer.model.config._attn_implementation == "flash_attention_2") == (state == "on flash")


def test_what_would_lose_or_repeat_data_is_refused(tmp_path):
    def refused(words, kind="causal", dataset=None, change=None, options=None, **changes):
        trainer = trainer_jobs.trainer_of(kind, tmp_path, dataset, **changes)
        vars(trainer).update(change or {})
        with pytest.raises((ValueError, TypeError), match=words):
            attach(trainer, budget=56, **options or {}).train()

    refused("packing=True", "sft", packing=True, max_length=32)
    refused("auto_find_batch_size", auto_find_batch_size=True)
    refused("sequence parallelism", change={"get_sp_size": lambda: 2})
    refused(
        "WeightedRandomSampler", change={"_get_train_sampler": lambda: torch.utils.data.WeightedRandomSampler([1], 1)}
    )
    refused(
        "no list of sizes",
        options={"sizes": [1, 2]},
        dataset=datasets.Dataset.from_list(trainer_jobs.samples("causal")).to_iterable_dataset(),
        max_steps=1,
    )
    refused("Set max_steps", options={"sizes": {"all": [5] * 41}})
    refused("sizes as a dict", options={"weights": {"all": 1}})
    refused("Pass sizes=", dataset=[{"pixels": [1]}])
    refused("3 sizes for 41", options={"sizes": [1, 2, 3]})
    refused("the trainer's is 2", options={"accumulate": 3})
    refused("padded", "t5", options={"layout": "packed"})
    labelled_padding = transformers.DataCollatorForSeq2Seq(trainer_jobs.tokenizer(), label_pad_token_id=0)
    refused("label it -100", change={"data_collator": labelled_padding}, options={"layout": "packed"})
