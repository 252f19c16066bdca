import json
import shutil

import pytest
import torch

from support import synthetic_lidar


@pytest.fixture
def made(tmp_path):
    synthetic_lidar.folder(tmp_path / "kitti/training")
    (tmp_path / "c.json").write_text(json.dumps(synthetic_lidar.document() | {"class_names": ["Car", "<b>Bike</b>"]}))
    torch.save({"state_dict": synthetic_lidar.model().state_dict()}, tmp_path / "m.pth")
    return "--config", "c.json", "--model", "m.pth"


def test_train_export_detect_and_evaluate(cli, made, tmp_path):
    (tmp_path / "val.txt").write_text("000003\n")
    train = "lidar", "train", "kitti", *made, "--out", "run", "--epochs", 2, "--validation", "val.txt", "--json"
    result = cli(*train).result
    assert (result["steps"], result["samples"], result["validation"]["frames"]) == (2, 6, 1)
    assert cli(*train).result == result
    assert cli("lidar", "export", "--model", "run", "--out", "m.onnx", "--opset", 11, "--json").result["opset"] == 11

    scan = shutil.copy("kitti/training/velodyne/000000.bin", "<i>.bin")
    ours, theirs = (
        cli("lidar", "detect", scan, "--model", one, "--html", "a.html", "--json").result for one in ("run", "m.onnx")
    )
    assert ours["labels"] == theirs["labels"] != []
    assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-4)
    page = (tmp_path / "a.html").read_text()
    assert page.count("<polyline") == len(ours["boxes"])
    assert "&lt;i&gt;.bin" in page
    assert "<i>" not in page
    assert "<b>" not in page

    assert cli("lidar", "detect", "kitti", "--model", "m.onnx", "--out", "results", "--json").result["frames"] == 4
    scores = [
        cli("lidar", "evaluate", "kitti", *how, "--json").result
        for how in (("--results", "results"), ("--model", "m.onnx"))
    ]
    assert scores[0]["ap40"]["Car"] == scores[1]["ap40"]["Car"]
    assert "Car bev" in cli("lidar", "evaluate", "kitti", "--results", "results").out


def test_an_empty_scan_has_no_boxes(cli, made, tmp_path):
    (tmp_path / "a.bin").touch()
    assert cli("lidar", "detect", "a.bin", *made, "--html", "a.html").out == "No boxes.\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["detect", "kitti"], "--out"),
        (["detect", "kitti", "--out", "kitti/training/label_2"], "would replace"),
        (["detect", "none.bin"], "none.bin"),
        (["export", "--out", "m.pth"], ".onnx"),
        (["export", "--out", "m.onnx", "--opset", 9], "from 11"),
        (["evaluate", "kitti", "--results", "kitti"], "either"),
        (["evaluate", "."], "no label_2"),
    ],
)
def test_a_mistake_gets_one_message(cli, made, arguments, words):
    assert words in cli("lidar", *arguments, *made).status


def test_a_scan_over_the_budget_names_a_flag_that_works(cli, made):
    train = "lidar", "train", "kitti", *made, "--out", "run", "--budget", 10, "--json"
    assert "--oversize alone" in cli(*train).status
    assert cli(*train, "--oversize", "alone").result["steps"] == 4
