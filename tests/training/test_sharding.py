import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from evenbatch.tasks import lm
from evenbatch.training import evaluate

from support import sharded_training as jobs
from support import training_jobs
from support.launch import on_ranks

FIXTURES = Path(__file__).parents[1] / "fixtures"
LANGUAGE = {
    "full": ({}, {"shard": True}, False),
    "stored in bf16": ({"dtype": "auto"}, {"shard": True}, False),
    "lora": ({"lora": 2, "dtype": "auto"}, {"shard": True, "keep_best": True}, False),
    "by the caller": ({}, {}, True),
}


def lines_of(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [number for line in lines for number in (line["loss"], line["gradient_norm"], line["samples"])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    (folder / "text").write_text("\n".join("even " * (1 + line % 9) + str(line) for line in range(20)))
    lm.prepare(folder / "text", "bytes", folder / "tokens", separator="\n")
    model, tokenizer = lm.load("tiny")
    for part in (model.bfloat16(), tokenizer):
        part.save_pretrained(folder / "model")
    return folder


@pytest.fixture(scope="module")
def on_two(folder):
    """The outcomes of all jobs on the first of two ranks."""
    for name in ("run-1", "run-2"):
        shutil.copytree(FIXTURES / name, folder / name)
    work = {"joined": (jobs.joined,)}
    for name, (loading, settings, by_caller) in LANGUAGE.items():
        settings = settings | {"out": folder / name, "steps": 4}
        work[name] = (jobs.language, folder / "tokens", folder / "model", loading, settings, by_caller)
    work |= {
        "momentum": (jobs.with_momentum, {"shard": True, "steps": 2, "accumulate": 3, "out": folder / "momentum"}),
        "run-1": (jobs.stored, folder / "run-1", {"shard": True, "steps": 4}),
        "run-2": (jobs.stored, folder / "run-2", {"shard": True, "steps": 4}),
        "dropout": (training_jobs.train, {"dropout": 0.3, "silent": 60}, {"shard": True, "accumulate": 2}),
        "bf16": (jobs.in_bf16, folder / "tokens", folder / "model", {}),
        "bf16 lora": (jobs.in_bf16, folder / "tokens", folder / "model", {"lora": 2, "dtype": "auto"}),
        "batch norm": (jobs.with_batch_norm,),
        "half": (jobs.half_sharded,),
        "twice": (jobs.calling_twice,),
    }
    outcomes = on_ranks(2, jobs.several, *work.values())
    assert isinstance(outcomes[0], list), outcomes
    return dict(zip(work, outcomes[0], strict=True))


@pytest.mark.parametrize("name", LANGUAGE)
def test_a_sharded_language_model_trains_and_is_saved_as_on_one_process(folder, on_two, tmp_path, name):
    loading = {"lora": 2} if name == "lora" else {}
    settings = {"out": tmp_path, "steps": 4, "accumulate": 2}
    _, expected, _ = jobs.language(folder / "tokens", folder / "model", loading, settings)
    result, evaluated, share = on_two[name]
    assert lines_of(folder / name) == pytest.approx(lines_of(tmp_path), rel=1e-4)
    assert (result.validation["loss"], evaluated) == pytest.approx((expected, expected), rel=1e-4)
    assert share == pytest.approx(0.5, abs=0.01)
    saved = lm.LanguageTask(folder / "tokens", *lm.load(folder / name))
    assert evaluate(saved, 128)["loss"] == pytest.approx(expected, rel=1e-4)
    assert {path.name for path in (folder / name).iterdir()} == {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(("name", "loading"), [("bf16", {}), ("bf16 lora", {"lora": 2})])
def test_in_bf16_no_block_stays_whole_after_the_forward_pass(folder, on_two, name, loading):
    unsharded, expected, _ = jobs.in_bf16(folder / "tokens", folder / "model", loading)
    alive, loss, trained_in = on_two[name]
    assert unsharded > 0.8
    assert (alive, trained_in) == (0, {torch.float32})
    assert loss == pytest.approx(expected, rel=0.01)


def test_a_block_with_batch_norm_is_sharded_in_bf16_too(on_two):
    assert on_two["batch norm"] == 2


def test_an_adapters_checkpoint_leaves_its_base_out(folder, on_two):
    names = [name for path in (folder / "lora/checkpoints").glob("*/*.safetensors") for name in load_file(path)]
    assert names and all("lora_" in name for name in names if name.startswith("model/"))


def test_dropout_and_accumulation_are_as_on_one_process(on_two):
    _, expected, _ = training_jobs.train({"dropout": 0.3, "silent": 60}, {"accumulate": 4})
    assert torch.allclose(on_two["dropout"][1], expected, atol=1e-5)


def test_a_checkpoint_resumes_on_other_ranks_sharded_or_not(folder, on_two):
    """Each step has six slots, so the plan stays the same. Three ranks leave some shards empty."""
    out = folder / "momentum"
    first = (jobs.with_momentum, {"shard": True, "steps": 3, "accumulate": 2, "out": out})
    on_ranks(3, jobs.several, first, (jobs.with_momentum, {"steps": 4, "accumulate": 2, "out": out}))
    assert len(lines_of(out)) == 3 * 4
    found = jobs.with_momentum({"steps": 5, "accumulate": 6, "out": out})
    assert torch.allclose(found, jobs.with_momentum({"steps": 5, "accumulate": 6}), atol=1e-6)


@pytest.mark.parametrize("name", ["run-1", "run-2"])
def test_a_stored_run_resumes_sharded(on_two, tmp_path, name):
    expected = jobs.stored(shutil.copytree(FIXTURES / name, tmp_path / name), {"accumulate": 2, "steps": 4})
    assert torch.allclose(on_two[name], expected, atol=1e-6)


@pytest.mark.parametrize(("name", "words"), [("half", "fully_shard on the whole model"), ("twice", "blocks()")])
def test_what_cannot_be_sharded_exactly_is_refused(on_two, name, words):
    assert words in str(on_two[name])
