import json

import datasets
import numpy as np
import pytest
import torch
import transformers as hf

import evenbatch as eb
from evenbatch.integrations.transformers import attach
from evenbatch.integrations.transformers._sizes import Measure, measured
from evenbatch.tensors import pad

from support import heads, trainer_jobs
from support.heads import LENGTHS, built, one_step_trainer, samples_for

TEXTS = [{"input_ids": [5] * n, "labels": [5] * n, "source": "long" if n > 9 else "short"} for n in [4, 40, 6] * 40]


def largest(trainer, field):
    return max(batch[field].numel() for batch in trainer.get_train_dataloader())


def on_texts(folder, texts=TEXTS, model=None, **changes):
    return one_step_trainer(model or built("causal")[0], texts, pad, folder, remove_unused_columns=True, **changes)


@pytest.mark.parametrize(
    ("measure", "sample", "size"),
    [
        (Measure(), lambda n: {"input_ids": [5] * n}, lambda n: n),
        (Measure(), lambda n: {"input_ids": [[5] * 3, [5] * n, [5]]}, lambda n: 3 * n),
        (Measure(), lambda n: {"input_ids": [[5] * n]}, lambda n: n),
        (Measure(with_labels=True), lambda n: {"input_ids": [5] * n, "labels": [5] * 2 * n}, lambda n: [n, 2 * n]),
        (Measure(), lambda n: {"input_values": [0.5] * n, "labels": [1]}, lambda n: n),
        (Measure(), lambda n: {"input_features": [[0.5] * 3] * n}, lambda n: n),
        (Measure(mel_bins=3), lambda n: {"input_features": [[0.5] * n] * 3}, lambda n: n),
    ],
)
def test_a_sample_is_measured_by_what_it_occupies_by_column_and_one_at_a_time(measure, sample, size):
    table = datasets.Dataset.from_list([sample(n) | {"n": n} for n in LENGTHS]).shuffle(0).select(range(7))
    expected = [size(n) for n in table["n"]]
    assert measure.by_column(table).tolist() == expected
    for dataset in (table.to_list(), list(table.with_format("torch"))):
        assert measured(dataset, measure, show_progress=False).tolist() == expected


def test_a_transform_is_measured_by_what_it_makes():
    cut = datasets.Dataset.from_list(TEXTS).with_transform(lambda rows: {"input_ids": [[5]] * len(rows["source"])})
    assert measured(cut, Measure(), show_progress=False).tolist() == [1] * len(TEXTS)


@pytest.mark.parametrize("streaming", [False, True])
def test_one_budget_holds_an_encoder_decoders_inputs_and_labels(streaming, tmp_path):
    prompts = [{"input_ids": [5] * 10, "labels": [5] * (100 if number == 7 else 2)} for number in range(60)]
    dataset = datasets.Dataset.from_list(prompts).to_iterable_dataset() if streaming else prompts
    loader = attach(one_step_trainer(built("seq2seq")[0], dataset, pad, tmp_path), 200).get_train_dataloader()
    batches = [batch for batch, _ in zip(loader, range(9), strict=False)]
    assert 100 <= max(batch[field].numel() for batch in batches for field in ("input_ids", "labels")) <= 200


def test_choices_and_audio_stay_within_the_budget(tmp_path):
    for name, field, budget in [("choice", "input_ids", 100), ("ctc sum", "input_values", 5000)]:
        model, head = built(name)
        trainer = one_step_trainer(model, samples_for(head), heads.collator_for(head, model), tmp_path)
        assert 0.8 * budget < largest(attach(trainer, budget), field) <= budget


def test_sizes_may_be_a_function_of_columns_that_the_model_never_sees(tmp_path):
    trainer = on_texts(tmp_path, datasets.Dataset.from_list(TEXTS))
    attach(trainer, 4, sizes=lambda sample: 2 if sample["source"] == "long" else 1, layout="packed")
    assert sum(len(batch["cu_seq_lens_q"]) - 1 for batch in trainer.get_train_dataloader()) == len(TEXTS)
    assert len(trainer.get_train_dataloader()) == 40


def test_sizes_in_the_wrong_order_stop_the_run(tmp_path):
    texts = sorted(TEXTS, key=lambda sample: sample["source"])
    sizes = {"short": [4, 6] * 40, "long": [40] * 40}
    with pytest.raises(ValueError, match=r"Sample \d+ .*dataset's order"):
        attach(on_texts(tmp_path, texts), 128, layout="packed", sizes=sizes).train()


@pytest.mark.parametrize("form", ["list", "shuffled", "class label"])
def test_a_column_names_the_sources_and_the_logs_say_what_the_steps_held(form, tmp_path):
    table = datasets.Dataset.from_list(TEXTS)
    texts = {"list": TEXTS, "shuffled": table.shuffle(0), "class label": table.class_encode_column("source")}[form]
    trainer, lengths = on_texts(tmp_path, texts, max_steps=20, logging_steps=20), []

    def record(_model, _arguments, inputs):
        if torch.is_grad_enabled():
            lengths.extend(inputs["cu_seq_lens_q"].diff().tolist())

    attach(trainer, 256, layout="packed", sources="source", weights={"short": 3, "long": 1})
    with trainer.model.register_forward_pre_hook(record, with_kwargs=True):
        metrics = trainer.train().metrics
    log, share = trainer.state.log_history[0], sum(length for length in lengths if length < 9) / sum(lengths)
    assert share == pytest.approx(0.75, abs=0.02)
    assert (log["share/short"], log["share/long"]) == pytest.approx((share, 1 - share), abs=1e-4)
    assert (log["tokens_per_step"], log["samples_per_step"]) == (sum(lengths) / 20, len(lengths) / 20)
    assert metrics["train_samples_per_second"] * metrics["train_runtime"] == pytest.approx(len(lengths), rel=1e-3)


def test_the_logged_step_efficiency_is_the_plans(tmp_path):
    samples, options = (
        trainer_jobs.samples("causal"),
        {"seed": 0, "cost": eb.Cost(quadratic=0.1), "multiple_of": 4, "fair": False},
    )
    plan = eb.plan([len(sample["input_ids"]) for sample in samples], 100, **options)
    trainer = on_texts(tmp_path, samples, max_steps=len(plan), logging_steps=len(plan))
    attach(trainer, 100, **options).train()
    assert trainer.state.log_history[0]["step_efficiency"] == pytest.approx(plan.stats().step_efficiency, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "texts", "message"),
    [
        ({"sources": "origin"}, datasets.Dataset.from_list(TEXTS), "the columns are"),
        ({"sources": "origin"}, TEXTS, "no such field"),
        ({"sources": "source"}, [*TEXTS, TEXTS[0] | {"source": None}], "Sample 120 has no value"),
        ({"sources": "source", "sizes": {"all": [4] * 120}}, TEXTS, "takes the place of a dict"),
        ({"sources": "source", "sizes": [4]}, TEXTS, "1 sizes for 120"),
    ],
)
def test_bad_sources_are_named(options, texts, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        attach(on_texts(tmp_path, texts), 128, **options)


def test_a_packed_row_is_filled_up_to_multiple_of(tmp_path):
    loader = attach(on_texts(tmp_path), 200, layout="packed", multiple_of=64).get_train_dataloader()
    for _ in range(2):
        assert {batch["input_ids"].shape[1] for batch in loader} <= {64, 128, 192}
        assert sum(int(batch["used_length"]) for batch in loader) == 2000


def test_a_sample_beyond_the_models_positions_is_refused(tmp_path):
    def made(texts=TEXTS, **config):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**heads.TEXT, max_position_embeddings=32, **config))
        return on_texts(tmp_path, texts, model, max_steps=9)

    with pytest.raises(ValueError, match=r"Sample \d+ has 40 tokens, and the model has 32 positions"):
        attach(made(), 128)
    with pytest.raises(ValueError, match="A sample has 40 tokens"):
        attach(made(datasets.Dataset.from_list(TEXTS).to_iterable_dataset()), 128, layout="packed").train()
    assert attach(made(), 32, oversize="drop").train().global_step == 9
    scaled = made(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    assert attach(scaled, 128).train().global_step == 9


@pytest.mark.parametrize(("name", "form"), [("seq2seq", "list"), ("choice", "table"), ("seq2seq", "stream")])
def test_a_checkpoint_from_before_a_measure_was_corrected_resumes(name, form, tmp_path):
    samples = [sample | {"number": number} for number, sample in enumerate(samples_for(name) * 3)]
    table, seen = datasets.Dataset.from_list(samples), []
    dataset = {"list": samples, "table": table, "stream": table.to_iterable_dataset()}[form]

    def made(**changes):
        model, collate = built(name)[0], heads.collator_for(name, built(name)[0])

        def recorded(rows):
            return collate([{key: row[key] for key in ("input_ids", "labels")} for row in rows]) | {
                "numbers": torch.tensor([row["number"] for row in rows])
            }

        def record(_model, arguments, inputs):
            seen.extend(inputs.pop("numbers").tolist() * torch.is_grad_enabled())
            return arguments, inputs

        model.register_forward_pre_hook(record, with_kwargs=True)
        return one_step_trainer(model, dataset, recorded, tmp_path, learning_rate=0.01, **changes)

    first = made(max_steps=2, save_strategy="steps", save_steps=2)
    attach(first, 90, max_samples=3, sizes=lambda sample: len(sample["input_ids"])).train()

    if form != "stream":  # as release 0.1 wrote it
        saved = json.loads((path := tmp_path / "checkpoint-2" / "trainer_state.json").read_text())
        del saved["stateful_callbacks"]["evenbatch"]["recent_targets"]
        saved["stateful_callbacks"]["evenbatch"]["format"] = 1
        path.write_text(json.dumps(saved))
    attach(made(max_steps=14), 90, max_samples=3).train(True)
    assert sorted(seen[:27]) == list(range(27))


def test_a_decoders_classifier_pools_its_last_real_token_whatever_the_collator_pads_with(tmp_path):
    torch.manual_seed(0)
    model = hf.LlamaForSequenceClassification(hf.LlamaConfig(**heads.TEXT, pad_token_id=63, initializer_range=0.2))
    samples = samples_for("classification")
    alone = np.mean([model(**pad([sample])).loss.item() for sample in samples])
    trainer = attach(one_step_trainer(model, samples, pad, tmp_path, per_device_eval_batch_size=9), 999)
    assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(alone)
    assert trainer.train().training_loss == pytest.approx(alone)


@pytest.mark.parametrize("slots", [1, pytest.param(8, marks=pytest.mark.long)])
def test_a_class_of_long_samples_is_learnt_at_its_true_share_under_the_default_clipping(slots, tmp_path):
    lengths = np.random.default_rng(0).lognormal(4, 0.8, 3000).astype(int).clip(4, 512)
    long = lengths >= np.quantile(lengths, 0.8)
    samples = [{"input_ids": np.ones(n, int), "labels": int(label)} for n, label in zip(lengths, long, strict=True)]
    defaults = {"max_grad_norm": 1.0, "optim": "adamw_torch", "learning_rate": 0.03, "max_steps": 300}
    trainer = one_step_trainer(heads.Prior(), samples, pad, tmp_path, gradient_accumulation_steps=slots, **defaults)
    attach(trainer, 2048).train()
    assert trainer.model.logits.softmax(0)[1].item() == pytest.approx(long.mean(), abs=0.02)
