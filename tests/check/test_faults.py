"""Each check fails when the thing that it checks is broken."""

from importlib import metadata

import pytest
import torch

import evenbatch as eb
from evenbatch.check import _batches, _machine, _planner, _precision, _training
from evenbatch.check._outcome import outcome_of
from evenbatch.tensors.attention import _interface, _spans
from evenbatch.training._update import Learner

from support import check_jobs
from support.launch import on_ranks

ON_CPU = torch.device("cpu"), [torch.float32]


def fault_of(check, *arguments):
    outcome = outcome_of("", lambda: check(*arguments))
    assert not outcome.passed and outcome.detail in outcome.traceback
    return outcome.detail


def test_a_plan_that_loses_a_sample_or_passes_the_budget(monkeypatch):
    plan = eb.plan
    monkeypatch.setattr(eb, "plan", lambda sizes, *rest, **options: plan(sizes[:-1], *rest, **options))
    assert "each sample once" in fault_of(_planner.plans)
    monkeypatch.setattr(eb, "plan", lambda sizes, budget, **options: plan(sizes, budget + 9, **options))
    assert "the budget is 512" in fault_of(_planner.plans)


def test_a_sampler_that_forgets_its_position(monkeypatch):
    monkeypatch.setattr(eb.MixtureSampler, "load_state_dict", lambda *_: None)
    assert "a mixture does not resume" in fault_of(_planner.samplers)


def test_a_pytorch_that_is_too_old(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "2.4.0" if name == "torch" else version(name))
    assert "torch is 2.4.0, and evenbatch needs >=2.8" in fault_of(_machine.supported)


def test_what_only_another_extra_needs_is_no_fault(monkeypatch):
    needs = ["transformers>=5.20; extra == 'train'", "transformers<5; extra == 'haystack'"]
    monkeypatch.setattr(metadata, "requires", lambda _: needs)
    assert outcome_of("", _machine.supported).passed


@pytest.mark.parametrize("check", [_batches.flat, _batches.shared_prefixes, _batches.unpadded])
def test_attention_that_ignores_a_window(check, monkeypatch):
    monkeypatch.setattr(_batches, "_ALL", only := {"Mistral": _batches._ALL["Mistral"]})
    monkeypatch.setattr(_batches, "CAUSAL", only)
    monkeypatch.setattr(_spans.AttentionSpec, "is_local", lambda *_: False)
    assert "Mistral's outputs" in fault_of(check, *ON_CPU)


def test_attention_whose_gradient_alone_is_wrong(monkeypatch):
    def spoilt(query, *rest):
        return _spans.attend_span(0.9 * query + 0.1 * query.detach(), *rest)

    monkeypatch.setattr(_interface, "attend_span", spoilt)
    assert "Llama's gradients" in fault_of(_batches.flat, *ON_CPU)


def test_padding_that_is_seen(monkeypatch):
    pad = _batches.pad
    monkeypatch.setattr(_batches, "pad", lambda samples: pad(samples, side="left"))
    assert "GPT-2's outputs" in fault_of(_batches.padded, *ON_CPU)


def test_a_resume_that_loses_the_optimisers_state(monkeypatch, tmp_path):
    restore = Learner.restore
    monkeypatch.setattr(Learner, "restore", lambda self, saved: (restore(self, saved), self.optimizer.state.clear()))
    assert "an unbroken run's" in fault_of(_training.resuming, "auto", tmp_path, False)
    assert list(tmp_path.iterdir()) == []


def test_a_weight_that_gets_no_gradient_under_autocast(monkeypatch):
    linear = torch.nn.functional.linear

    def cached(inputs, weight, bias=None):
        return linear(inputs, weight.detach() if torch.is_autocast_enabled("cpu") else weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", cached)
    assert "is 100% off that in float32" in fault_of(_precision.in_bf16, "cpu", False)


def test_on_two_ranks_the_first_reports_and_all_exit_alike():
    (status, report), other = on_ranks(2, check_jobs.check)
    assert (status, other, report["passed"], report["machine"]["ranks"]) == (0, (0, None), True, 2)
    assert {"ranks", "collectives", "sharded resume", "resume", "sharded bf16", "speed"} < {
        one["name"] for one in report["checks"]
    }

    (status, report), other = on_ranks(2, check_jobs.check, "with faults")
    failed = {one["name"]: one["detail"] for one in report["checks"] if not one["passed"]}
    assert (status, other, report["passed"], list(failed)) == (1, (1, None), False, ["planner", "ranks", "collectives"])
    assert failed["planner"].startswith("on rank 1: ZeroDivisionError") and "versions of numpy" in failed["ranks"]
