import numpy as np
import pytest

from evenbatch.tasks import lidar

from support import synthetic_lidar

CONFIG = lidar.read_config(synthetic_lidar.document())
POINTS = synthetic_lidar.scan(0)[0][:600]


def test_bin_and_npy_agree_and_points_that_are_not_finite_are_counted(tmp_path):
    points = POINTS.copy()
    points[3, 0], points[9, 3] = np.nan, np.inf
    points.tofile(tmp_path / "a.BIN")
    np.save(tmp_path / "a.npy", np.asfortranarray(points, ">f8"))
    for name in ("a.BIN", "a.npy"):
        scan = lidar.read_scan(tmp_path / name, CONFIG)
        assert scan.dropped == 2
        assert np.array_equal(scan.points, np.delete(POINTS, [3, 9], axis=0))


def test_the_config_chooses_among_five_values_a_point(tmp_path):
    np.column_stack([POINTS[:, :3], np.arange(600) % 32, POINTS[:, 3]]).astype("f").tofile(path := tmp_path / "a.bin")
    with pytest.raises(ValueError, match="seems to hold 5 floats"):
        lidar.read_scan(path, CONFIG)
    load = {"type": "LoadPointsFromFile", "load_dim": 5, "use_dim": [0, 1, 2, 4]}
    assert np.array_equal(
        lidar.read_scan(path, lidar.read_config(synthetic_lidar.document() | {"test_pipeline": [load]})).points, POINTS
    )


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("a.bin", lambda path: path.write_bytes(POINTS.tobytes()[:-6]), "truncated"),
        ("a.bin", lambda path: path.write_bytes(POINTS.tobytes()[:-4]), "truncated"),
        ("a.bin", POINTS.astype(float).tofile, "float32"),
        ("a.bin", POINTS[:, :3].tofile, "3 floats"),
        ("a.npy", lambda path: (np.save(path, POINTS), path.write_bytes(path.read_bytes()[:-16])), "truncated"),
        ("a.npy", lambda path: np.save(path, POINTS.T), "shape"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), "not an array of numbers"),
        ("a.las", lambda path: path.write_text("LASF"), "neither"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, write, words):
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}.*{words}"):
        lidar.read_scan(tmp_path / name, CONFIG)


def test_real_scans_pass_in_any_order_and_not_with_a_fifth_value(data, tmp_path):
    for source in sorted(data.glob("kitti/training/velodyne/*.bin")):
        points = np.fromfile(source, "f").reshape(-1, 4)[:16_800]
        for order in (points, np.random.default_rng(0).permutation(points)):
            order.tofile(path := tmp_path / "a.bin")
            assert len(lidar.read_scan(path, CONFIG).points) == 16_800
            np.pad(order, [(0, 0), (0, 1)]).tofile(path)
            with pytest.raises(ValueError, match="5 floats"):
                lidar.read_scan(path, CONFIG)


@pytest.mark.parametrize("width", [3, 5])
def test_the_advice_for_another_width_works(tmp_path, width):
    points = np.column_stack([POINTS, np.arange(600) % 32]).astype("f")[:, :width]
    points.tofile(path := tmp_path / "a.bin")
    with pytest.raises(ValueError, match="values a point: ") as refusal:
        lidar.read_scan(path, CONFIG)
    exec(str(refusal.value).split("values a point: ")[1].rstrip("."), {"np": np, "points": points, "path": path})
    assert np.array_equal(lidar.read_scan(path, CONFIG).points[:, :3], POINTS[:, :3])
