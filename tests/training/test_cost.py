import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import evenbatch as eb
from evenbatch.training import Settings, Task, _calibrate, calibrate, fit, transformer_cost

SIZES = np.random.default_rng(0).lognormal(4, 1, 500).astype(int)
SHAPE = {"vocab_size": 900, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.mark.parametrize(
    "truth",
    [eb.Cost(per_sample=3e-3, linear=1e-4, quadratic=2e-7), eb.Cost(linear=1e-3), eb.Cost(linear=0, quadratic=1e-6)],
)
def test_calibrate_recovers_a_cost_through_a_slow_start_and_a_stall(truth, monkeypatch):
    clock, batches = [0.0], []

    def step(batch):
        batches.append(batch)
        clock[0] += truth(SIZES[batch]).sum() + 5 * (len(batches) in (1, 12))

    monkeypatch.setattr(_calibrate.time, "perf_counter", lambda: clock[0])
    assert vars(calibrate(step, SIZES, 600)) == pytest.approx(vars(truth), abs=1e-10)
    assert len(batches) <= 32
    assert max(len(batch) * SIZES[batch].max() for batch in batches) <= 600


def test_calibrate_takes_equal_sizes_and_refuses_none():
    assert calibrate(sum, [7] * 9)(7) > 0
    for sizes in ([], [0, 0], [[1, 2]]):
        with pytest.raises(ValueError, match="size"):
            calibrate(sum, sizes)


@pytest.mark.parametrize(
    ("kind", "config", "seen"),
    [
        ("LlamaForCausalLM", transformers.LlamaConfig(**SHAPE, intermediate_size=200, num_key_value_heads=1), 0.5),
        ("GPT2LMHeadModel", transformers.GPT2Config(**SHAPE), 0.5),
        ("BertModel", transformers.BertConfig(**SHAPE, intermediate_size=200), 1),
        ("DistilBertModel", transformers.DistilBertConfig(**SHAPE, hidden_dim=100), 1),
    ],
)
def test_a_configs_cost_is_pytorchs_count_of_its_multiplications(kind, config, seen):
    model, counts = getattr(transformers, kind)._from_config(config, attn_implementation="eager"), []
    for length in (10, 20, 30):
        with FlopCounterMode(display=False) as counter:
            model(input_ids=torch.ones(1, length, dtype=torch.long))
        counts.append(counter.get_total_flops())
    quadratic, linear, _ = np.polyfit([10, 20, 30], counts, 2)
    assert transformer_cost(config) == transformer_cost(model)
    assert transformer_cost(config).quadratic == pytest.approx(seen * quadratic / linear, rel=0.01)


def test_fit_takes_the_cost_from_a_transformers_config():
    trained = []

    class Own(Task):
        model, sizes, layout = transformers.GPT2Model(transformers.GPT2Config(**SHAPE)), SIZES, "packed"

        def batch(self, indices, rng):
            return torch.tensor(indices)

        def loss(self, batch):
            trained.append(batch.tolist())
            return self.model.ln_f.weight.sum(), 1

    def planned(cost):
        return list(eb.BatchSampler(SIZES, 4096, layout="packed", cost=cost, accumulate=4))

    fit(Own(), Settings(budget=4096, accumulate=4, device="cpu"))
    assert trained == planned(transformer_cost(Own.model))
    assert trained != planned(None)
