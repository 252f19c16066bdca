import datasets
import pytest
import torch
import trl

import evenbatch as eb
from evenbatch.integrations.transformers import attach

from support import mixed_jobs, trainer_jobs
from support.launch import on_ranks
from support.mixed_jobs import COUNT, SIZES, STEPS, STOP, WEIGHTS


def test_every_library_trains_on_mixtures_and_streams_and_resumes_them(tmp_path):
    ranks = on_ranks(2, mixed_jobs.everywhere, tmp_path)
    assert all(isinstance(found, dict) for found in ranks), ranks
    assert sorted(ranks[0].pop("sharded") + ranks[1].pop("sharded")) == list(range(69))
    for name in ranks[0]:
        for rank, (whole, rest) in enumerate(found[name] for found in ranks):
            assert rest == whole[2 * STOP :], name
            if name.endswith("mixture"):
                options = {"weights": WEIGHTS, "steps": STEPS, "accumulate": 2, "rank": rank, "ranks": 2}
                assert whole == list(eb.MixtureSampler(SIZES, 64, **options)), name
        if not name.endswith("mixture"):  # the same stream gives the same first epoch in every library
            epochs = [found["accelerate-" + name.split("-")[1]][0] for found in ranks]
            assert sorted(number for epoch in epochs for batch in epoch for number in batch) == list(range(COUNT))
            for found, epoch in zip(ranks, epochs, strict=True):
                assert all(batch in ([], same) for batch, same in zip(epoch, found[name][0], strict=False)), name
                assert len(found[name][0]) == (len(epoch) if name.startswith("accelerate") else 2 * STEPS)


@pytest.mark.parametrize("kind", ["causal", "sft"])
def test_a_packed_stream_makes_the_update_that_a_plan_of_the_same_samples_does(kind, tmp_path):
    table = datasets.Dataset.from_list(trainer_jobs.samples(kind, 12))
    planned = trainer_jobs.trainer_of(kind, tmp_path, table.to_list(), max_steps=1)
    streamed = trainer_jobs.trainer_of("causal", tmp_path, table.to_iterable_dataset(), max_steps=1)
    if kind == "sft":
        model, tokenizer = trainer_jobs.model_of(kind), trainer_jobs.tokenizer()
        streamed = trl.SFTTrainer(model, planned.args, None, table.to_iterable_dataset(), processing_class=tokenizer)
    for trainer in (planned, streamed):
        attach(trainer, budget=400, layout="packed").train()
    torch.testing.assert_close(streamed.model.state_dict(), planned.model.state_dict())
