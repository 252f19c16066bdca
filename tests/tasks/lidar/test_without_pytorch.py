"""An exported file, in a process that can import only the base install and ONNX Runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from evenbatch.tasks import lidar

from support import synthetic_lidar

FIXTURES = Path(__file__).parents[2] / "fixtures"
PROGRAM = """
import contextlib, json, sys

for name in "torch accelerate safetensors transformers onnx mmengine yaml PIL pypcd4 trimesh".split():
    sys.modules[name] = None

from evenbatch.cli import main
from evenbatch.tasks import lidar

commands, scan, model = json.loads(sys.argv[1])
for sys.argv[1:] in commands:
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            print(json.dumps(stop.code))
boxes = lidar.detect(scan, lidar.load(model))
print(json.dumps({"labels": boxes.labels, "boxes": boxes.boxes.tolist()}))
"""


def test_it_finds_writes_and_scores_pytorchs_boxes_and_the_rest_names_its_extra(tmp_path):
    kitti, run = synthetic_lidar.folder(tmp_path / "kitti"), FIXTURES / "pillars-1"
    scan, exported = kitti / "velodyne/000000.bin", ("--model", FIXTURES / "pillars-1.onnx", "--json")
    (tmp_path / "a.pcd").touch()
    commands = [
        ["lidar", "detect", scan, *exported, "--html", "a.html"],
        ["lidar", "detect", kitti, *exported, "--out", "results"],
        ["lidar", "evaluate", kitti, *exported, "--no-pictures"],
        ["lidar", "evaluate", kitti, "--results", "results", "--no-pictures", "--json"],
        ["lidar", "detect", "a.pcd", *exported],
        ["lidar", "detect", scan, "--model", run],
        ["lidar", "train", kitti, "--out", "run"],
    ]
    given = json.dumps([commands, FIXTURES / "mmdet3d/scan.bin", FIXTURES / "pillars-2.onnx"], default=str)
    done = subprocess.run([sys.executable, "-c", PROGRAM, given], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    alone, folder, by_model, by_files, cloud, *refusals, centres = map(json.loads, done.stdout.splitlines())

    assert folder["scans"]["000000"] == alone
    del alone["dropped"]
    boxes = lidar.Detections(**alone | {"boxes": np.array(alone["boxes"])})
    synthetic_lidar.assert_same(boxes, lidar.detect(scan, lidar.load(run), device="cpu"))
    assert (tmp_path / "a.html").read_text().count("<polyline") == len(boxes.labels)
    assert by_model["ap40"]["Car"] == by_files["ap40"]["Car"]
    assert by_model["ap40"]["Car"]["bev"] > 85
    assert "evenbatch[lidar-onnx]" in cloud
    assert ["evenbatch[lidar]" in refusal for refusal in refusals] == [True, True]
    mmdet3ds = json.loads((FIXTURES / "mmdet3d/boxes.json").read_text())["centre"]
    assert centres["labels"] == mmdet3ds["labels"]
    assert np.array(centres["boxes"]) == pytest.approx(np.array(mmdet3ds["boxes"]), abs=2e-4)
