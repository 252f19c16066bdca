import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.folders._labels import camera_of
from evenbatch.tasks.lidar.kitti._files import read_objects
from evenbatch.tasks.lidar.kitti._score import scored_in_full
from evenbatch.training import evaluate

from support import synthetic_lidar

RUN = Path(__file__).parents[3] / "fixtures/pillars-1"
LEVELS = ("easy", "moderate", "hard")


@pytest.fixture
def perfect(tmp_path):
    """A folder of 20 frames with 60 cars, and results that are its labels."""
    synthetic_lidar.folder(tmp_path, 20)
    (tmp_path / "results").mkdir()
    for number, path in enumerate(sorted(tmp_path.glob("label_2/*"))):
        (tmp_path / "results" / path.name).write_text(path.read_text().replace("\n", f" 0.{number + 50}\n"))
    return tmp_path


def car_ap(folder, **options):
    return lidar.score_results(folder, folder / "results", **options)["ap40"]["Car"]["3d"]["hard"]


def test_ap40_is_mmdet3ds(data, tmp_path):
    case = json.loads(gzip.decompress((data / "pointpillars/ap_case.json.gz").read_bytes()))
    for kind, part in (("label", "label_2"), ("result", "results")):
        (tmp_path / part).mkdir()
        for name, frame in case["frames"].items():
            (tmp_path / part / f"{name}.txt").write_text(frame[kind])
    found = lidar.score_results(tmp_path, tmp_path / "results")["ap40"]
    assert {
        name: {view: pytest.approx(ap, abs=1e-4) for view, ap in views.items()} for name, views in found.items()
    } == case["ap40"]


def test_misses_and_false_boxes_lower_it(perfect):
    assert car_ap(perfect) == 100
    for path in sorted(perfect.glob("results/*"))[:10]:
        path.write_text("")
    assert car_ap(perfect) == 50
    path.write_text("Car 0 0 0 0 0 99 99 1 1 1 50 0 50 0 0.99\n" * 30)
    assert car_ap(perfect) == 25


@pytest.mark.parametrize("separator", [" ", "\t", ", ", ";"])
def test_files_as_people_save_them_score_the_same(perfect, separator):
    for path in [*perfect.glob("label_2/*"), *perfect.glob("results/*")]:
        text = "\n" + path.read_text().replace(" ", separator).replace("Car", "CAR") + " \n"
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    (perfect / "results/._000001.txt").write_bytes(b"\x00\x05")
    assert car_ap(perfect) == 100


@pytest.mark.parametrize(
    ("line", "words"),
    [("Car 0 0 0 0 0 9 9 1 1 1 5 0 5 0", "has 16"), ("Car 0 0 0 0 0 9 9 1 1 1 5 0 5 0 nan", "'nan' is not a finite")],
)
def test_a_bad_line_is_named(perfect, line, words):
    (perfect / "results/000003.txt").write_text(f"\n{line}\n")
    with pytest.raises(ValueError, match=f"000003.txt, line 2: .*{words}"):
        car_ap(perfect)


def test_no_frame_is_skipped_unless_a_split_leaves_it_out(perfect):
    (perfect / "results/000019.txt").rename(perfect / "results/000020.txt")
    with pytest.raises(ValueError, match=r"000019\.txt.*--split"):
        car_ap(perfect)
    (perfect / "val.txt").write_text("\n".join(map(str, range(19))))
    assert car_ap(perfect, split=perfect / "val.txt") == 100
    with pytest.raises(ValueError, match="listed twice"):
        car_ap(perfect, split=["000001", "1"])
    (perfect / "results/000019.txt").touch()
    with pytest.raises(ValueError, match=r"000020\.txt has no label"):
        car_ap(perfect)


def test_real_labels_hold_their_points_and_come_back_from_the_lidars_frame(data):
    config = lidar.read_config()
    for frame in lidar.read_frames(data / "kitti"):
        camera, labels = camera_of(frame), read_objects(frame.label_2, scored=False)
        assert camera.picture == (1242, 375)
        values, points = labels.values[np.isin(labels.names, "Car")], lidar.read_scan(frame.velodyne, config).points
        boxes = camera.boxes_of(values)
        for x, y, z, length, width, height, yaw in boxes:
            flat = (points[:, 0] + 1j * points[:, 1] - complex(x, y)) * np.exp(-1j * yaw)
            assert (np.abs([flat.real / length, flat.imag / width, (points[:, 2] - z) / height - 0.6]) < 0.5).all(
                0
            ).sum() > 5
        back = camera.objects_of(lidar.Detections(["Car"] * len(boxes), np.ones(len(boxes)), boxes, 0, 0)).values
        assert back[:, 7:14] == pytest.approx(values[:, 7:14])
        assert back[:, 3:7] == pytest.approx(values[:, 3:7], abs=4)
        assert back[:, 2] == pytest.approx(values[:, 2], abs=0.04)
    assert len(camera.view_of(points)) > 0.99 * len(points)  # the last frame is cut to the view already


def test_the_pictures_size_is_read_and_a_damaged_picture_is_named(tmp_path):
    (synthetic_lidar.folder(tmp_path, 2) / "image_2").mkdir()
    Image.new("RGB", (1224, 370)).save(path := tmp_path / "image_2/000000.PNG")
    frames, whole = lidar.read_frames(tmp_path), path.read_bytes()
    assert [camera_of(frame).picture for frame in frames] == [(1224, 370), (1242, 375)]
    path.write_bytes(gzip.compress(whole))
    assert camera_of(frames[0]).picture == (1224, 370)
    for damaged in (b"", b"not a picture" * 9, whole[:20], whole[:16] + b"\x01" + whole[17:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"000000\.PNG.*not a PNG"):
            camera_of(frames[0])


@pytest.mark.parametrize("name", ["000000.jpg", "000000.JPEG"])
def test_a_jpeg_gives_the_pictures_size(tmp_path, name):
    (synthetic_lidar.folder(tmp_path, 1) / "image_2").mkdir()
    Image.new("RGB", (1920, 1080)).save(tmp_path / "image_2" / name)
    assert camera_of(lidar.read_frames(tmp_path)[0]).picture == (1920, 1080)


@pytest.mark.parametrize("pictured", ["0 0 0 0", "-1 -1 -1 -1", "0 0 50 50"])
def test_labels_with_no_2d_boxes_are_scored_in_3d(tmp_path, pictured):
    lines = [f"Car 0 0 0 {pictured} 1.5 1.6 4 {10 * number} 1.5 20 0.5" for number in range(8)]
    for folder, text in (("label_2", "\n".join(lines)), ("results", "".join(f"{line} 0.9\n" for line in lines[:6]))):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "000000.txt").write_text(text)
    assert lidar.score_results(tmp_path, tmp_path / "results")["ap40"] == {"Car": {"bev": 75, "3d": 75}}


def test_such_labels_outside_the_picture_are_neither_cut_away_nor_left_out_of_the_results(tmp_path):
    root = synthetic_lidar.folder(tmp_path / "data")
    for frame in (frames := lidar.read_frames(root)):
        lines = [line.split() for line in frame.label_2.read_text().splitlines()]
        frame.label_2.write_text("".join(" ".join([*words[:4], "0 0 0 0", *words[8:]]) + "\n" for words in lines))
        frame.calib.write_text(synthetic_lidar.CALIB.replace("700 0 620", "7000 0 620"))
    lidar.write_results(frames, model := lidar.load(RUN), tmp_path / "results")
    wanted = evaluate(lidar.DetectionTask(frames, model), 9000)["ap40"]["Car"]
    assert lidar.score_results(root, tmp_path / "results")["ap40"]["Car"] == wanted
    assert wanted["bev"] > 80
    reduced = {"test_dataloader": {"dataset": {"data_prefix": {"pts": "velodyne_reduced"}}}}
    model = lidar.load(RUN, lidar.read_config(synthetic_lidar.document() | reduced))
    with pytest.raises(ValueError, match="--whole-scans"):
        lidar.DetectionTask(frames, model)
    assert evaluate(lidar.DetectionTask(frames, model, camera_view=False), 9000)["ap40"]["Car"] == wanted


def test_another_cameras_picture_is_twice_its_principal_point(tmp_path):
    (frame,) = lidar.read_frames(synthetic_lidar.folder(tmp_path, 1))
    frame.calib.write_text(synthetic_lidar.CALIB.replace("620", "960").replace("180", "540"))
    assert camera_of(frame).picture == (1920, 1080)


def test_ap11_loose_overlaps_and_orientation_are_kitti_metrics(tmp_path):
    case = json.loads(
        gzip.decompress((Path(__file__).parents[3] / "fixtures/mmdet3d/kitti_metric.json.gz").read_bytes())
    )

    def objects(frame, kind):
        (tmp_path / "a.txt").write_text(frame[kind])
        return read_objects(tmp_path / "a.txt", kind == "result")

    sides = ([objects(frame, kind) for frame in case["frames"].values()] for kind in ("label", "result"))
    found = {f"KITTI/{key}": ap for key, ap in scored_in_full(*sides, ["Car", "Pedestrian", "Cyclist"]).items()}
    assert {key: ap for key, ap in found.items() if "AOS" not in key} == pytest.approx(case["returned"], abs=1e-4)
    printed = re.findall(r"^(\w+) (AP\d\d)@(?:.*\n){4}aos +AP\d\d:(.*)", case["printed"], re.MULTILINE)
    assert len(printed) == 14
    for name, recalls, values in printed:
        keys = (f"KITTI/{name}_AOS_{recalls}_{level}{'_strict' * (name != 'Overall')}" for level in LEVELS)
        assert ", ".join(f"{found[key]:.2f}" for key in keys) == values


def test_a_camera_that_sees_no_point_is_refused(tmp_path):
    frames = lidar.read_frames(synthetic_lidar.folder(tmp_path, 2))
    frames[1].calib.write_text(synthetic_lidar.CALIB.replace("1 0 0 0\n", "1 0 0 -99\n"))
    with pytest.raises(ValueError, match=r"000001\.bin: The camera sees none.*--whole-scans"):
        lidar.DetectionTask(frames, synthetic_lidar.model(), camera_view=True)
