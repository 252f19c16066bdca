from itertools import combinations

import numpy as np
import pytest
import shapely
import torch

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.data._paste import pasted
from evenbatch.training import Settings, fit

from support import synthetic_lidar
from support.synthetic_lidar import polygon


def task_of(root, step=None, without=(), **sampler):
    sampler = {"info_path": "absent.pkl", "rate": 1, "prepare": {}, "sample_groups": {"Car": 9}} | sampler
    document = synthetic_lidar.document() | {
        "train_pipeline": [{"type": "ObjectSample", "db_sampler": sampler} | (step or {})]
    }
    model = lidar.load(None, lidar.read_config(document))
    return lidar.PillarTask(lidar.read_frames(root), model, camera_view=False, without=without)


def paste(task, seed):
    boxes, classes, _ = task._labels[0]
    return pasted(task._scans.points(0), boxes, classes, task._database, task._grounds[0], np.random.default_rng(seed))


def inside(points, box):
    above = shapely.contains_xy(polygon(*box[[0, 1, 3, 4, 6]]), points[:, 0], points[:, 1])
    return above & (points[:, 2].astype(float) > box[2]) & (points[:, 2] < box[2] + box[5])


@pytest.fixture
def root(tmp_path):
    """Frame 0 has one car, so there is room for those of the others."""
    synthetic_lidar.folder(tmp_path)
    label = tmp_path / "label_2/000000.txt"
    label.write_text(label.read_text().splitlines()[0])
    return tmp_path


def test_pasted_objects_bring_their_own_points_clear_their_place_and_meet_no_box(root):
    task, scans, counts = task_of(root, sample_groups={"Car": 4}), list(map(synthetic_lidar.scan, range(4))), set()
    for seed in range(12):
        points, boxes, classes = paste(task, seed)
        counts.add(len(boxes))
        assert classes.tolist() == [0] * len(boxes)
        assert not any(a.intersects(b) for a, b in combinations([polygon(*box[[0, 1, 3, 4, 6]]) for box in boxes], 2))
        wanted, left = [], scans[0][0]
        for box in boxes[1:]:
            (source,) = (own for own, cars in scans if np.isclose(cars, box).all(axis=1).any())
            wanted, left = [*wanted, source[inside(source, box)]], left[~inside(left, box)]
        assert np.array_equal(points, np.concatenate([*wanted, left]))
    assert counts >= {2, 3}


def test_a_batch_is_pasted_into_by_its_generator_alone_and_never_in_evaluation(root):
    task = task_of(root)
    plain, first, again = (task.batch([0], rng) for rng in (None, *(np.random.default_rng(1) for _ in range(2))))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert len(first[1][0].positive) > len(plain[1][0].positive)


def test_the_filters_leave_objects_out_and_an_empty_database_is_refused(root, caplog):
    caplog.set_level("INFO", "evenbatch")
    (root / "label_2/000001.txt").write_text((root / "label_2/000001.txt").read_text().replace("Car 0 0", "Car 0 3"))
    task_of(root, prepare={"filter_by_difficulty": [-1]}, sample_groups={"Car": 9, "Tram": 2})
    assert "pastes from 7 Car, 0 Tram." in caplog.text
    with pytest.raises(ValueError, match=r"no object to paste.*--without ObjectSample"):
        task_of(root, prepare={"filter_by_min_points": {"Car": 999}})


def test_no_object_of_a_held_out_frame_is_pasted_though_its_copy_has_another_name(root):
    task, held_out = task_of(root), synthetic_lidar.folder(root / "other", 1, first=2)
    for path in held_out.glob("*/*"):
        path.rename(path.with_stem("copy"))
    validation = lidar.DetectionTask(lidar.read_frames(held_out), task.model)
    assert fit(task, Settings(max_samples=2, steps=1), validation=validation).held_out == 1
    pasted_xs = {x for seed in range(12) for x in paste(task, seed)[1][1:, 0].round(4)}
    assert [bool(pasted_xs & {*synthetic_lidar.scan(frame)[1][:, 0].round(4)}) for frame in (1, 2, 3)] == [1, 0, 1]


def test_objects_stand_on_the_roads_plane_which_every_frame_needs(root):
    level = paste(task_of(root, {"use_ground_plane": True}, without=["use_ground_plane"]), 1)
    assert level[1][:, 2] == pytest.approx(-1.7)
    (root / "planes").mkdir()
    for frame in range(4):
        with pytest.raises(ValueError, match=f"{4 - frame} of the 4 frames.*--without use_ground_plane"):
            task_of(root, {"use_ground_plane": True})
        (root / f"planes/{frame:06}.txt").write_text("# Plane\nWidth 4\nHeight 1\n0 -1 0 2.0e+00\n")
    points, boxes, _ = paste(task_of(root, {"use_ground_plane": True}), 1)
    assert boxes[:, 2] == pytest.approx([-1.7, *[-2] * (len(level[1]) - 1)])
    assert points[:200] == pytest.approx(level[0][:200] - [0, 0, 0.3, 0], abs=1e-6)
