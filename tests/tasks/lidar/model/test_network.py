import copy

import numpy as np
import onnx
import pytest
import torch

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.model._internal import boxes_in, pillars_of
from evenbatch.tasks.lidar.onnx._module import ExportedModule

from support import synthetic_lidar

VARIANTS = [
    {},
    {"voxel_encoder__legacy": False, "voxel_encoder__with_distance": True, "voxel_encoder__feat_channels": [6, 8]},
    {"voxel_encoder__mode": "avg", "voxel_encoder__with_distance": True, "voxel_encoder__with_cluster_center": False},
    {"neck__upsample_strides": [0.5, 1], "neck__use_conv_for_no_stride": True},
    {"backbone__layer_strides": [1, 3], "neck__upsample_strides": [1, 3]},
    {  # wide enough for Winograd's tiles, on a grid that they do not divide
        **{"backbone__out_channels": [32, 32], "neck__in_channels": [32, 32], "backbone__layer_strides": [1, 1]},
        **{"neck__upsample_strides": [1, 1], "middle_encoder__output_shape": [47, 45]},
        "data_preprocessor__voxel_layer__point_cloud_range": [0, -12, -3, 22.5, 11.5, 1],
        "bbox_head__anchor_generator__ranges": [[0, -12, -1.7, 22.5, 11.5, -1.7]],
    },
]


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
    for layer in encoder.layers:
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


@pytest.mark.parametrize(("changes", "opset"), [*zip(VARIANTS, (11, 11, 13, 18, 22, 17), strict=True)])
def test_sparse_dense_and_exported_models_agree_on_a_batch_of_scans(tmp_path, changes, opset):
    model, scans = (
        synthetic_lidar.model(**changes),
        [synthetic_lidar.scan(0)[0], np.zeros((0, 4), "f"), synthetic_lidar.scan(1)[0][-1:]],
    )
    assert lidar.export(model, tmp_path / "a.onnx", opset=opset) < 1e-4
    assert lidar.export(model, tmp_path / "dense.onnx", opset=opset, dense=True) < 1e-4
    assert onnx.load(tmp_path / "a.onnx").opset_import[0].version == opset
    batch, anchors = pillars_of(scans, model.config), torch.arange(0, 500, 7)
    with torch.no_grad():
        sparse = model._heads(batch)
        exported = ExportedModule(lidar.load(tmp_path / "a.onnx")._session, model.config)._heads(batch)
        together = boxes_in(batch, model)
    for heads in zip(model._heads(batch), sparse, exported, strict=True):
        dense, *others = ((head.shape, head.logits, head.at(anchors)) for head in heads)
        torch.testing.assert_close(others, [dense, dense], rtol=1e-4, atol=1e-4)
    synthetic_lidar.assert_same(together[0], lidar.detect(scans[0], model))
    assert (together[1].labels, together[1].boxes.shape) == ([], (0, 7))


def test_the_dense_convolutions_can_be_chosen_and_the_choice_is_logged(caplog):
    model, points, calls = synthetic_lidar.model(), synthetic_lidar.scan(0)[0], []
    model.backbone.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    caplog.set_level("DEBUG", "evenbatch")
    wanted = lidar.detect(points, model, device="cpu")
    assert not calls
    model.sparse = False
    synthetic_lidar.assert_same(lidar.detect(points, model, device="cpu"), wanted)
    assert calls == [1]
    assert caplog.messages == [f"PointPillars runs its {kind} convolutions." for kind in ("sparse", "dense")]
