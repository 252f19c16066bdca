"""The flags that every `train` has."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support import synthetic_lidar, synthetic_qa, synthetic_speech
from support.launch import on_ranks
from support.memory_jobs import Tensors
from support.sharded_training import commands


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def tasks(tmp_path):
    squad, encoder = synthetic_qa.squad(tmp_path / "squad.json", 12), synthetic_qa.encoder(tmp_path / "encoder")
    manifest = synthetic_speech.manifest_of(tmp_path, ["ab c", "ba", "c a b", "cab"])
    synthetic_lidar.folder(kitti := tmp_path / "kitti/training")
    (config := tmp_path / "c.json").write_text(json.dumps(synthetic_lidar.document()))
    held_out = tmp_path / "held out"
    synthetic_lidar.folder(other_kitti := held_out / "training", frames=2, first=4)
    other_manifest = synthetic_speech.manifest_of(held_out, ["b ac", "cc"])
    other_squad = synthetic_qa.squad(held_out / "squad.json", 4, seed=1)
    return {
        "qa": [squad, "--model", encoder, "--window", 32, "--stride", 16, "--budget", 64, "--validation", other_squad],
        "speech": [manifest, "--model", synthetic_speech.headless(tmp_path / "ctc"), "--validation", other_manifest],
        "lidar": [kitti, "--config", config, "--max-samples", 1, "--validation", other_kitti],
    }


def test_qa_speech_and_lidar_train_sharded_as_they_do_whole_and_keep_their_best(tasks, tmp_path):
    flags = ["--steps", 2, "--evaluate-every", 1, "--keep-best", "--precision", "fp32", "--json"]
    lines = [
        [task, "train", *own, *flags, "--out", tmp_path / f"{task}{len(shard)}", *shard]
        for task, own in tasks.items()
        for shard in ([], ["--shard"])
    ]
    assert [json.loads(text)["best"]["step"] in (1, 2) for text in on_ranks(2, commands, lines)[0]] == [True] * 6
    for task in tasks:
        assert losses(tmp_path / f"{task}1") == pytest.approx(losses(tmp_path / f"{task}0"), rel=1e-4)
        whole, sharded = (load_file(tmp_path / f"{task}{shard}/model.safetensors") for shard in (0, 1))
        torch.testing.assert_close(sharded, whole, atol=1e-2, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("task", ["qa", "speech", "lidar"])
def test_a_traced_task_has_the_same_losses(cli, tasks, task, tmp_path):
    # Compiled attention draws other numbers for its dropout. The encoder's other dropout stays on.
    synthetic_qa.encoder(tmp_path / "encoder", attention_probs_dropout_prob=0.0)
    cli(task, "train", *tasks[task], "--steps", 2, "--out", "plain")
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert cli(task, "train", *tasks[task], "--steps", 2, "--out", "traced", "--compile").status == 0
    assert losses("traced") == pytest.approx(losses("plain"), rel=1e-6)


@pytest.fixture
def language(tmp_path):
    """`lm train` on a large and a small file of tokens."""
    for name, rows in (("large.npy", 200), ("small.npy", 6)):
        np.save(tmp_path / name, np.random.default_rng(rows).integers(1, 200, (rows, 17)))
    return [
        "lm",
        "train",
        "large.npy",
        "small.npy",
        "--model",
        "tiny",
        "--tokenizer",
        "bytes",
        "--out",
        "run",
        "--json",
    ]


def stored(name):
    return json.loads(Path("run/settings.json").read_text())[name]


def test_the_flags_of_the_optimiser_the_step_and_the_passes_are_followed(cli, language):
    flags = ["--lr", 0.001, "--lr-schedule", "Constant", "--warmup", 2, "--weight-decay", 0.5, "--clip", 0]
    flags += ["--budget", 40, "--step-budget", 64, "--weights", "1,1", "--steps", 8]
    assert "one for each file" in cli(*language, *flags, "--max-passes", "1,2,3").status
    assert cli(*language, *flags, "--max-passes", "inf,2").result["sources"]["small.npy"]["passes"] == 2
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [(line["lr"], line["size"]) for line in lines] == [(0.0005, 64)] + [(0.001, 64)] * 7
    assert (stored("settings")["weight_decay"], stored("settings")["clip"]) == (0.5, None)


@pytest.mark.parametrize("budget", ["0", "big", "1.5", "inf"])
def test_a_budget_is_auto_or_a_number_above_zero(cli, language, budget):
    assert "neither auto nor a whole number" in cli(*language, "--budget", budget).err


def test_running_out_of_memory_is_one_message_with_the_batch(cli, language, monkeypatch):
    monkeypatch.setattr("evenbatch.tasks.lm.LanguageTask.loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    status = cli(*language, "--budget", 64, "--device", "cpu").status
    assert "a batch of 4 samples, whose sizes add up to 64" in status and "loses nothing" in status


@pytest.mark.long
@pytest.mark.parametrize("task", ["lm", "qa", "speech", "lidar"])
def test_every_task_finds_its_budget(cli, tasks, language, task):
    command = language if task == "lm" else [task, "train", *tasks[task], "--out", "run"]
    command = [*command, "--budget", "auto", "--steps", 2, "--device", "cpu"]
    assert "--memory 8GiB" in cli(*command).status
    assert "With no batch at all" in cli(*command, "--memory", "1kB").status
    done = cli(*command, "--memory", Tensors().at_start + 2**29)
    assert not done.status and f"The budget is {stored('found_budget'):,.10g}" in done.err
