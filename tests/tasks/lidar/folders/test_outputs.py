import json
import shutil
from pathlib import Path

import pytest

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.folders import _results

from support import synthetic_lidar

RUN = Path(__file__).parents[3] / "fixtures/pillars-1"


@pytest.fixture
def yard(tmp_path):
    return synthetic_lidar.custom_folder(tmp_path / "yard")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_labels_are_not_replaced_whichever_folder_is_named(yard):
    before = contents(yard / "labels")
    for source, overwrite in ((yard / "points", False), (yard, False), (yard, True)):
        with pytest.raises(ValueError, match="Name a"):
            lidar.write_results(lidar.read_frames(source), lidar.load(RUN), yard / "labels", overwrite=overwrite)
    assert contents(yard / "labels") == before


def test_earlier_results_all_go_and_a_corrected_one_stays(yard, tmp_path):
    model, out = lidar.load(RUN), tmp_path / "results"
    lidar.write_results(lidar.read_frames(yard), model, out)
    lidar.write_results(frames := lidar.read_frames(yard, ["000001"]), model, out)
    assert [path.name for path in out.glob("*.txt")] == ["000001.txt"]
    (out / "000001.txt").write_text("corrected")
    with pytest.raises(ValueError, match="--overwrite"):
        lidar.write_results(frames, model, out)
    assert lidar.write_results(frames, model, out, overwrite=True) == (out / "000001.txt").read_text().count("\n") > 0


def test_a_stop_among_the_frames_leaves_the_old_results_and_a_stop_in_the_move_is_not_scored(
    yard, tmp_path, monkeypatch
):
    frames, out = lidar.read_frames(yard), tmp_path / "results"
    lidar.write_results(frames, lidar.load(RUN), out)
    before, calls = contents(out), iter([1, 1, 0])
    monkeypatch.setattr(_results, "text_of_boxes", lambda *_: str(1 / next(calls)))
    with pytest.raises(ZeroDivisionError):
        lidar.write_results(frames, lidar.load(RUN), out)
    assert contents(out) == before
    (out / ".evenbatch").write_text(json.dumps(json.loads(before[".evenbatch"]) | {"finished": False}))
    with pytest.raises(ValueError, match="was stopped"):
        lidar.score_results(yard, out)


def test_a_split_among_the_results_is_an_input(yard, tmp_path):
    (split := tmp_path / "000001.txt").write_text("000001")
    with pytest.raises(ValueError, match="is an input"):
        lidar.write_results(lidar.read_frames(yard, split), lidar.load(RUN), tmp_path, overwrite=True)


def test_export_replaces_only_its_own_file(tmp_path):
    ours, other = Path(shutil.copyfile(f"{RUN}.onnx", tmp_path / "ours.onnx")), tmp_path / "other.onnx"
    other.write_bytes(ours.read_bytes().replace(b"evenbatch", b"quantiser", 1))
    ours.chmod(0o600)
    lidar.export(model := lidar.load(RUN), ours, dense=True)
    assert ours.stat().st_mode & 0o777 == 0o600
    with pytest.raises(ValueError, match="--overwrite"):
        lidar.export(model, other, dense=True)
    lidar.export(model, other, dense=True, overwrite=True)
    assert other.read_bytes() == ours.read_bytes()
