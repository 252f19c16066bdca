"""The two nuScenes models, against the boxes that mmdet3d found with the same weights."""

import json
from pathlib import Path

import numpy as np
import pytest

from evenbatch.compat import mmdeploy
from evenbatch.tasks import lidar

from support import synthetic_lidar

FIXTURES = Path(__file__).parents[2] / "fixtures/mmdet3d"
SCAN, BOXES = FIXTURES / "scan.bin", json.loads((FIXTURES / "boxes.json").read_text())
DEPLOY = {
    "backend_config": {"type": "onnxruntime"},
    "codebase_config": {"type": "mmdet3d"},
    "onnx_config": {"output_names": ["cls_score0", "bbox_pred0", "dir_cls_pred0"]},
}


def files_of(name):
    return FIXTURES / f"{name.removesuffix('_rotated')}.safetensors", FIXTURES / f"{name}.json"


def assert_mmdet3ds(name, labels, scores, boxes):
    assert labels == BOXES[name]["labels"]
    assert np.asarray(scores) == pytest.approx(BOXES[name]["scores"], abs=1e-5)
    assert np.asarray(boxes) == pytest.approx(np.array(BOXES[name]["boxes"]), abs=2e-4)


@pytest.mark.parametrize("name", BOXES)
def test_every_path_finds_mmdet3ds_boxes_with_their_velocities(tmp_path, caplog, name):
    sparse, dense = lidar.load(*files_of(name)), lidar.load(*files_of(name))
    dense.sparse = False
    lidar.export(sparse, tmp_path / "a.onnx", opset=11)
    lidar.export(sparse, tmp_path / "b.onnx", dense=True)
    for model in (sparse, dense, lidar.load(tmp_path / "a.onnx"), lidar.load(tmp_path / "b.onnx")):
        found = lidar.detect(SCAN, model, device="cpu")
        assert_mmdet3ds(name, found.labels, found.scores, found.boxes)
        assert lidar.detect(np.zeros((0, 5)), model).boxes.shape == (0, 9)

    processor = mmdeploy.build_task_processor(files_of(name)[1], DEPLOY, "cpu")
    for model in (
        processor.build_pytorch_model(files_of(name)[0]),
        processor.build_backend_model([tmp_path / "a.onnx"]),
    ):
        for result in model.test_step(processor.create_input([SCAN, SCAN], None, model.data_preprocessor)[0]):
            found = result.pred_instances_3d[result.pred_instances_3d.scores_3d > 0]
            labels = [sparse.config.classes[label] for label in found.labels_3d]
            assert_mmdet3ds(name, labels, found.scores_3d, found.bboxes_3d.tensor)
    assert caplog.messages == []


def test_a_stored_model_of_format_2_still_finds_them():
    model = lidar.load(FIXTURES.parent / "pillars-2.onnx")
    found = lidar.detect(SCAN, model, device="cpu")
    assert_mmdet3ds("centre", found.labels, found.scores, found.boxes)
    assert [config.to_dict()["evenbatch_format"] for config in (model.config, lidar.read_config())] == [2, 1]


@pytest.mark.parametrize("name", ["hard_vfe", "centre"])
def test_a_scan_with_no_fifth_value_is_the_same_scan(tmp_path, caplog, name):
    model, points = lidar.load(*files_of(name)), np.fromfile(SCAN, "f").reshape(-1, 5)
    fields = dict(zip(("x", "y", "z", "intensity", "ring"), points.T, strict=True))
    (tmp_path / "a.pcd").write_bytes(synthetic_lidar.pcd(fields, "binary"))
    for scan in (points[:, :4], tmp_path / "a.pcd"):
        found = lidar.detect(scan, model, device="cpu")
        assert_mmdet3ds(name, found.labels, found.scores, found.boxes)
    assert caplog.messages == []


@pytest.mark.parametrize(("name", "used"), [("hard_vfe", [0, 1, 2, 4]), ("centre", [0, 1, 2, 3, 4])])
@pytest.mark.usefixtures("device")
def test_the_ages_of_merged_sweeps_are_not_lost_in_silence(tmp_path, caplog, name, used):
    model, points = lidar.load(*files_of(name)), np.fromfile(SCAN, "f").reshape(-1, 5) * np.float32([1, 1, 1, 1, 0.015])
    points.tofile(path := tmp_path / "a.bin")
    with pytest.raises(ValueError, match="ages of merged sweeps"):
        lidar.detect(path, model)
    pipeline = (document := model.config.to_dict())["test_dataloader"]["dataset"]["pipeline"]
    pipeline[:2] = [pipeline[0] | {"use_dim": used}]
    document["evenbatch_intensity"] = 255
    merged = lidar.load(files_of(name)[0], lidar.read_config(document))
    fields = dict(zip(("x", "y", "z", "intensity", "age"), points.T, strict=True))
    (tmp_path / "a.pcd").write_bytes(synthetic_lidar.pcd(fields, "binary"))
    caplog.clear()
    for scan in (path, tmp_path / "a.pcd"):
        assert np.array_equal(lidar.read_scan(scan, merged.config).points, points[:, used])
        lidar.detect(scan, merged)
    assert caplog.messages == []

    del fields["age"]
    (tmp_path / "a.pcd").write_bytes(synthetic_lidar.pcd(fields, "binary"))
    with pytest.raises(ValueError, match="5 values a point"):
        lidar.read_scan(tmp_path / "a.pcd", merged.config)


@pytest.mark.parametrize("name", ["hard_vfe", "centre"])
def test_their_training_and_nuscenes_metric_are_refused(tmp_path, name):
    model, frames = lidar.load(*files_of(name)), lidar.read_frames(synthetic_lidar.custom_folder(tmp_path / "own"))
    with pytest.raises(ValueError, match="training is not supported"):
        lidar.PillarTask(frames, model)
    with pytest.raises(ValueError, match="nuScenes' labels and metric"):
        mmdeploy.build_task_processor(files_of(name)[1], DEPLOY, "cpu").build_test_runner(model, tmp_path).test()
    for part in ("samples", "sweeps"):
        (tmp_path / part).mkdir()
    with pytest.raises(ValueError, match=r"nuScenes' labels and metric.*LIDAR_TOP"):
        lidar.read_frames(tmp_path)
