from importlib.util import find_spec
from itertools import islice

import lightning
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from evenbatch.distributed import loss_scale
from evenbatch.integrations import accelerate as for_accelerate
from evenbatch.integrations import lightning as for_lightning
from evenbatch.tensors import pad

from support import weight_jobs
from support.launch import on_ranks
from support.lightning_jobs import QUIET
from support.weight_jobs import LOSSES, ROWS, SIZES, Table, after_one_batch, as_dict

pytestmark = pytest.mark.filterwarnings("ignore")
in_both = pytest.mark.parametrize("train", [weight_jobs.train_with_accelerate, weight_jobs.train_with_lightning])
token_loss = LOSSES["tokens"][1]


def one_step(train, model, **options):
    train(
        model, torch.optim.SGD(model.parameters(), 1.0), DataLoader(ROWS, collate_fn=as_dict), SIZES, 28, 4, **options
    )


@in_both
@pytest.mark.parametrize("name", LOSSES)
def test_a_plain_loss_gives_the_update_of_one_batch(train, name):
    torch.testing.assert_close(weight_jobs.after_one_step(train, name), after_one_batch(name))


@pytest.mark.parametrize("name", LOSSES)
def test_whichever_batch_comes_first_every_target_counts_the_same(name):
    """A first batch with one sample, or with no padding, fits several ways of counting."""
    start, rng = Table(None).table.weight.detach(), np.random.default_rng(0)
    for seed in range(8):
        rows = [rng.integers(1, 5, size).tolist() for size in rng.choice([2, 3, 5, 5, 14, 14, 27], 6)]
        found = weight_jobs.after_one_step(weight_jobs.train_with_accelerate, name, 6, rows, seed=seed)
        ours, whole = found - start, after_one_batch(name, rows) - start
        torch.testing.assert_close(ours / ours.norm(), whole / whole.norm(), atol=1e-4, rtol=0, msg=str(rows))


@in_both
def test_a_mask_that_the_batch_does_not_show_is_refused_until_targets_counts_it(train):
    def odd_tokens(table, batch):
        return table(batch["input_ids"])[batch["input_ids"] % 2 == 1][:, 0].square().mean()

    with pytest.raises(ValueError, match="targets="):
        one_step(train, Table(odd_tokens))
    one_step(train, model := Table(odd_tokens), targets=lambda batch: (batch["input_ids"] % 2).sum())
    (whole := Table(odd_tokens))(as_dict(ROWS)).backward()
    torch.testing.assert_close(model.table.weight, whole.table.weight - whole.table.weight.grad)


def test_it_does_so_on_two_ranks_and_with_fillers():
    for updates in on_ranks(2, weight_jobs.on_two_ranks):
        assert isinstance(updates, dict), updates
        for case, weights in updates.items():
            torch.testing.assert_close(torch.tensor(weights), after_one_batch(case[0]), msg=str(case))


def test_accelerate_does_so_under_deepspeeds_default_config():
    if not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    for outcome in on_ranks(2, weight_jobs.under_deepspeed):
        assert isinstance(outcome, tuple), outcome
        assert outcome[0] == "DeepSpeedEngine"
        torch.testing.assert_close(torch.tensor(outcome[1]), after_one_batch("tokens"))


@in_both
@pytest.mark.parametrize("accumulate", [1, 8])
def test_a_classifier_learns_how_common_the_long_class_is(train, accumulate):
    assert weight_jobs.learnt_share(train, accumulate) == pytest.approx(0.2, abs=0.02)


@in_both
@pytest.mark.parametrize("hidden", [False, True])
def test_a_causal_models_first_labels_are_no_targets_even_if_its_graph_is_hidden(train, hidden):
    def loss(_, batch):
        mean = model.language(**batch).loss
        return mean.clamp(max=100) if hidden else mean

    model = Table(loss)
    shape = {"vocab_size": 5, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    model.language = GPT2LMHeadModel(GPT2Config(**shape)).eval()
    weight = model.language.lm_head.weight
    expected = weight - torch.autograd.grad(model(as_dict(ROWS)), weight)[0]
    one_step(train, model)
    torch.testing.assert_close(weight, expected)


@in_both
def test_a_program_that_scales_by_itself_stops_before_any_update(train):
    def scaled(table, batch):
        targets = (batch["labels"] != -100).sum()
        return token_loss(table, batch) * targets * loss_scale(targets)

    with pytest.raises(RuntimeError, match="Remove loss_scale"):
        one_step(train, model := Table(scaled))
    assert torch.equal(model.table.weight, Table(None).table.weight)


@in_both
def test_a_loss_with_another_divisor_is_refused_until_targets_says_what_it_is(train):
    def by_a_constant(table, batch):
        return token_loss(table, batch, reduction="sum") / sum(SIZES)

    with pytest.raises(ValueError, match="targets="):
        one_step(train, Table(by_a_constant))
    one_step(train, model := Table(by_a_constant), targets="sum")
    torch.testing.assert_close(model.table.weight, after_one_batch("tokens"))


def test_a_contrastive_loss_is_refused_and_a_classifier_whose_labels_count_up_is_not():
    def train(loss):
        rows = [{"input_ids": [number + 1], "labels": number} for number in range(4)]
        model, plain = (
            Table(loss),
            DataLoader(rows, collate_fn=lambda batch: pad(batch) if loss is classifying else pad(batch)["input_ids"]),
        )
        weight_jobs.train_with_accelerate(model, model.configure_optimizers(), plain, [1] * 4, 4, 1, shuffle=False)
        return model.table.weight

    def classifying(table, batch):
        return functional.cross_entropy(table(batch["input_ids"])[:, 0, :4], batch["labels"])

    def contrasting(table, batch):
        return functional.cross_entropy(table(batch)[:, 0] @ table(batch)[:, 0].T, torch.arange(len(batch)))

    assert not torch.equal(train(classifying), Table(None).table.weight)
    with pytest.raises(ValueError, match=r"contrastive.*unpad"):
        train(contrasting)


@in_both
def test_sizes_in_another_order_than_the_datasets_are_refused(train):
    rows = [[1] * length for length in range(2, 200)]
    model, sizes = Table(token_loss), [len(row) for row in reversed(rows)]
    with pytest.raises(ValueError, match=r"Sample \d+ has"):
        train(model, model.configure_optimizers(), DataLoader(rows, collate_fn=as_dict), sizes, 400, 1)


def accelerated(accumulate=4):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=accumulate), Table(token_loss)
    model, optimizer = accelerator.prepare(model, model.configure_optimizers())
    plain = DataLoader(ROWS, collate_fn=as_dict)
    return accelerator, model, optimizer, for_accelerate.prepare(accelerator, plain, SIZES, 28)


def test_accelerate_refuses_a_loop_that_gathers_a_step_first():
    accelerator, model, _, loader = accelerated()
    step = list(islice(batches := iter(loader), 4))
    with pytest.raises(RuntimeError, match="one batch at a time"):
        accelerator.backward(model(step[0]))
    batches.close()


def test_accelerate_refuses_a_loss_that_may_be_of_either_of_two_loaders():
    accelerator, model, _, loader = accelerated(1)
    other = for_accelerate.prepare(accelerator, DataLoader(ROWS, collate_fn=as_dict), SIZES, 28)
    first, second = iter(loader), iter(other)
    for batches in (first, second, first):
        accelerator.backward(model(next(batches)))
    with pytest.raises(RuntimeError, match="Two prepared loaders"):
        accelerator.backward(model(next(first)) + model(next(second)))


def test_accelerate_refuses_an_update_from_a_loss_that_it_did_not_weigh():
    _, model, optimizer, loader = accelerated(1)
    for batch in islice(loader, 1):
        model(batch).backward()
        with pytest.raises(RuntimeError, match=r"accelerator\.backward"):
            optimizer.step()


def test_accelerate_leaves_a_loss_from_outside_the_loop_alone():
    accelerator, model, _, loader = accelerated(1)
    next(iter(loader))
    accelerator.backward(model(as_dict(ROWS)))
    torch.testing.assert_close(model.table.weight - model.table.weight.grad, after_one_batch("tokens"))


@pytest.mark.parametrize("before_backward", [False, True])
def test_accelerate_resumes_to_the_weights_of_an_unbroken_run_with_dropout(before_backward, tmp_path):
    def run(checkpoint):
        torch.manual_seed(0)
        accelerator, model, optimizer, loader = accelerated(1)
        model.loss = lambda table, batch: token_loss(lambda ids: functional.dropout(table(ids)), batch)
        if checkpoint:
            accelerator.load_state(checkpoint)
        next(iter(loader), None)
        for epoch in range(loader.epoch, 2):
            for number, batch in enumerate(loader):
                if before_backward and not checkpoint:
                    accelerator.save_state(tmp_path / f"{epoch}-{number}")
                accelerator.backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()
                if not before_backward and not checkpoint:
                    accelerator.save_state(tmp_path / f"{epoch}-{number}")
        return model.table.weight

    unbroken = run(None)
    checkpoints = list(tmp_path.iterdir())
    assert len(checkpoints) == 8
    for checkpoint in checkpoints:
        assert torch.equal(run(checkpoint), unbroken), checkpoint


def test_lightning_weighs_a_manual_step_and_logs_the_plain_loss():
    class Manual(Table):
        def training_step(self, batch):
            self.manual_backward(loss := self(batch))
            plain.append(token_loss(self.table, batch) == loss)
            counts.append(int((batch["labels"] != -100).sum()))
            (gradient,) = torch.autograd.grad(self(batch), self.table.weight)
            torch.testing.assert_close(self.table.weight.grad, gradient * counts[-1] * len(counts) / sum(counts))
            self.zero_grad()

    model, plain, counts, trainer = Manual(token_loss), [], [], lightning.Trainer(max_epochs=1, **QUIET)
    model.automatic_optimization = False
    trainer.fit(model, for_lightning.prepare(trainer, DataLoader(ROWS, collate_fn=as_dict), SIZES, 28))
    assert sum(counts) == sum(SIZES)
    assert all(plain)
