"""`attach(context=)` trains on every target of a long document, once."""

from collections import Counter

import datasets
import pytest
import torch

from evenbatch.integrations.transformers import attach

from support import trainer_jobs
from support.step_jobs import on_lengths

DOCUMENTS = [
    list(range(3 + number % 20, 3 + number % 20 + length)) for number, length in enumerate([40, 5, 33, 8, 17] * 4)
]
TEXTS = [{"input_ids": ids, "labels": ids, "source": "long" if len(ids) > 20 else "short"} for ids in DOCUMENTS]
TARGETS = Counter(token for ids in DOCUMENTS for token in ids[1:])


def targets_trained(trainer):
    """Those of each batch, in turn. No sample may pass the context of 12."""
    batches = []

    def record(_model, _arguments, inputs):
        if torch.is_grad_enabled():
            assert inputs["position_ids"].max() < 12
            batches.append(inputs["labels"][inputs["labels"] != -100].tolist())

    with trainer.model.register_forward_pre_hook(record, with_kwargs=True):
        trainer.train()
    return batches


def test_sft_trains_every_target_once(tmp_path):
    texts = [{"input_ids": ids} for ids in DOCUMENTS]
    trainer = trainer_jobs.trainer_of("sft", tmp_path, texts, max_length=None, num_train_epochs=1)
    batches = targets_trained(attach(trainer, 48, context=12, layout="packed"))
    assert Counter(token for batch in batches for token in batch) == TARGETS


@pytest.mark.parametrize("by", ["column", "dict"])
def test_a_mixtures_chunks_keep_their_source(by, tmp_path):
    texts = [
        {"input_ids": [token] * length, "labels": [token] * length, "source": str(token)}
        for token, length in [(5, 40), (6, 7)] * 20
    ]
    options = {"sources": "source"} if by == "column" else {"sizes": {"5": [40] * 20, "6": [7] * 20}}
    texts = texts if by == "column" else texts[::2] + texts[1::2]
    trainer = attach(
        on_lengths(tmp_path, texts, max_steps=5), 96, context=12, layout="packed", weights={"5": 3, "6": 1}, **options
    )
    counts = Counter(token for batch in targets_trained(trainer) for token in batch)
    assert counts[5] / counts.total() == pytest.approx(0.75, abs=0.04)


def test_a_stream_is_cut_and_resumes_inside_a_document(tmp_path):
    def made(**changes):
        stream = datasets.Dataset.from_list(TEXTS).to_iterable_dataset()
        return attach(on_lengths(tmp_path, stream, max_steps=12, **changes), 48, context=12, layout="packed")

    batches = targets_trained(made(save_strategy="steps", save_steps=3))
    epochs = [Counter(token for batch in batches[:end] for token in batch) for end in range(13)]
    assert TARGETS in epochs
    resumed = made()
    resumed.train = lambda train=resumed.train: train(str(tmp_path / "checkpoint-3"))
    assert targets_trained(resumed) == batches[3:]


def test_what_would_lose_text_is_refused_or_told(tmp_path, caplog):
    texts = [{"input_ids": ids} for ids in DOCUMENTS]
    with pytest.raises(ValueError, match="max_length=None"):
        attach(trainer_jobs.trainer_of("sft", tmp_path, texts), 48, context=12)
    with pytest.raises(ValueError, match=r"max_length=None.*context=32"):
        attach(trainer_jobs.trainer_of("sft", tmp_path, texts, packing=True, max_length=32), 48)
    for kind in ("classifier", "t5"):
        with pytest.raises(ValueError, match="causal language model"):
            attach(trainer_jobs.trainer_of(kind, tmp_path), 48, context=12)
    with pytest.raises(ValueError, match=r"-100|−100|mask"):
        attach(trainer_jobs.trainer_of("causal", tmp_path), 48, context=12)
    attach(trainer_jobs.trainer_of("sft", tmp_path, texts, max_length=32), 48)
    assert "8 of the 20 samples end at the trainer's max_length" in caplog.text
