from pathlib import Path

import numpy as np
import pytest
import torch

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.folders._fitting import fitted_config
from evenbatch.tasks.lidar.model._targets import targets_of
from evenbatch.training import Settings, evaluate, fit

from support import synthetic_lidar

RUN = Path(__file__).parents[3] / "fixtures/pillars-1"


def labelled(root, rows):
    (root / "labels").mkdir()
    (root / "labels/0.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return lidar.read_frames(root)


def lifted(root, points, labels, name="Pallet", frames=4):
    """The made-up frames, with so many metres added to z in the scans and in the labels."""
    for frame in lidar.read_frames(synthetic_lidar.custom_folder(root, frames, name)):
        (np.fromfile(frame.velodyne, "f").reshape(-1, 4) + np.float32([0, 0, points, 0])).tofile(frame.velodyne)
        frame.label_2.write_text(frame.label_2.read_text().replace(" -1.7 ", f" {labels - 1.7} "))
    return lidar.read_frames(root)


@pytest.mark.parametrize("seed", range(12))
def test_every_label_is_in_range_and_matches_an_anchor_of_its_class(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes, reach, ground = np.exp(rng.uniform(-1.1, 2, (3, 3))), rng.uniform(3, 70), rng.uniform(-5, 2)
    classes = np.arange(90) % 3
    places = rng.uniform([-reach * (seed % 2), -reach, ground - 0.5], [reach, reach, ground + 0.5], (90, 3))
    boxes = np.column_stack([places, sizes[classes] * rng.uniform(0.7, 1.3, (90, 3)), rng.uniform(-3, 3, 90)])
    frames = labelled(tmp_path, ([*box, "abc"[number]] for box, number in zip(boxes, classes, strict=True)))
    config = lidar.read_config(fitted_config(lidar.read_config(), frames, None).to_dict())  # all its copies agree

    plan = config._architecture
    least, most = np.reshape(plan.grid.bounds, (2, 3))
    assert config.classes == ("a", "b", "c")
    assert (least < places).all()
    assert (places + boxes[:, 3:6] * [0, 0, 1] < most).all()
    assert (least[0] < -1.5) == bool(seed % 2)
    assert np.prod(plan.grid.shape) <= 648 * 648
    assert np.array(plan.anchors.sizes) == pytest.approx(sizes, rel=0.2)
    assert [row[2] for row in plan.anchors.ranges] == pytest.approx([ground] * 3, abs=0.3)
    assert config._selection.most_boxes >= 90
    for box, number in zip(boxes, classes, strict=True):
        assert set(targets_of(box[None], np.array([number]), config).classes.tolist()) == {number}


@pytest.mark.parametrize(("x", "width", "cell"), [(40, 0.6, 0.16), (9, 0.14, 0.07), (-70, 0.6, 0.24)])
def test_cells_change_only_for_narrow_objects_or_a_wide_range(tmp_path, x, width, cell):
    frames = labelled(tmp_path, [[x, 0, 0, width, width, 1, 0, "a"]])
    assert fitted_config(lidar.read_config(), frames, None)._architecture.grid.cell[:2] == (cell, cell)


@pytest.mark.parametrize("z_shift", [None, -3])
def test_the_range_is_in_the_labels_frame_and_reaches_every_copy(tmp_path, z_shift):
    steps = [{"type": kind, "point_cloud_range": synthetic_lidar.RANGE} for kind in ("PointsRangeFilter",) * 2]
    pipelines = {"train_pipeline": steps, "test_pipeline": [{"type": "MultiScaleFlipAug3D", "transforms": steps}]}
    config, frames = lidar.read_config(synthetic_lidar.document() | pipelines), lifted(tmp_path, 0, 0, "Car")
    model = lidar.load(None, config, to_train=True, point_range=[-4, -15.5, -2, 30, 15.5, 5], z_shift=z_shift)
    wanted = (-4, -16, -2 + (z_shift or 0), 30, 16, 5 + (z_shift or 0))
    assert model.config._architecture.grid.bounds == model.config._reading.bounds == wanted
    assert model.config._architecture.anchors.sizes == config._architecture.anchors.sizes
    if z_shift is None:
        assert lidar.PillarTask(frames, model)._how.bounds == wanted
    fitted = lidar.load(None, config, to_train=True, frames=frames, z_shift=z_shift).config
    assert fitted._architecture.anchors.ranges[0][2] == pytest.approx(-1.7 + (z_shift or 0))


def test_trained_weights_find_their_cars_at_once_under_a_sensor_at_another_height(tmp_path):
    frames = lifted(tmp_path, 4, 4, "Car")
    (label := frames[0].label_2).write_text(label.read_text() + "10 8 2.3 1.8 0.7 1.7 0 cyclist\n")
    model = lidar.load(RUN, to_train=True, frames=frames, point_range=[0, -12, 24, 12])
    torch.testing.assert_close(model.state_dict(), lidar.load(RUN).state_dict())
    assert model.config.classes == ("Car", "Cyclist")
    assert evaluate(lidar.DetectionTask(frames, model), 9000)["ap40"]["Car"]["3d"] > 85


def test_a_model_learns_from_scratch_and_its_run_expects_the_ground_that_it_saw(tmp_path):
    frames = lifted(tmp_path / "yard", 1.7, 1.7, frames=2)
    model = lidar.load(None, lidar.read_config(synthetic_lidar.document()), to_train=True, frames=frames)
    fit(lidar.PillarTask(frames, model, augment=False), Settings(out=tmp_path / "run", budget=3000, steps=80, lr=2e-2))
    trained = lidar.load(tmp_path / "run")
    assert evaluate(lidar.DetectionTask(frames, trained), 3000)["ap40"]["Pallet"]["3d"] > 85
    with pytest.raises(ValueError, match=r"--z-shift 1\.7"):
        lidar.detect(synthetic_lidar.scan(0)[0], trained)


def test_objects_may_hang_in_the_air_but_must_hold_points(tmp_path):
    def task(frames):
        config = lidar.read_config(synthetic_lidar.document())
        return lidar.PillarTask(frames, lidar.load(None, config, to_train=True, frames=frames))

    with pytest.raises(ValueError, match="12 of the 12 labels that were checked hold no point"):
        task(frames := lifted(tmp_path, 0, 2))
    for frame in frames:
        points = np.fromfile(frame.velodyne, "f").reshape(-1, 4)
        points[points[:, 2] > -1.69, 2] += 2
        points.tofile(frame.velodyne)
    assert task(frames).sizes.min() > 50


@pytest.mark.parametrize(
    ("rows", "point_range", "words"),
    [
        ([], None, "No training frame has a label"),
        ([[900, 0, 0, 0.6, 0.6, 1.7, 0, "a"]], None, "smaller --range"),
        ([[9000, 0, 0, 4000, 1600, 1500, 0, "a"]], None, "in metres"),
        ([[9, 0, 0, 1, 1, 1, 0, "a"]], [0, 20, -20, 20], "the least x"),
        ([[9, 0, 0, 1, 1, 1, 0, "a"]], [0, 0, 20, np.inf], "the least x"),
    ],
)
def test_labels_and_ranges_that_give_no_model_are_refused(tmp_path, rows, point_range, words):
    frames = labelled(tmp_path, rows)
    with pytest.raises(ValueError, match=words):
        lidar.load(to_train=True, frames=frames, point_range=point_range)
    with pytest.raises(ValueError, match="to_train=True"):
        lidar.load(frames=frames)


@pytest.mark.usefixtures("device")
def test_labels_beside_over_or_under_the_range_are_counted(tmp_path):
    frames = lifted(tmp_path, 0, 0, "Car", 1)
    places = {"25 0 -1.7": "Car", "9 -13 -1.7": "Car", "9 9 1.1": "Cyclist", "9 9 -4": "Car", "40 0 0": "Van"}
    lines = "".join(f"{place} 2 1 1.5 0 {name}\n" for place, name in places.items())
    (label := frames[0].label_2).write_text(label.read_text() + lines)
    assert evaluate(lidar.DetectionTask(frames, lidar.load(RUN)), 3000)["out_of_range"] == {"Car": 2, "Cyclist": 1}
