"""`attach` finds out what a loss is a mean over. The plain trainer's gradient of one batch is the right answer."""

import random

import datasets
import numpy as np
import pytest
import torch
import transformers as hf

from evenbatch.integrations.transformers import attach
from evenbatch.tensors import pad

from support import heads, trainer_jobs
from support.heads import (
    MeanOfSamples,
    Summed,
    built,
    error_of_a_divided_step,
    gradient_of,
    one_step_trainer,
    samples_for,
)

CLASS_WEIGHTS = torch.tensor([1.0, 5.0])


class ClassWeighted(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits, labels, CLASS_WEIGHTS)


@pytest.mark.parametrize("name", heads.RIGHT)
def test_a_divided_step_has_one_batchs_gradient(name, tmp_path):
    assert error_of_a_divided_step(*built(name), tmp_path) < 1e-4


@pytest.mark.parametrize("name", heads.REFUSED)
def test_a_loss_that_no_weighing_makes_right_is_refused_before_any_update(name, tmp_path):
    with pytest.raises(ValueError, match=r"not a mean or a sum.*targets=.*unpad"):
        error_of_a_divided_step(*built(name), tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": MeanOfSamples},
        {"kind": Summed},
        {"label_smoothing_factor": 0.2},
        {"kind": MeanOfSamples, "attached": {"targets": "samples"}},
        {"kind": Summed, "attached": {"targets": "sum"}},
        {"attached": {"targets": "tokens"}},
        {"attached": {"layout": "packed", "multiple_of": 16}},
    ],
)
def test_a_trainers_own_loss_is_weighed_as_it_is_computed(changes, tmp_path):
    assert error_of_a_divided_step(*built("causal"), tmp_path, **changes) < 1e-4


@pytest.mark.parametrize("kind", [hf.Trainer, MeanOfSamples])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_still_tells_tokens_from_samples(kind, autocast, tmp_path):
    model, head = built("causal")
    model = model if autocast else model.bfloat16()
    assert error_of_a_divided_step(model, head, tmp_path, kind=kind, bf16=autocast) < 0.02
    wrong = {"targets": "tokens" if kind is MeanOfSamples else "samples"}
    assert error_of_a_divided_step(model, head, tmp_path, wrong, kind=kind, bf16=autocast) > 0.1


def test_a_loss_that_takes_a_row_for_a_sample_is_refused_packed_unless_it_reads_the_boundaries(tmp_path):
    class ByBoundaries(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            lengths = inputs["cu_seq_lens_q"].diff().tolist()
            losses = torch.nn.functional.pad(heads.losses_by_token(model, inputs)[0][0], (1, 0))
            return torch.stack([sample[1:].mean() for sample in losses.split(lengths)]).mean()

    def made(kind, **changes):
        return one_step_trainer(built("causal")[0], samples_for("causal"), pad, tmp_path, kind, **changes)

    with pytest.raises(ValueError, match=r'when they share a row.*layout="padded"'):
        attach(made(MeanOfSamples), 64, layout="packed").train()
    packed = attach(made(ByBoundaries, gradient_accumulation_steps=3), 64, layout="packed")
    torch.testing.assert_close(gradient_of(packed), gradient_of(made(MeanOfSamples, per_device_train_batch_size=9)))


def test_gpt2_is_packed_though_the_trainer_counts_its_first_labels(tmp_path):
    torch.manual_seed(0)
    model = heads.without_dropout(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)))
    expected = model(**pad(samples_for("causal"))).loss.item()
    trainer = one_step_trainer(model, samples_for("causal"), pad, tmp_path, gradient_accumulation_steps=3)
    assert attach(trainer, 64, layout="packed").train().training_loss == pytest.approx(expected, rel=1e-4)


def test_weighted_classes_are_refused_and_right_with_a_function(tmp_path):
    torch.manual_seed(0)
    model = hf.BertForSequenceClassification(hf.BertConfig(**heads.BERT))
    with pytest.raises(ValueError, match="weighs the classes"):
        error_of_a_divided_step(model, "classification", tmp_path, kind=ClassWeighted)
    by_weight = {"targets": lambda batch: CLASS_WEIGHTS[batch["labels"]].sum()}
    assert error_of_a_divided_step(model, "classification", tmp_path, by_weight, kind=ClassWeighted) < 1e-4


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
def test_a_weighted_class_is_noticed_however_rare(form, tmp_path):
    samples = [{"input_ids": [5 + number % 9] * 4, "labels": int(number == 333)} for number in range(999)]
    trainer = one_step_trainer(trainer_jobs.model_of("classifier"), form(samples), pad, tmp_path, ClassWeighted)
    with pytest.raises(ValueError, match="weighs the classes"):
        attach(trainer, 64).train()


def test_the_trial_compiles_nothing(tmp_path):
    modes = []

    def backend(graph, _inputs):
        modes.append(torch.is_grad_enabled())
        return graph

    model = torch.compile(heads.Prior(), backend=backend)
    trainer = one_step_trainer(model, samples_for("classification"), pad, tmp_path)
    trainer.model_accepts_loss_kwargs = False  # the trainer reads the wrapper's signature
    attach(trainer, 64, fair=False).train()
    assert modes == [True]


def test_a_model_that_reads_its_padding_is_refused_however_little_with_the_targets_that_accept_it(tmp_path):
    torch.manual_seed(0)
    model = hf.Wav2Vec2ConformerForCTC(hf.Wav2Vec2ConformerConfig(**heads.AUDIO, vocab_size=32))
    with pytest.raises(ValueError, match=r'when it is padded.*targets="sum"'):
        error_of_a_divided_step(model, "ctc", tmp_path)
    assert error_of_a_divided_step(model, "ctc", tmp_path, {"targets": "sum"}) > 0.01


def test_a_balancing_loss_is_allowed(tmp_path):
    torch.manual_seed(0)
    config = hf.MixtralConfig(**heads.TEXT, num_key_value_heads=2, output_router_logits=True, router_aux_loss_coef=0.02)
    assert error_of_a_divided_step(hf.MixtralForCausalLM(config), "causal", tmp_path) < 0.02


@pytest.mark.parametrize(("seed", "layout"), [(None, "padded"), (3, "packed")])
def test_the_trial_changes_nothing_though_the_collator_the_model_and_the_trainer_keep_state(seed, layout, tmp_path):
    class Counting(hf.Trainer):
        def compute_loss(self, model, *arguments, **options):
            self.calls.append(random.random() + np.random.rand())  # noqa: NPY002
            self.log({"calls": len(self.calls)})
            model.count += 1
            return super().compute_loss(model, *arguments, **options)

    def trained(targets):
        torch.manual_seed(0)
        model = hf.BertForMaskedLM(hf.BertConfig(**heads.TEXT))
        model.register_buffer("count", torch.zeros(()))
        collator = hf.DataCollatorForLanguageModeling(trainer_jobs.tokenizer(mask_token="3"), seed=seed)
        samples = [{"input_ids": sample["input_ids"] * 2} for sample in samples_for("causal")]
        trainer = one_step_trainer(model, samples, collator, tmp_path, Counting, max_steps=3)
        trainer.calls = []
        attach(trainer, 100, targets=targets, layout=layout).train()
        return model.state_dict(), trainer.calls, len(trainer.state.log_history)

    torch.testing.assert_close(trained(None), trained("tokens"), rtol=0, atol=0)


def test_a_stream_is_tried_on_its_first_samples(tmp_path):
    class Clips(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples_for("ctc"))

    def made(samples, **changes):
        return one_step_trainer(heads.without_dropout(built("ctc mean")[0]), samples, pad, tmp_path, **changes)

    streamed = attach(made(Clips(), gradient_accumulation_steps=4), 160 * 60)
    whole = made(samples_for("ctc"), per_device_train_batch_size=9)
    torch.testing.assert_close(gradient_of(streamed), gradient_of(whole), atol=1e-4, rtol=1e-3)


def test_a_loss_that_cannot_be_tried_needs_targets(tmp_path):
    class Penalised(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            loss = model(**inputs).loss
            return loss + 0 * torch.autograd.grad(loss, model.lm_head.weight, retain_graph=True)[0].sum()

    with pytest.raises(ValueError, match=r"could not try the loss.*does not require grad.*targets="):
        error_of_a_divided_step(*built("causal"), tmp_path, kind=Penalised)
    assert error_of_a_divided_step(*built("causal"), tmp_path, {"targets": "tokens"}, kind=Penalised) < 1e-4


@pytest.mark.parametrize(("targets", "message"), [("token", "'tokens'"), (lambda _: -1, "targets returned -1")])
def test_bad_targets_are_named(targets, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        error_of_a_divided_step(*built("causal"), tmp_path, {"targets": targets})


def test_a_sample_of_one_token_that_is_padded_on_the_left_does_not_mislead_the_trial(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in ([5], [7, 9, 4, 4, 8], [6, 3, 8] * 3, [9, 5] * 6)]
    expected = trainer_jobs.model_of("causal")(**pad(rows)).loss.item()
    trainer = trainer_jobs.trainer_of("causal", tmp_path, rows, num_train_epochs=1)
    assert attach(trainer, 32, layout="packed").train().training_loss == pytest.approx(expected, rel=1e-4)
