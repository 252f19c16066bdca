import json
import re
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.config._config import Sensor
from evenbatch.tasks.lidar.data._units import check_scan
from evenbatch.training import Settings, evaluate, fit

from support import synthetic_lidar

FIXTURES = Path(__file__).parents[3] / "fixtures"
RUN = FIXTURES / "pillars-1"
POINTS = synthetic_lidar.scan(0)[0]
CONFIG = lidar.read_config(synthetic_lidar.document())


def advised(refusal):
    """The first flag in a refusal, as an argument of `load`."""
    name, value = re.search(r"[Pp]ass --([a-z-]+) (-?[\d./]*\d)", str(refusal.value)).groups()
    return {name.replace("-", "_"): float(Fraction(value))}


@pytest.mark.parametrize("source", [RUN, f"{RUN}.onnx"])
@pytest.mark.parametrize(
    ("factors", "lift"), [((1, 1, 1, 255), 0), ((100, 100, 100, 1), 0), ((1000, 1000, 1000, 1), 0), (1, 1.7), (1, -5)]
)
def test_other_units_are_refused_with_a_flag_that_restores_the_boxes(caplog, source, factors, lift):
    wanted, points = lidar.detect(POINTS, lidar.load(source)), POINTS * np.array(factors, float) + [0, 0, lift, 0]
    wanted.boxes[:, 2] += lift
    with pytest.raises(ValueError, match="ass --") as refusal:
        lidar.detect(points, lidar.load(source))
    synthetic_lidar.assert_same(lidar.detect(points, lidar.load(source, **advised(refusal))), wanted)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("points", "words", "as_they_are"),
    [
        (POINTS * [-1, 1, 1, 1] - [3, 0, 0, 0], "in the model's point_cloud_range", {"length_scale": 1}),
        (POINTS * [0.001, 0.001, 0.001, 1], "reach only", {"length_scale": 1}),
        (np.add(POINTS, [0, 0, 1.7, 0]), "--z-shift -1.7", {"z_shift": 0}),
        (POINTS * [1, 1, 1, 0], "go up to 0,", {"intensity_scale": 0}),
        (POINTS * [1, 1, 1, 255], "1/255", {"intensity_scale": 1}),
    ],
)
def test_a_scan_that_is_elsewhere_or_dark_is_taken_only_if_the_user_says_so(points, words, as_they_are):
    with pytest.raises(ValueError, match=words):
        lidar.detect(points, lidar.load(RUN))
    lidar.detect(points, lidar.load(RUN, **as_they_are))
    in_config = {f"evenbatch_{name}": value for name, value in as_they_are.items()}
    lidar.detect(points, lidar.load(RUN, lidar.read_config(synthetic_lidar.document() | in_config)))


@pytest.mark.parametrize(
    ("name", "value", "right"),
    [("intensity_scale", 255, 1), ("intensity_scale", 1 / 255, 1), ("z_shift", 1.7, 0), ("length_scale", 1000, 1)],
)
def test_a_flag_that_makes_good_scans_wrong_is_refused(name, value, right):
    with pytest.raises(ValueError, match="ass --") as refusal:
        lidar.detect(POINTS, lidar.load(RUN, **{name: value}))
    assert advised(refusal) == {name: right}


def test_random_weights_are_not_trained_on_two_scales(tmp_path):
    frames = lidar.read_frames(synthetic_lidar.custom_folder(tmp_path))
    (POINTS * np.float32([1, 1, 1, 255])).tofile(frames[0].velodyne)
    with pytest.raises(ValueError, match=r"000000\.bin.*on one scale"):
        lidar.PillarTask(frames, lidar.load(None, CONFIG))
    lidar.PillarTask(frames, lidar.load(None, CONFIG, intensity_scale=0))


@pytest.mark.parametrize(
    ("trained", "fitting", "others"),
    [(1, [0.05, 3.9], [0.004, 4.1]), (0.08, [1], [20]), (20, [2, 255], [1, 3000]), (255, [4, 900], [1, 1100])],
)
def test_a_brighter_scene_is_not_another_scale(trained, fitting, others):
    for top in fitting:
        check_scan(lidar.Scan(POINTS * [1, 1, 1, top]), CONFIG, Sensor(trained))
    for top in others:
        with pytest.raises(ValueError, match="intensities") as refusal:
            check_scan(lidar.Scan(POINTS * [1, 1, 1, top]), CONFIG, Sensor(trained))
        scale = advised(refusal)["intensity_scale"]
        check_scan(lidar.Scan(POINTS * [1, 1, 1, top * scale]), CONFIG, Sensor(trained))


def test_a_model_remembers_the_intensities_that_it_learnt(tmp_path):
    root = synthetic_lidar.custom_folder(tmp_path / "data")
    for path in root.glob("points/*"):
        (np.fromfile(path, "f").reshape(-1, 4) * np.float32([1, 1, 1, 255])).tofile(path)
    model = lidar.load(None, CONFIG)
    fit(lidar.PillarTask(lidar.read_frames(root), model), Settings(out=tmp_path / "run", max_samples=4, steps=1))
    torch.save(model.state_dict(), tmp_path / "bare.pth")  # here only its batch norm tells
    for source in ("run", "bare.pth"):
        lidar.detect(POINTS * [1, 1, 1, 255], loaded := lidar.load(tmp_path / source, CONFIG))
        with pytest.raises(ValueError, match="--intensity-scale 255,"):
            lidar.detect(POINTS, loaded)


def test_a_run_and_its_exported_file_keep_their_units_and_train_as_in_the_models_own(tmp_path):
    plain, other = (synthetic_lidar.custom_folder(tmp_path / name) for name in ("plain", "other"))
    for path in other.glob("points/*"):
        points = (np.fromfile(path, "f").reshape(-1, 4) + np.array([0, 0, 2.0, 0])) * [100, 100, 100, 255]
        np.save(path.with_suffix(".npy"), points)
        path.unlink()
    for path in other.glob("labels/*"):
        path.write_text(path.read_text().replace(" -1.7 ", " 0.3 "))
    units, results = {"intensity_scale": 1 / 255, "length_scale": 0.01, "z_shift": -2}, []
    for root, options in ((plain, {}), (other, units)):
        frames, run = lidar.read_frames(root), root / "run"
        task = lidar.PillarTask(frames, lidar.load(RUN, to_train=True, **options))
        loss = fit(task, Settings(out=run, max_samples=4, steps=1, lr=1e-9)).loss
        results.append((loss, evaluate(lidar.DetectionTask(frames, lidar.load(run)), 9000)["ap40"]["Car"]["3d"]))
    assert results[1] == pytest.approx(results[0], rel=1e-4)
    assert results[0][1] > 50

    lidar.export(lidar.load(run), tmp_path / "a.onnx")
    wanted = lidar.detect(frames[0].velodyne, task.model)
    for source in ((tmp_path / "a.onnx",), (run, CONFIG), (run / "model.safetensors", CONFIG)):
        synthetic_lidar.assert_same(lidar.detect(frames[0].velodyne, lidar.load(*source)), wanted)
    assert lidar.detect(POINTS, lidar.load(run, intensity_scale=1, length_scale=1, z_shift=0)).labels == wanted.labels


def test_stored_runs_keep_their_units_in_format_3_and_before_it(tmp_path):
    wanted, older = lidar.detect(POINTS, lidar.load(RUN)), Path(shutil.copytree(RUN, tmp_path / "older"))
    settings = {"format": 2, "settings": {}, "identity": {"scales": {"intensity": 1 / 255, "length": 1.0}}}
    (older / "settings.json").write_text(json.dumps(settings))
    synthetic_lidar.assert_same(lidar.detect(POINTS * [1, 1, 1, 255], lidar.load(older)), wanted)

    shutil.copy(FIXTURES / "pillars-3.json", older / "config.json")
    (older / "settings.json").unlink()
    wanted.boxes[:, 2] += 2
    points = np.add(POINTS, [0, 0, 2, 0]) * [100, 100, 100, 255]
    synthetic_lidar.assert_same(lidar.detect(points, lidar.load(older)), wanted)


def test_a_folder_is_refused_for_one_scan_in_other_units_but_not_for_one_on_a_bridge(tmp_path, caplog):
    for number in range(12):
        np.save(tmp_path / f"{number:02}", np.add(POINTS, [0, 0, -3 * (number == 5), 0]))
    lidar.write_results(lidar.read_frames(tmp_path), lidar.load(RUN), tmp_path / ".results", device="cpu")
    assert [text.split(": ")[0][-6:] for text in caplog.messages] == ["05.npy"]
    for odd, words in (
        (np.add(POINTS, [0, 0, -3, 0]), "and 1 more of the 12 scans"),
        (POINTS * [1, 1, 1, 255], "07.npy"),
    ):
        np.save(tmp_path / "07", odd)
        with pytest.raises(ValueError, match=words):
            lidar.write_results(lidar.read_frames(tmp_path), lidar.load(RUN), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_every_pillar_is_used_unless_a_limit_is_asked_for(caplog):
    config = lidar.read_config(synthetic_lidar.document(data_preprocessor__voxel_layer__max_voxels=40))
    synthetic_lidar.assert_same(lidar.detect(POINTS, lidar.load(RUN, config)), lidar.detect(POINTS, lidar.load(RUN)))
    assert caplog.messages == []
    assert lidar.detect(POINTS, lidar.load(RUN, max_pillars=40)).pillars == 40
    assert "past max_pillars" in caplog.text


def test_real_scans_pass_however_they_are_cut_or_tilted_and_not_in_other_units(data, caplog):
    document = json.loads((data / "pointpillars/narrow.json").read_text())
    config = lidar.read_config(document)
    generator = document["model"]["bbox_head"]["anchor_generator"]
    generator["ranges"] = generator["ranges"][:1]  # those for people, 1.1 m above the road
    for path in sorted(data.glob("kitti/training/velodyne/*.bin")):
        points = lidar.read_scan(path, config).points
        x, y, z, _ = points.T
        sloped = np.add(points, np.outer(0.03 * x, [0, 0, 1, 0]))
        ordinary = [points, points[x > np.abs(y)], points[::8], points[z > -1.45], sloped, points * [1, 1, 1, 0.2]]
        for scan in (*ordinary, np.add(points, [0, 0, 0.5, 0]), np.add(points, [0, 0, -0.5, 0])):
            for sensor in (Sensor(1), Sensor(0.6, -1.75)):
                check_scan(lidar.Scan(scan), config, sensor)
        check_scan(lidar.Scan(points), lidar.read_config(document), Sensor(1))
        for scan, name, value in (
            (points * [1, 1, 1, 255], "intensity_scale", 1 / 255),
            (points * [100, 100, 100, 1], "length_scale", 0.01),
            (points * [1000, 1000, 1000, 1], "length_scale", 0.001),
            *((np.add(points, [0, 0, lift, 0]), "z_shift", -lift) for lift in (1.1, 1.73, -2, -6)),
        ):
            with pytest.raises(ValueError, match="ass --") as refusal:
                check_scan(lidar.Scan(scan), config, Sensor(1))
            assert advised(refusal) == {name: pytest.approx(value, abs=0.25 * (name == "z_shift"))}
    assert caplog.messages == []
