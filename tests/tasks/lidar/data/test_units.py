import json
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from evenbatch.tasks import lidar
from evenbatch.training import Settings, fit

from support import synthetic_lidar

RUN = Path(__file__).parents[3] / "fixtures/pillars-1"
POINTS = synthetic_lidar.scan(0)[0]


@pytest.mark.parametrize("source", [RUN, f"{RUN}.onnx"])
@pytest.mark.parametrize("factors", [(1, 1, 1, 255), (100, 100, 100, 1), (1000, 1000, 1000, 1)])
def test_other_units_get_a_warning_whose_flag_restores_the_boxes(caplog, source, factors):
    wanted = lidar.detect(POINTS, lidar.load(source))
    assert caplog.messages == []
    lidar.detect(POINTS * factors, lidar.load(source))
    ((name, value),) = re.findall(r"--(\w+)-scale ([\d./]+\d)", caplog.text)
    caplog.clear()
    found = lidar.detect(POINTS * factors, lidar.load(source, **{f"{name}_scale": float(Fraction(value))}))
    synthetic_lidar.assert_same(found, wanted)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("points", "words"),
    [
        (POINTS * [-1, 1, 1, 1], "in the model's point_cloud_range"),
        (POINTS * [0.001, 0.001, 0.001, 1], "reach only"),
        (np.add(POINTS, [0, 0, 1.7, 0]), "Add -1.7 to every z"),
        (POINTS * [1, 1, 1, 0], "go up to 0,"),
    ],
)
def test_so_does_a_scan_that_is_elsewhere_or_dark(caplog, points, words):
    lidar.detect(points, lidar.load(RUN))
    assert words in caplog.text


def test_a_model_remembers_the_intensities_that_it_learnt(tmp_path, caplog):
    frames = lidar.read_frames(synthetic_lidar.custom_folder(tmp_path / "data"))
    model = lidar.load(None, lidar.read_config(synthetic_lidar.document()), intensity_scale=255)
    fit(lidar.PillarTask(frames, model), Settings(out=tmp_path / "run", max_samples=4, steps=1))
    lidar.export(lidar.load(tmp_path / "run"), tmp_path / "a.onnx")
    torch.save(model.state_dict(), tmp_path / "bare.pth")  # here only its batch norm tells
    for source in ("run", "a.onnx", "bare.pth"):
        loaded = lidar.load(tmp_path / source, lidar.read_config(synthetic_lidar.document()))
        caplog.clear()
        lidar.detect(POINTS * [1, 1, 1, 255], loaded)
        assert caplog.messages == []
        lidar.detect(POINTS, loaded)
        assert "--intensity-scale 255," in caplog.text


def test_a_folder_gets_one_warning_for_all_its_scans(tmp_path, caplog):
    for name in "abc":
        np.save(tmp_path / name, POINTS * [1, 1, 1, 1 if name == "a" else 255])
    lidar.write_results(lidar.read_frames(tmp_path), lidar.load(RUN), tmp_path / "out")
    assert len(caplog.messages) == 1
    assert "b.npy and 1 more of the 3 scans: The intensities" in caplog.text


def test_real_scans_get_no_warning_until_their_intensities_go_to_255(data, caplog):
    model = lidar.load(data / "pointpillars/narrow.pth", data / "pointpillars/narrow.json")
    lidar.DetectionTask(frames := lidar.read_frames(data / "kitti"), model)
    assert caplog.messages == []
    wanted = json.loads((data / "pointpillars/narrow.detections.json").read_text())["000008"]["labels"]
    bright = lidar.read_scan(frames[-1].velodyne, model.config).points * [1, 1, 1, 255]
    assert lidar.detect(bright, model).labels != wanted
    assert "--intensity-scale 1/255" in caplog.text
