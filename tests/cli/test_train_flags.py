"""The flags that every `train` has."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import synthetic_lidar, synthetic_qa, synthetic_speech
from support.launch import on_ranks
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
