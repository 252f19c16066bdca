"""The samplers' options, through `attach`."""

from collections import Counter

import pytest
import torch

import evenbatch as eb
from evenbatch.integrations.transformers import attach

from support import trainer_jobs
from support.step_jobs import on_lengths


def texts(token, length, count):
    return [{"input_ids": [token] * length, "labels": [token] * length, "source": str(token)}] * count


def batches_of(trainer, checkpoint=None):
    batches = []

    def record(_module, inputs):
        if torch.is_grad_enabled():
            batches.append(inputs[0].flatten().tolist())

    with trainer.model.get_input_embeddings().register_forward_pre_hook(record):
        trainer.train(checkpoint)
    return batches


def test_no_batch_mixes_buckets_and_a_chunk_has_its_documents(tmp_path):
    samples = (texts(5, 20, 1) + texts(6, 7, 1)) * 12
    trainer = on_lengths(tmp_path, samples, max_steps=-1, num_train_epochs=1)
    batches = batches_of(attach(trainer, 48, layout="packed", context=12, buckets=["a", "b"] * 12))
    assert all(len(set(batch)) == 1 for batch in batches)
    assert Counter(token for batch in batches for token in batch) == {5: 12 * 21, 6: 12 * 7}


def test_a_source_drops_out_after_max_passes(tmp_path):
    trainer = on_lengths(tmp_path, texts(5, 8, 4) + texts(6, 8, 99), max_steps=8)
    attach(trainer, 64, layout="packed", sources="source", weights={"5": 1, "6": 1}, max_passes={"5": 2})
    assert sum(batch.count(5) for batch in batches_of(trainer)) == 2 * 4 * 8


def test_a_dict_of_shards_is_drawn_by_weight_and_resumes(tmp_path):
    def made(**changes):
        sources = {str(token): eb.Shards(lambda _, token=token: texts(token, token, 400), 3) for token in (5, 6)}
        trainer = on_lengths(tmp_path, sources, max_steps=8, **changes)
        return attach(trainer, 64, layout="packed", weights={"5": 3, "6": 1}, window=4)

    batches = batches_of(made(save_strategy="steps", save_steps=3))
    assert sum(batch.count(5) for batch in batches) / sum(map(len, batches)) == pytest.approx(0.75, abs=0.08)
    assert batches_of(made(), str(tmp_path / "checkpoint-3")) == batches[3:]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"label_smoothing_factor": 0.1}, {"budget": 64}, "label_smoothing_factor"),
        ({"max_steps": 2}, {"budget": 64, "sizes": {"all": [9] * 41}}, "a mixture"),
        ({}, {"budget": "auto", "memory": "1GiB"}, "with context_parallel"),
    ],
)
def test_what_does_not_combine_with_context_parallel_is_refused_at_the_call(changes, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        attach(trainer_jobs.trainer_of("causal", tmp_path, **changes), layout="packed", context_parallel=2, **options)


def test_a_stream_object_is_refused_for_the_samples_that_it_reads(tmp_path):
    stream = eb.Stream(texts(5, 8, 4), 64, size=lambda sample: len(sample["input_ids"]))
    for dataset in (stream, {"web": stream}):
        with pytest.raises(TypeError, match="Pass the samples that it reads"):
            attach(on_lengths(tmp_path, dataset, max_steps=2), 64)
