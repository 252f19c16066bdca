import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from support import synthetic_lidar

RUN = Path(__file__).parents[1] / "fixtures/pillars-1"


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


@pytest.mark.usefixtures("device")
def test_your_own_sensor_from_a_checkpoint_of_other_classes_to_a_folder_of_clouds(cli, made, tmp_path):
    own, clouds = synthetic_lidar.custom_folder(tmp_path / "own", name="Pallet", lift=0.5), tmp_path / "clouds"
    document = synthetic_lidar.document(bbox_head__num_classes=1, test_cfg__score_thr=0)
    (tmp_path / "own.json").write_text(json.dumps(document | {"class_names": ["Pallet"], "load_from": "m.pth"}))
    centre = "--label-z", "centre"
    more = synthetic_lidar.custom_folder(tmp_path / "more", name="Pallet", lift=0.5, first=4)
    trained = cli(
        "lidar", "train", more, "--config", "own.json", *centre, "--validation", own, "--out", "run", "--json"
    )
    assert "the head is made anew" in trained.err
    assert cli("lidar", "detect", own, "--model", "run", *centre, "--out", "results").status == 0
    assert cli("lidar", "evaluate", own, "--model", "run", *centre, "--json").result == trained.result["validation"]
    from_files = cli("lidar", "evaluate", own, "--results", "results", "--label-z", "center", "--json").result
    assert from_files | {"out_of_range": {"Pallet": 0}} == trained.result["validation"]
    assert cli("lidar", "evaluate", own, "--results", "results").out.split("\n")[1].split()[:2] == ["Pallet", "12"]

    clouds.mkdir()
    fields = dict(zip("xyzi", (synthetic_lidar.scan(0)[0].astype(float) * [1, 1, 1, 255]).T, strict=True))
    (clouds / "a.pcd").write_bytes(synthetic_lidar.pcd(fields, "binary"))
    (clouds / "b.PLY").write_bytes(synthetic_lidar.ply(fields))
    assert "--intensity-scale 1/255" in cli("lidar", "detect", clouds, "--model", "run").status
    found = cli("lidar", "detect", clouds, "--model", "run", "--intensity-scale", "1/255", "--json").result["scans"]
    alone = cli("lidar", "detect", own / "points/000000.bin", "--model", "run", "--json").result
    assert list(found) == ["a", "b"]
    for scan in found.values():
        assert scan.keys() == alone.keys()
        assert scan["scores"] == pytest.approx(alone["scores"], abs=1e-5)


def test_with_no_config_a_run_takes_it_from_the_training_labels(cli, tmp_path):
    yard = synthetic_lidar.custom_folder(tmp_path / "yard", 3, name="Pallet")
    (held_out := yard / "labels/000002.txt").write_text(held_out.read_text().replace("Pallet", "Crate", 1))
    (tmp_path / "val.txt").write_text("2")
    train = "lidar", "train", yard, "--validation", "val.txt", "--out", "run", "--json", "--range"
    result = cli(*train, "[7, -5.1, 12, -1.3]", "--steps", 1)
    assert "Pallet of 3.9 × 1.6 × 1.5 m at z = -1.70" in result.err
    assert "The range is 6.94,-5.12,-2.9,12.06,-1.28,1.1, in 32 × 24 cells of 0.16 m" in result.err
    assert result.result["validation"]["out_of_range"] == {"Pallet": 2}
    assert cli(*train, "7,-5.1,12,-1.3", "--steps", 2).result["steps"] == 2
    assert "new folder" in cli(*train, "7,-5.1,14,-1.3", "--steps", 3).status
    assert "range, which it cannot find: 6 Pallet." in cli("lidar", "evaluate", yard, "--model", "run").out


@pytest.mark.parametrize(
    ("name", "flags", "classes"),
    [
        ("Car", [], ("Pedestrian", "Cyclist", "Car")),
        ("Pallet", [], ("Pallet",)),
        ("Car", ["--range", "0,-9,20,9"], ("Car",)),
        ("Car", ["--range", "0,-9,20,9", "--from-config"], ("Pedestrian", "Cyclist", "Car")),
        ("Car", ["--range", "0,-9,20,9", "--model", RUN], ("Car", "Cyclist")),
        ("Pallet", ["--model", RUN, "--from-labels"], ("Pallet",)),
    ],
)
def test_a_given_config_and_kittis_own_are_kept_unless_told_otherwise(cli, tmp_path, monkeypatch, name, flags, classes):
    for path in synthetic_lidar.folder(tmp_path / "kitti", 1).glob("label_2/*"):
        path.write_text(path.read_text().replace("Car", name))
    monkeypatch.setattr("evenbatch.training.fit", lambda task, *_, **__: sys.exit(str(task.model.config.classes)))
    assert cli("lidar", "train", "kitti", "--out", "run", *flags).status == str(classes)


def test_a_run_that_began_with_the_built_in_config_goes_on_with_it(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("evenbatch.tasks.lidar._load.read_config", small := lambda: synthetic_lidar.model().config)
    monkeypatch.setattr("evenbatch.tasks.lidar._start.read_config", small)
    train = "lidar", "train", synthetic_lidar.custom_folder(tmp_path / "yard", 2), "--out", "run", "--json", "--steps"
    cli(*train, 1, "--from-config")
    assert cli(*train, 2).result["steps"] == 2


def test_labels_of_none_of_the_models_classes_are_not_scored(cli, made, tmp_path):
    yard = synthetic_lidar.custom_folder(tmp_path / "yard", name="vehicle")
    assert "12 vehicle" in cli("lidar", "evaluate", yard, *made).status
    assert "no score after its name" in cli("lidar", "evaluate", yard, "--results", yard / "labels").status


def test_only_a_run_from_before_load_from_was_followed_goes_on_without_it(cli, made, tmp_path):
    train = "lidar", "train", "kitti", "--config", "c.json", "--json", "--out"
    cli(*train, "run", "--steps", 1)
    (config := tmp_path / "c.json").write_text(json.dumps(json.loads(config.read_text()) | {"load_from": "m.pth"}))
    assert "new folder" in cli(*train, "run", "--steps", 2).status
    settings = json.loads((path := tmp_path / "run/settings.json").read_text())
    del settings["identity"]["labels"]
    path.write_text(json.dumps(settings))
    assert cli(*train, "run", "--steps", 2).result["steps"] == 2


def test_held_out_frames_are_left_out_of_a_split_too_and_a_resume_goes_on_as_it_began(cli, made, tmp_path):
    (tmp_path / "all.txt").write_text("0 1 2 3")
    (tmp_path / "val.txt").write_text("3")
    train = "lidar", "train", "kitti", *made, "--split", "all.txt", "--validation", "val.txt", "--out", "run", "--json"
    result = cli(*train, "--intensity-scale", "1/2", "--update-norm").result
    assert (result["samples"], result["held_out"]) == (3, 1)
    assert cli(*train, "--epochs", 2).result["samples"] == 6


def test_a_page_replaces_only_an_earlier_page(cli, made, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    (tmp_path / "child.json").write_text('{"_base_": "c.json"}')
    detect = (
        "lidar",
        "detect",
        (scan := "kitti/training/velodyne/000000.bin"),
        *made,
        "--config",
        "child.json",
        "--html",
    )
    assert "--overwrite" in cli(*detect, "mine.html").status
    assert [cli(*detect, "mine.html", *flag).status for flag in (["--overwrite"], [])] == [0, 0]
    for source in (scan, "m.pth", "child.json", "c.json"):
        assert "is an input" in cli(*detect, source, "--overwrite").status


@pytest.mark.usefixtures("device")
def test_a_kitti_folder_can_be_scored_without_pictures(cli, made):
    assert cli("lidar", "evaluate", "kitti", *made, "--no-pictures", "--json").result["labels"]["Car"] == 12


@pytest.mark.usefixtures("device")
def test_an_empty_scan_has_no_boxes(cli, made, tmp_path):
    (tmp_path / "a.bin").touch()
    assert cli("lidar", "detect", "a.bin", *made, "--html", "a.html").out == "No boxes.\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["detect", "kitti", "--html", "a.html"], "--html"),
        (["detect", "kitti", "--length-scale", 0], "over 0"),
        (["evaluate", "kitti", "--label-z", "centre"], "Leave --label-z out"),
        (["detect", "kitti", "--out", "kitti/training/label_2"], "would replace"),
        (["detect", "none.bin"], "none.bin"),
        (["export", "--out", "m.pth"], ".onnx"),
        (["export", "--out", "m.onnx", "--opset", 9], "from 11"),
        (["evaluate", "kitti", "--results", "kitti"], "either"),
        (["evaluate", "."], "no label_2"),
        (["train", "kitti", "--out", "run", "--range", "0,-9,20"], "The range is"),
    ],
)
def test_a_mistake_gets_one_message(cli, made, arguments, words):
    assert words in cli("lidar", *arguments, *made).status


def test_a_scan_over_the_budget_names_a_flag_that_works(cli, made):
    train = "lidar", "train", "kitti", *made, "--out", "run", "--budget", 10, "--json"
    assert "--oversize alone" in cli(*train).status
    assert cli(*train, "--oversize", "alone").result["steps"] == 4
