from pathlib import Path

import numpy as np
import pytest

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.data._boxes import Boxes
from evenbatch.tasks.lidar.folders._precision import scored_in_3d
from evenbatch.training import evaluate

from support import synthetic_lidar
from support.synthetic_lidar import polygon

RUN = Path(__file__).parents[3] / "fixtures/pillars-1"


@pytest.fixture
def perfect(tmp_path):
    """A folder of 4 frames with 12 objects, and results that are its labels."""
    synthetic_lidar.custom_folder(tmp_path, name="fork_lift")
    (tmp_path / "results").mkdir()
    for path in tmp_path.glob("labels/*"):
        (tmp_path / "results" / path.name).write_text(path.read_text().replace("\n", " 0.9\n"))
    return tmp_path


def scores_of(folder):
    return lidar.score_results(folder, folder / "results")


def test_a_few_labels_score_100_against_themselves_and_a_class_with_none_has_no_score(perfect):
    with (perfect / "results/000001.txt").open("a") as results:
        results.write("1 1 1 1 1 1 0 cone 0.5\n")
    table = {"cone": {"bev": None, "3d": None}, "fork_lift": {"bev": 100, "3d": 100}}
    assert scores_of(perfect) == {
        "ap40": table,
        "ap40_loose": table,
        "labels": {"cone": 0, "fork_lift": 12},
        "frames": 4,
    }


@pytest.mark.parametrize("separator", [" ", "\t", ", ", ";"])
def test_labels_as_people_save_them_score_the_same(perfect, separator):
    wanted = scores_of(perfect)
    for path in perfect.glob("labels/*"):
        text = "# format: x y z\n\n" + path.read_text().replace(" ", separator).replace("fork_lift", "fork lift")
        path.with_suffix(".TXT").write_text(text, encoding="utf-8-sig", newline="\r\n")
        path.unlink()
    (perfect / "labels/classes.json").write_text("[]")
    assert scores_of(perfect) == wanted
    (perfect / "labels/000000.TXT").write_bytes(b"")
    assert scores_of(perfect)["ap40"]["fork_lift"]["3d"] == 75


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x y z dx dy dz yaw name", "start it with #"),
        ("1,5 2,5 -1 4 2 1,5 0 Car", "a dot as the decimal mark"),
        ("1 2 -1 4 2 1,5 0 Car", "a dot as the decimal mark"),
        ("1 2 -1 4 2 1.5 0 3.5 0.1 Car", "is not x y z"),
        ("Car 0 0 0 0 0 9 9 1 1 1 5 0 5 0", "is not x y z"),
        ("1 2 -1 4 2 1.5 0", "is not x y z"),
        ("1 2 -1 4 0 1.5 0 Car", "no length"),
        ("1 2 -1 4 2 1.5 90 Car", "degrees"),
        ("1 nan -1 4 2 1.5 0 Car", "not a finite"),
    ],
)
def test_a_bad_line_is_named(perfect, line, words):
    (perfect / "labels/000002.txt").write_text(f"\n{line}\n")
    with pytest.raises(ValueError, match=f"000002.txt, line 2: .*{words}"):
        scores_of(perfect)


@pytest.mark.parametrize("seed", range(3))
def test_ap_is_that_of_trying_every_threshold(seed):
    rng = np.random.default_rng(seed)
    truths = [rng.uniform([0, 0, 0, 2, 1, 1, -3], [9, 9, 1, 4, 2, 2, 3], (count, 7)) for count in (5, 0, 7, 3)]
    guesses = [rows[rng.integers(len(rows), size=8)] if len(rows) else truths[0] for rows in truths]
    guesses = [rows + rng.normal(0, 0.15, rows.shape) for rows in guesses]
    scores = [rng.integers(1, 12, len(rows)) / 12 for rows in guesses]

    def iou(one, other, view):
        shared = (polygon(*one[[0, 1, 3, 4, 6]]) & polygon(*other[[0, 1, 3, 4, 6]])).area
        if view == "3d":
            shared *= max(min(one[2] + one[5], other[2] + other[5]) - max(one[2], other[2]), 0)
        return shared / (sum(box[3 : 6 if view == "3d" else 5].prod() for box in (one, other)) - shared)

    def right_over(least_score, view, least):
        right = 0
        for truth, rows, own in zip(truths, guesses, scores, strict=True):
            free = list(truth)
            for at in sorted(np.flatnonzero(own >= least_score), key=lambda at: -own[at]):
                if max(overlaps := [iou(rows[at], label, view) for label in free], default=0) > least:
                    del free[np.argmax(overlaps)]
            right += len(truth) - len(free)
        return right

    labels = [Boxes(["van"] * len(rows), rows, np.zeros(len(rows))) for rows in truths]
    results = [Boxes(["VAN"] * len(rows), rows, own) for rows, own in zip(guesses, scores, strict=True)]
    found, every = scored_in_3d(labels, results, ["Van"]), np.concatenate(scores)
    for key, view, least in (("ap40", "bev", 0.5), ("ap40", "3d", 0.5), ("ap40_loose", "3d", 0.25)):
        curve = [(right_over(score, view, least), (every >= score).sum()) for score in set(every)]
        best = [max([r / n for r, n in curve if r * 40 >= step * 15], default=0) for step in range(1, 41)]
        assert found[key]["Van"][view] == pytest.approx(100 * np.mean(best))
        assert 0 < found[key]["Van"][view] < 100


@pytest.mark.parametrize(("lift", "right", "wrong"), [(0, "bottom", "centre"), (0.5, "centre", "bottom")])
def test_z_is_the_bottom_or_the_centre_and_the_wrong_one_is_warned_of_if_stated(tmp_path, caplog, lift, right, wrong):
    model, own = synthetic_lidar.model(), synthetic_lidar.custom_folder(tmp_path / "own", lift=lift)
    kitti = lidar.PillarTask(lidar.read_frames(synthetic_lidar.folder(tmp_path / "kitti")), model, camera_view=False)
    task = lidar.PillarTask(lidar.read_frames(own, label_z=right), model)
    assert task.predict(task.batch([0, 1], None)) == pytest.approx(np.array(kitti.predict(kitti.batch([0, 1], None))))
    assert "labels' z" not in caplog.text
    for kind in (lidar.PillarTask, lidar.DetectionTask):
        caplog.clear()
        kind(lidar.read_frames(own, label_z=wrong), model)
        assert f"by the points it is its {right}." in caplog.text


def test_labels_with_z_at_the_centre_are_refused_until_that_is_stated(tmp_path):
    model, root = synthetic_lidar.model(), synthetic_lidar.custom_folder(tmp_path / "own", lift=0.5)
    kitti = synthetic_lidar.folder(tmp_path / "kitti")
    for path in kitti.glob("label_2/*"):
        path.write_text(path.read_text().replace(" 1.7 ", " 0.95 "))
    for kind in (lidar.PillarTask, lidar.DetectionTask):
        with pytest.raises(ValueError, match="Pass --label-z centre"):
            kind(lidar.read_frames(root), model)
        with pytest.raises(ValueError, match="add half of each height"):
            kind(lidar.read_frames(kitti), model)


def test_results_whose_z_is_not_the_labels_are_refused(perfect):
    centred = synthetic_lidar.custom_folder(perfect / "centred", name="fork_lift", lift=0.5)
    for label_z in (None, "centre"):
        with pytest.raises(ValueError, match="half a box below"):
            lidar.score_results(centred, perfect / "results", label_z=label_z)
    assert lidar.score_results(centred, perfect / "results", label_z="bottom")["ap40"]["fork_lift"]["3d"] == 0
    poor = synthetic_lidar.custom_folder(perfect / "poor", name="fork_lift", lift=0.25)
    assert lidar.score_results(poor, perfect / "results")["ap40"]["fork_lift"]["3d"] == 100


def test_each_real_frame_tells_where_its_labels_z_is(data, tmp_path, caplog):
    model, refused = synthetic_lidar.narrow(data), 0
    bottom, centre = (synthetic_lidar.real_yard(data, tmp_path / str(lift), lift) for lift in (0, 0.5))
    for frame in lidar.read_frames(bottom):
        lidar.DetectionTask([frame], model)
        lidar.DetectionTask(lidar.read_frames(data / "kitti", [frame.name]), model)
        lidar.DetectionTask(lidar.read_frames(centre, [frame.name], label_z="centre"), model)
        try:
            lidar.DetectionTask(lidar.read_frames(centre, [frame.name]), model)
        except ValueError:
            refused += 1
    assert refused >= 4  # the objects of the others have only a few points
    assert "labels' z" not in caplog.text
    lidar.PillarTask(lidar.read_frames(bottom), model)
    with pytest.raises(ValueError, match="--label-z centre"):
        lidar.PillarTask(lidar.read_frames(centre), model)


@pytest.mark.parametrize("name", ["a,b", "a;1", "x:y", '"q"', "1,2", "7", "#", ",", "traffic cone", "سيارة"])
@pytest.mark.parametrize("layout", [synthetic_lidar.folder, synthetic_lidar.custom_folder])
def test_a_class_may_have_any_name(tmp_path, layout, name):
    word = name.replace(" ", "_")
    for path in layout(tmp_path / "data", 2).glob("label*/*"):
        path.write_text(path.read_text().replace("Car", word), encoding="utf-8")
    renamed = {"class_names": [name, "Cyclist"], "evenbatch_rename_classes": True}
    model = lidar.load(RUN, lidar.read_config(synthetic_lidar.document() | renamed))
    lidar.write_results(frames := lidar.read_frames(tmp_path / "data"), model, tmp_path / "results")
    wanted = evaluate(lidar.DetectionTask(frames, model, pictures=False), 9000)["ap40"][name]
    assert lidar.score_results(tmp_path / "data", tmp_path / "results", pictures=False)["ap40"][word] == wanted
    assert wanted["bev"] > 50
    assert word in lidar.score_results(tmp_path / "data", tmp_path / "results")["ap40"]


def test_a_split_may_list_names_with_spaces_and_commas(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in ("a", "b", "day 1", "x,y"):
        (tmp_path / f"scans/{name}.bin").touch()
    (tmp_path / "split.txt").write_text("day 1\nx,y.bin\na.bin, b.bin\n")
    frames = lidar.read_frames(tmp_path / "scans", tmp_path / "split.txt")
    assert [frame.name for frame in frames] == ["day 1", "x,y", "a", "b"]


def test_a_plain_folder_gives_every_scan_and_says_what_it_passed_over(tmp_path, caplog):
    for name in ("a.BIN", "b.pcd", "b.ply", "c.npy.gz", "d.pcd.bin", "notes.txt", ".DS_Store"):
        (tmp_path / name).touch()
    (tmp_path / "more").mkdir()
    assert [frame.name for frame in lidar.read_frames(tmp_path)] == ["a", "b.pcd", "b.ply", "c", "d.pcd"]
    assert "Passed over 2 of the entries" in caplog.text
    (tmp_path / "a.las").touch()
    assert len(lidar.read_frames(tmp_path)) == 5
    (tmp_path / "e.LAZ").touch()
    with pytest.raises(ValueError, match=r"e\.LAZ .*--split"):
        lidar.read_frames(tmp_path)
    assert len(lidar.read_frames(tmp_path, ["a"])) == 1


@pytest.mark.parametrize("inner", ["", "points", "velodyne"])
def test_scans_in_a_subfolder_are_refused_unless_a_split_leaves_them_out(tmp_path, inner):
    (subfolder := tmp_path / inner / "day 2/front").mkdir(parents=True)
    for path in (tmp_path / inner / "a.bin", subfolder / "notes.txt", subfolder / "a.las", subfolder / "._a.pcd"):
        path.touch()
    assert len(lidar.read_frames(tmp_path)) == 1
    (subfolder / "a.PCD.gz").touch()
    with pytest.raises(ValueError, match=r"a\.PCD\.gz is a scan in a subfolder.*--split"):
        lidar.read_frames(tmp_path)
    assert len(lidar.read_frames(tmp_path, ["a"])) == len(lidar.read_frames(subfolder)) == 1


def test_frames_that_cannot_be_trained_on_are_refused(tmp_path):
    root, model = synthetic_lidar.custom_folder(tmp_path), synthetic_lidar.model()
    with pytest.raises(ValueError, match="no frames"):
        lidar.PillarTask([], model)
    with pytest.raises(ValueError, match="has no camera"):
        lidar.DetectionTask(lidar.read_frames(root), model, camera_view=True)
    for path in root.glob("labels/*"):
        path.write_text("9000 0 -1700 3900 1600 1500 0 Car")
    with pytest.raises(ValueError, match="in metres"):
        lidar.PillarTask(lidar.read_frames(root), model)
    (root / "labels/000001.txt").unlink()
    with pytest.raises(ValueError, match=r"labels.000001\.txt is missing"):
        lidar.PillarTask(lidar.read_frames(root), model)


def test_labels_that_match_no_anchor_are_refused_and_either_remedy_works(tmp_path):
    frames = lidar.read_frames(synthetic_lidar.custom_folder(tmp_path))
    small = {"bbox_head__anchor_generator__sizes": [[0.5, 0.5, 1], [1, 1, 1]]}
    with pytest.raises(ValueError, match=r"100% of the Car labels .* their size, \[3.9, 1.6, 1.5\],"):
        lidar.PillarTask(frames, synthetic_lidar.model(**small))
    assigner = synthetic_lidar.document()["model"]["train_cfg"]["assigner"][0] | {"min_pos_iou": 0}
    task = lidar.PillarTask(frames, synthetic_lidar.model(**small, train_cfg__assigner=assigner))
    assert len(task.batch([0], None)[1][0].positive) >= 3

    odd = "5 9 -1.7 0.3 0.3 1 0 Car\n"
    frames[0].label_2.write_text(frames[0].label_2.read_text() + 4 * odd)
    lidar.PillarTask(frames, synthetic_lidar.model())
    frames[0].label_2.write_text(frames[0].label_2.read_text() + odd)
    with pytest.raises(ValueError, match="29% of the Car labels"):
        lidar.PillarTask(frames, synthetic_lidar.model())
