import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.onnx import _export

from support import synthetic_lidar


def test_an_exported_file_has_mmdeploys_names_and_takes_any_number_of_pillars(tmp_path):
    lidar.export(model := synthetic_lidar.model(), tmp_path / "a.onnx", opset=11)
    session, inputs = (
        onnxruntime.InferenceSession(tmp_path / "a.onnx"),
        lidar.voxelize(synthetic_lidar.scan(0)[0], model.config),
    )
    for count in (0, 1, 300):
        feed = {name: part[:count] for name, part in zip(("voxels", "num_points", "coors"), inputs, strict=True)}
        found = session.run(["cls_score", "bbox_pred", "dir_cls_pred"], feed)
        wanted = model(*map(torch.from_numpy, feed.values()))
        torch.testing.assert_close(tuple(map(torch.from_numpy, found)), wanted, rtol=1e-4, atol=1e-4)


def test_a_file_that_disagrees_with_pytorch_is_not_written(tmp_path, monkeypatch):
    other = _export.graph_of(synthetic_lidar.model(voxel_encoder__legacy=False), 11)
    monkeypatch.setattr(_export, "graph_of", lambda *_: other)
    with pytest.raises(ValueError, match="differs from PyTorch"):
        lidar.export(synthetic_lidar.model(), tmp_path / "a.onnx")
    assert not any(tmp_path.iterdir())


def test_the_check_opens_no_draft_and_leaves_the_model_as_it_is(tmp_path, monkeypatch):
    """Windows cannot open a file that is being written. Autocast stands for a GPU's coarser arithmetic."""
    real, seen = onnxruntime.InferenceSession, []
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *given: seen.extend(tmp_path.iterdir()) or real(*given))
    model = synthetic_lidar.model().double().train()
    with torch.autocast("cpu", torch.bfloat16):
        assert lidar.export(model, tmp_path / "a.onnx") < 1e-5
    assert (seen, model.training, next(model.parameters()).dtype) == ([], True, torch.float64)


def test_a_dense_file_has_no_shape_that_depends_on_its_values(tmp_path):
    lidar.export(synthetic_lidar.model(), tmp_path / "a.onnx", dense=True)
    kinds = {node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node}
    assert kinds & {"Conv", "NonZero", "Range"} == {"Conv"}


@pytest.mark.parametrize("cuda", ["works", "fails", "absent"])
def test_an_exported_file_runs_on_the_device_that_is_named_or_says_why_not(monkeypatch, caplog, cuda):
    real, asked, provider = onnxruntime.InferenceSession, [], "CUDAExecutionProvider"

    def session(path, options, providers):
        asked.extend(providers)
        made = real(path, options, ["CPUExecutionProvider"])
        made.get_providers = lambda: [provider] * (cuda == "works")
        return made

    model, points = lidar.load(Path(__file__).parents[3] / "fixtures/pillars-1.onnx"), synthetic_lidar.scan(0)[0]
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider] * (cuda != "absent"))
    if cuda == "works":
        for device in ("cuda:1", "cuda:1", "cpu"):
            lidar.detect(points, model, device=device)
        assert asked == [(provider, {"device_id": 1, "use_tf32": 0}), "CPUExecutionProvider"]
        return
    assert lidar.detect(points, model).labels == lidar.detect(points, model).labels != []
    assert caplog.text.count("stays on the CPU") == (cuda == "fails")
    with pytest.raises(ValueError, match="or use the CPU"):
        lidar.detect(points, model, device="cuda")


def test_another_config_may_change_a_files_thresholds_and_not_its_anchors(tmp_path):
    lidar.export(synthetic_lidar.model(), path := tmp_path / "a.onnx")
    fewer = lidar.load(path, lidar.read_config(synthetic_lidar.document(test_cfg__max_num=2)))
    assert len(lidar.detect(synthetic_lidar.scan(0)[0], fewer).labels) == 2
    with pytest.raises(ValueError, match="differ in the model's anchors"):
        lidar.load(path, lidar.read_config(synthetic_lidar.document(bbox_head__anchor_generator__rotations=[0, 1])))
    with pytest.raises(ValueError, match="classes"):
        lidar.load(path, lidar.read_config(synthetic_lidar.document() | {"class_names": ["Cyclist", "Car"]}))


def test_pytorch_and_onnx_find_mmdet3ds_boxes_in_every_real_frame(data, tmp_path):
    model = lidar.load(data / "pointpillars/narrow.pth", data / "pointpillars/narrow.json")
    lidar.export(model, tmp_path / "a.onnx", opset=11)
    exported, frames = (
        lidar.load(tmp_path / "a.onnx"),
        json.loads((data / "pointpillars/narrow.detections.json").read_text()),
    )
    assert len(frames) == 7
    for frame, wanted in frames.items():
        for one in (model, exported):
            found = lidar.detect(data / f"kitti/training/velodyne/{frame}.bin", one)
            synthetic_lidar.assert_same(found, lidar.Detections(**wanted | {"boxes": np.array(wanted["boxes"])}), 2e-4)
