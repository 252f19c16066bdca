import json
from pathlib import Path

import pytest

from evenbatch.tasks import lidar

from support import synthetic_lidar
from support.synthetic_lidar import RANGE, document

FIXTURES = Path(__file__).parents[3] / "fixtures"
MOVED, NARROWER, WIDER = [-6, -12, -3, 18, 12, 1], [0, -12, -3, 12, 12, 1], [0, -13, -4, 26, 13, 2]
ANCHORS = "bbox_head__anchor_generator__ranges"


def with_filter(bounds, kind="PointsRangeFilter", use="test"):
    return document() | {f"{use}_pipeline": [{"type": kind, "point_cloud_range": bounds}]}


def centre_point(**coder):
    settings = json.loads((FIXTURES / "mmdet3d/centre.json").read_text())
    settings["model"]["pts_bbox_head"]["bbox_coder"] |= coder
    return settings


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (document(voxel_encoder__point_cloud_range=MOVED), "voxel_encoder.point_cloud_range"),
        (document(voxel_encoder__voxel_size=[0.4, 0.4, 4]), "voxel_encoder.voxel_size"),
        (document(**{ANCHORS: [[0, -12, -1.7, 24, 12, -1.7], [0, -12, -1, 22.9, 12, -1]]}), "anchor_generator.ranges"),
        (with_filter(NARROWER), "PointsRangeFilter"),
        (with_filter([*RANGE[:5], 0]), "PointsRangeFilter"),
        (centre_point(pc_range=[0, -12]), "bbox_coder.pc_range"),
        (centre_point(out_size_factor=4), "out_size_factor"),
    ],
)
def test_a_copy_that_was_left_behind_is_refused_with_both_keys(settings, key):
    with pytest.raises(ValueError, match=f"{key}.*voxel_layer"):
        lidar.read_config(settings)
    lidar.read_config(lidar.read_config(settings | {"evenbatch_check_ranges": False}).to_dict())


@pytest.mark.parametrize("settings", [with_filter(WIDER), document(**{ANCHORS: [[0.8, -11.2, -1, 23.2, 11.2, -1]]})])
def test_the_differences_in_mmdet3ds_own_configs_are_allowed(settings):
    assert lidar.read_config(settings).classes == ("Car", "Cyclist")


@pytest.mark.parametrize("kind", ["PointsRangeFilter", "ObjectRangeFilter"])
def test_a_training_filter_may_be_wider_and_not_narrower(tmp_path, kind):
    frames = lidar.read_frames(synthetic_lidar.custom_folder(tmp_path, 1))
    lidar.PillarTask(frames, lidar.load(None, lidar.read_config(with_filter(WIDER, kind, "train"))))
    with pytest.raises(ValueError, match=f"{kind}.*voxel_layer.point_cloud_range"):
        lidar.PillarTask(frames, lidar.load(None, lidar.read_config(with_filter(NARROWER, kind, "train"))))


def test_a_stored_run_whose_ranges_differ_still_opens(tmp_path):
    settings = json.loads((FIXTURES / "pillars-1/config.json").read_text())
    settings["model"]["voxel_encoder"]["point_cloud_range"] = MOVED
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").write_bytes((FIXTURES / "pillars-1/model.safetensors").read_bytes())
    assert lidar.load(tmp_path).config.to_dict()["model"] == settings["model"]
