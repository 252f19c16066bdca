"""Each private name of `Trainer` and TRL that `attach` uses is still there, and still means what it did."""

import inspect
import pkgutil

import pytest
import torch
import transformers as hf

from evenbatch.integrations.transformers import _private

from support import trainer_jobs


@pytest.mark.parametrize(
    ("ours", "caller", "argument"),
    [
        ("training_loop", "train", "resume_from_checkpoint"),
        ("init_training_state", "_inner_training_loop", "max_steps"),
        ("save_checkpoint", "_maybe_log_save_evaluate", "model"),
        ("prepare_inputs", "training_step", "inputs"),
    ],
)
def test_the_trainer_still_calls_each_method_that_attach_replaces(ours, caller, argument):
    name = _private.METHODS[ours]
    assert f"self.{name}" in inspect.getsource(getattr(hf.Trainer, caller))
    assert argument in inspect.signature(getattr(hf.Trainer, name)).parameters


@pytest.mark.parametrize("name", [_private.SFT_TRAINER, *_private.PAIR_TRAINERS])
def test_trls_trainers_are_defined_where_they_were(name):
    kind = pkgutil.resolve_name(name)
    assert f"{kind.__module__}.{kind.__name__}" == name


def test_a_trainers_count_of_items_its_inputs_and_its_sampler(tmp_path):
    trainer, batch = trainer_jobs.trainer_of("causal", tmp_path), {"labels": torch.tensor([[-100, 4, 5]])}
    assert _private.num_items_in(trainer, batch) == 2
    assert _private.prepared_inputs(trainer, batch).keys() == batch.keys()
    assert _private.custom_sampler(trainer) is None
    trainer._get_train_sampler = lambda *_: [3, 1]
    assert _private.custom_sampler(trainer) == [3, 1]
    with _private.skipping_no_batches_of(list):
        assert hf.trainer.skip_first_batches([3, 1], 1) == [3, 1]
