import copy
import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar import _export
from evenbatch.tasks.lidar._detect import boxes_in, pillars_of

from support import synthetic_lidar

FIXTURES = Path(__file__).parents[2] / "fixtures"
VARIANTS = [
    {},
    {"voxel_encoder__legacy": False, "voxel_encoder__with_distance": True, "voxel_encoder__feat_channels": [6, 8]},
    {"voxel_encoder__mode": "avg", "voxel_encoder__with_distance": True, "voxel_encoder__with_cluster_center": False},
    {"neck__upsample_strides": [0.5, 1], "neck__use_conv_for_no_stride": True},
    {"backbone__layer_strides": [1, 3], "neck__upsample_strides": [1, 3]},
]


def assert_same(found, wanted, tolerance=1e-4):
    assert found.labels == wanted.labels != []
    assert (found.pillars, found.points_kept) == (wanted.pillars, wanted.points_kept)
    assert found.scores == pytest.approx(wanted.scores, abs=tolerance)
    assert found.boxes == pytest.approx(wanted.boxes, abs=tolerance, rel=tolerance)


def padded_encoder(encoder, voxels, counts, coors):
    """The paper's encoder, with every empty place present."""
    rule, place = encoder.settings, voxels[..., :3]
    off_centre = place - (
        (coors[:, None, [3, 2, 1]] + 0.5) * torch.tensor(synthetic_lidar.CELL) + torch.tensor(synthetic_lidar.RANGE[:3])
    )
    off_mean = place - place.sum(1, keepdim=True) / counts[:, None, None]
    place = off_centre if rule.legacy else place
    parts = [
        place,
        voxels[..., 3:],
        *[off_mean] * rule.from_mean,
        off_centre,
        *[place.norm(dim=2, keepdim=True)] * rule.distance,
    ]
    rows = torch.cat(parts, 2) * (torch.arange(6) < counts[:, None])[..., None]
    for layer in encoder.pfn_layers:
        rows = layer.norm(layer.linear(rows).mT).mT.relu()
        pooled = rows.sum(1) / counts[:, None] if rule.average else rows.amax(1)
        rows = torch.cat([rows, pooled[:, None].expand_as(rows)], 2)
    return pooled


@pytest.mark.parametrize("changes", VARIANTS[:3])
@pytest.mark.parametrize("training", [False, True])
def test_the_encoder_acts_as_if_empty_places_were_there(changes, training):
    model, points = synthetic_lidar.model(**changes).train(training), synthetic_lidar.scan(0)[0]
    ours, theirs = model.voxel_encoder, copy.deepcopy(model.voxel_encoder)
    found = ours(pillars_of([points], model.config))
    wanted = padded_encoder(theirs, *map(torch.from_numpy, lidar.voxelize(points, model.config)))
    (found.sin().mean() + wanted.sin().mean()).backward()
    close = {"rtol": 1e-3, "atol": 1e-5}
    torch.testing.assert_close((found, ours.state_dict()), (wanted, theirs.state_dict()), **close)
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (ours, theirs)), **close)


@pytest.mark.parametrize(("changes", "opset"), [*zip(VARIANTS, (11, 11, 13, 18, 22), strict=True)])
def test_sparse_dense_and_exported_models_agree_on_a_batch_of_scans(tmp_path, changes, opset):
    model, scans = (
        synthetic_lidar.model(**changes),
        [synthetic_lidar.scan(0)[0], np.zeros((0, 4), "f"), synthetic_lidar.scan(1)[0][-1:]],
    )
    assert lidar.export(model, tmp_path / "a.onnx", opset=opset) < 1e-4
    assert onnx.load(tmp_path / "a.onnx").opset_import[0].version == opset
    batch, anchors = pillars_of(scans, model.config), torch.arange(0, 500, 7)
    with torch.no_grad():
        sparse, exported = model._heads(batch), lidar.load(tmp_path / "a.onnx")._heads(batch)
        together = boxes_in(batch, model)
    for heads in zip(model._heads(batch), sparse, exported, strict=True):
        dense, *others = ((head.shape, head.logits, head.at(anchors)) for head in heads)
        torch.testing.assert_close(others, [dense, dense], rtol=1e-4, atol=1e-4)
    assert_same(together[0], lidar.detect(scans[0], model))
    assert (together[1].labels, together[1].boxes.shape) == ([], (0, 7))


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


def test_another_config_may_change_a_files_thresholds_and_not_its_anchors(tmp_path):
    lidar.export(synthetic_lidar.model(), path := tmp_path / "a.onnx")
    fewer = lidar.load(path, lidar.read_config(synthetic_lidar.document(test_cfg__max_num=2)))
    assert len(lidar.detect(synthetic_lidar.scan(0)[0], fewer).labels) == 2
    with pytest.raises(ValueError, match="differ in the model's anchors"):
        lidar.load(path, lidar.read_config(synthetic_lidar.document(bbox_head__anchor_generator__rotations=[0, 1])))
    with pytest.raises(ValueError, match="classes"):
        lidar.load(path, lidar.read_config(synthetic_lidar.document() | {"class_names": ["Cyclist", "Car"]}))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_published_checkpoint_loads_and_nothing_in_it_runs(tmp_path, monkeypatch, zipped):
    from mmengine import ConfigDict
    from mmengine.logging import HistoryBuffer

    monkeypatch.chdir(tmp_path)
    model, meta = synthetic_lidar.model(), {"cfg": "import os; os.mkdir('ran')", "trap": Trap(), "seed": np.int64(3)}
    weights = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    logs = {"loss": HistoryBuffer([1.0], [1]), "config": ConfigDict(a=1), "seen": {1}}
    torch.save(
        {"meta": meta, "state_dict": weights, "message_hub": logs}, "a.pth", _use_new_zipfile_serialization=zipped
    )
    torch.testing.assert_close(lidar.load("a.pth", model.config).state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="--config"):
        lidar.load("a.pth")
    assert not Path("ran").exists()


def test_weights_that_do_not_fit_are_named(tmp_path):
    model, path = synthetic_lidar.model(), tmp_path / "a.pth"
    weights, name = model.state_dict(), "bbox_head.conv_reg.bias"
    for stored, words in [
        (weights | {name: torch.zeros(3)}, r"conv_reg.bias is \[3\] in the file, and \[28\]"),
        (weights | {name: weights[name] / 0}, "not finite"),
        (weights | {"extra": torch.zeros(1)}, "extra"),
        ({key: value for key, value in weights.items() if key != name}, "absent in the file"),
        ([1], "no state_dict"),
    ]:
        torch.save(stored, path)
        with pytest.raises(ValueError, match=words):
            lidar.load(path, model.config)
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(ValueError, match="damaged"):
        lidar.load(path, model.config)


@pytest.mark.parametrize("name", ["pillars-1", "pillars-1.onnx"])
def test_stored_models_of_format_1_still_find_their_cars(name):
    points, cars = synthetic_lidar.scan(0)
    found = lidar.detect(points, lidar.load(FIXTURES / name))
    assert np.abs(cars[:, None] - found.boxes[found.scores > 0.4]).max(axis=2).min(axis=1).max() < 0.3


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "config.json").write_text('{"evenbatch_format": 2}')
    with pytest.raises(ValueError, match="Upgrade"):
        lidar.load(tmp_path)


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
            assert_same(found, lidar.Detections(**wanted | {"boxes": np.array(wanted["boxes"])}), 2e-4)
