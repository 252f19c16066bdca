import json
import pickle
import shutil
from pathlib import Path

import onnx
import pytest
import torch

from evenbatch.compat import mmdeploy
from evenbatch.tasks import lidar
from evenbatch.training import evaluate

from support import synthetic_lidar

RUN = Path(__file__).parents[1] / "fixtures/pillars-1"
NAMES = ["cls_score0", "bbox_pred0", "dir_cls_pred0"]
DEPLOY = {
    "backend_config": {"type": "onnxruntime"},
    "codebase_config": {"type": "mmdet3d", "task": "VoxelDetection"},
    "onnx_config": {"input_names": ["voxels", "num_points", "coors"], "output_names": NAMES},
}


@pytest.fixture
def processor(tmp_path):
    dataset = {"type": "KittiDataset", "data_root": str(tmp_path), "data_prefix": {"pts": "training/velodyne"}}
    (tmp_path / "c.json").write_text(json.dumps(synthetic_lidar.document() | {"test_dataloader": {"dataset": dataset}}))
    mmdeploy.import_codebase(mmdeploy.Codebase.MMDET3D)
    return mmdeploy.build_task_processor(*mmdeploy.load_config(str(tmp_path / "c.json"), DEPLOY), "cpu")


def test_the_usual_sequence_gives_our_boxes_from_both_kinds_of_model(processor, tmp_path):
    (points := synthetic_lidar.scan(0)[0]).tofile(scan := tmp_path / "a.bin")
    wanted = lidar.detect(points, lidar.load(RUN))
    foreign = onnx.compose.add_prefix(onnx.load(f"{RUN}.onnx"), "x", rename_inputs=False, rename_outputs=False)
    del foreign.metadata_props[:]
    for node, output, name in zip(foreign.graph.node[-3:], foreign.graph.output, NAMES, strict=True):
        node.output[0] = output.name = name
    onnx.save(foreign, tmp_path / "theirs.onnx")
    models = [processor.build_backend_model([file]) for file in (f"{RUN}.onnx", tmp_path / "theirs.onnx")]
    for model in [*models, processor.build_pytorch_model(RUN / "model.safetensors")]:
        for before in (None, model.data_preprocessor):
            data, inputs = processor.create_input([str(scan), points], data_preprocessor=before)
            for result in model.test_step(data):
                found = result.pred_instances_3d
                assert found.bboxes_3d.tensor.numpy() == pytest.approx(wanted.boxes, abs=1e-4)
                assert found.scores_3d.numpy() == pytest.approx(wanted.scores, abs=1e-4)
                assert found[found.scores_3d > 0.4].labels_3d.tolist() == [0, 0, 0]
        assert [list(one.shape) for one in model(*inputs)] == [[2, 8, 24, 24], [2, 28, 24, 24], [2, 8, 24, 24]]
    assert isinstance(model, mmdeploy.Base3DDetector)


def test_the_runner_opens_data_late_and_gives_our_scores(processor, tmp_path):
    processor.build_test_runner(torch.nn.Identity(), tmp_path / "work")
    processor.model_cfg.test_dataloader.dataset.ann_file = "infos.pkl"
    runner = processor.build_test_runner(processor.build_backend_model([f"{RUN}.onnx"]), tmp_path / "work")
    root, names = synthetic_lidar.folder(tmp_path / "training"), ["000000.bin", "000002.bin"]
    infos = {"data_list": [{"lidar_points": {"lidar_path": name}, "other": shutil.rmtree} for name in names]}
    (tmp_path / "infos.pkl").write_bytes(pickle.dumps(infos))
    wanted = evaluate(lidar.DetectionTask(lidar.read_frames(root, names), lidar.load(RUN)), 3000)["ap40"]["Car"]
    found = {key.removeprefix("Kitti metric/pred_instances_3d/KITTI/"): ap for key, ap in runner.test().items()}
    assert found["Car_BEV_AP40_hard_strict"] == wanted["bev"]["hard"] > 0
    assert min(found[key] for key in ("Car_3D_AP11_hard_loose", "Overall_BEV_AP11_hard", "Car_AOS_AP11_hard_loose")) > 0
    assert len(list(tmp_path.glob("work/results/*.txt"))) == 2


def test_what_is_not_supported_is_refused_by_name(processor):
    with pytest.raises(ValueError, match="tensorrt"):
        mmdeploy.build_task_processor(processor.model_cfg, DEPLOY | {"backend_config": {"type": "tensorrt"}}, "cpu")
    with pytest.raises(ValueError, match="show"):
        processor.build_test_runner(None, "work", show=True)
    with pytest.raises(ValueError, match="cannot be opened"):
        processor.build_backend_model([RUN / "config.json"])
    processor.model_cfg.model.voxel_encoder.legacy = False
    with pytest.raises(ValueError, match="encoder"):
        processor.build_backend_model([f"{RUN}.onnx"]).test_step(processor.create_input(synthetic_lidar.scan(0)[0])[0])


def test_other_units_are_refused_until_the_config_states_them(processor, tmp_path):
    points, bright = synthetic_lidar.scan(0)[0], synthetic_lidar.scan(0)[0] * [1, 1, 1, 255]
    lidar.export(lidar.load(RUN, intensity_scale=1 / 255), tmp_path / "scaled.onnx", dense=True)
    files = [f"{RUN}.onnx", tmp_path / "scaled.onnx"]
    for file in files:
        with pytest.raises(ValueError, match="evenbatch_intensity_scale"):
            processor.build_backend_model([file]).test_step(processor.create_input(bright)[0])
    processor.model_cfg.evenbatch_intensity_scale = 1 / 255
    for file in files:
        (result,) = processor.build_backend_model([file]).test_step(processor.create_input(bright)[0])
        wanted = lidar.detect(points, lidar.load(RUN)).scores
        assert result.pred_instances_3d.scores_3d.numpy() == pytest.approx(wanted, abs=1e-4)
    processor.model_cfg.class_names = ["Cyclist", "Car"]
    with pytest.raises(ValueError, match="in that order"):
        processor.build_pytorch_model(RUN / "model.safetensors")


def test_the_runner_replaces_only_its_own_files_and_needs_2d_boxes(processor, tmp_path):
    root = synthetic_lidar.folder(tmp_path / "training", 1)
    runner = processor.build_test_runner(processor.build_backend_model([f"{RUN}.onnx"]), tmp_path / "work")
    assert runner.test() == runner.test()
    for path in (tmp_path / "work/metrics.json", tmp_path / "work/results/000000.txt"):
        path.write_text("mine")
        with pytest.raises(ValueError, match=path.name):
            runner.test()
        assert path.read_text() == "mine"
        path.unlink()
    (root / "label_2/000000.txt").write_text("Car 0 0 0 0 0 0 0 1.5 1.6 4 0 1.7 10 0")
    with pytest.raises(ValueError, match="no 2D boxes"):
        runner.test()
