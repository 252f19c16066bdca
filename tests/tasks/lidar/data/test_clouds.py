import codecs
import gzip

import numpy as np
import pytest

from evenbatch.tasks import lidar

from support import synthetic_lidar
from support.synthetic_lidar import pcd, ply

CONFIG = lidar.read_config(synthetic_lidar.document())
POINTS = synthetic_lidar.scan(0)[0][:50]
FIELDS = dict(zip(("x", "y", "z", "intensity"), POINTS.T, strict=True))
FORMATS = [
    *((pcd, encoding) for encoding in ("ascii", "binary", "binary_compressed")),
    *((ply, encoding) for encoding in ("ascii", "binary_little_endian", "binary_big_endian")),
]


@pytest.fixture
def read(tmp_path):
    def scan(data, ending, config=CONFIG):
        (path := tmp_path / f"a.{ending}").write_bytes(data)
        return lidar.read_scan(path, config)

    return scan


@pytest.mark.parametrize(("write", "encoding"), FORMATS)
def test_fields_are_found_by_name_whatever_their_order_and_type(read, write, encoding):
    x, y, z, _ = POINTS.T.copy()
    x[3], levels = np.nan, np.arange(50, dtype="u1")
    fields = {"ring": np.ones(50, "u2"), "Reflectivity": levels, "Z": z.astype("f8"), "x": x, "y": y}
    scan = read(write(fields, encoding), write.__name__.upper())
    assert scan.dropped == 1
    assert np.array_equal(scan.points, np.delete(np.column_stack([x, y, z, levels]), 3, axis=0))


@pytest.mark.parametrize(("write", "encoding"), FORMATS)
@pytest.mark.parametrize("count", [0, 1])
def test_a_file_may_have_one_point_or_none(read, write, encoding, count):
    data = write({name: values[:count] for name, values in FIELDS.items()}, encoding)
    assert np.array_equal(read(gzip.compress(data), f"{write.__name__}.gz").points, POINTS[:count])


@pytest.mark.parametrize(("write", "encoding"), FORMATS)
def test_a_truncated_file_is_refused_even_between_two_points(read, write, encoding):
    data = write(FIELDS, encoding)
    for end in (data.rindex(b"\n", 0, -1) + 1 if encoding == "ascii" else -16, -50, 40, 0):
        with pytest.raises(ValueError, match="save it again"):
            read(data[:end], write.__name__)


@pytest.mark.parametrize("write", [pcd, ply])
def test_text_may_have_a_mark_crlf_tabs_and_spare_spaces(read, write):
    data = codecs.BOM_UTF8 + write(FIELDS).replace(b" ", b" \t").replace(b"\n", b" \r\n") + b"\r\n"
    assert np.array_equal(read(data, write.__name__).points, POINTS)


def test_a_cloud_with_no_intensity_is_refused_until_the_user_does_without(read, caplog):
    scan = read(ply({**{axis: FIELDS[axis] for axis in "xyz"}, "amp": FIELDS["intensity"]}), "ply")
    assert np.array_equal(scan.points, POINTS * [1, 1, 1, 0])
    with pytest.raises(ValueError, match=r"No field is an intensity, among 'x' 'y' 'z' 'amp'.*--intensity-scale 0"):
        lidar.detect(scan, lidar.load(None, CONFIG))
    lidar.detect(scan, lidar.load(None, CONFIG, intensity_scale=0))
    assert caplog.messages == []


def test_an_intensity_that_is_never_finite_does_not_empty_the_scan(read):
    with pytest.raises(ValueError, match="NaN or infinite"):
        read(pcd(FIELDS | {"intensity": np.full(50, np.nan, "f")}), "pcd")


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
@pytest.mark.parametrize("place", range(5))
def test_a_field_of_count_0_takes_no_room(read, encoding, place):
    lines = pcd(FIELDS, encoding).split(b"\n", 6)
    for number, word in enumerate((b"_", b"1", b"U", b"0"), 2):  # FIELDS, SIZE, TYPE and COUNT
        words = lines[number].split()
        lines[number] = b" ".join([*words[: place + 1], word, *words[place + 1 :]])
    assert np.array_equal(read(b"\n".join(lines), "pcd").points, POINTS)


def test_further_values_are_the_other_fields_only_if_that_is_not_a_guess(read):
    config = lidar.read_config(synthetic_lidar.document(voxel_encoder__in_channels=5))
    assert np.array_equal(
        read(pcd({"speed": POINTS[:, 0], **FIELDS}), "pcd", config).points, POINTS[:, [0, 1, 2, 3, 0]]
    )
    with pytest.raises(ValueError, match="takes 5 values"):
        read(pcd({**FIELDS, "speed": POINTS[:, 0], "ring": POINTS[:, 1]}), "pcd", config)
    with pytest.raises(ValueError, match="named x, y and z"):
        read(pcd({"a": POINTS[:, 0]}), "pcd")
    with pytest.raises(ValueError, match="a scan may have"):
        read(pcd(FIELDS, "binary").replace(b"POINTS 50", b"POINTS 9999999999"), "pcd")


@pytest.mark.parametrize("faces", [b"element face 0\n", b"element face 0\nproperty list uchar int vertex_indices\n"])
def test_the_other_elements_that_pcl_and_meshlab_write_are_passed_over(read, faces):
    others = faces + b"element camera 1\nproperty float view_px\nobj_info caf\xe9\nend_header"
    data = ply(FIELDS, "binary_little_endian").replace(b"end_header", others).replace(b"intensity", b"scalar_Intensity")
    assert np.array_equal(read(data + bytes(4), "ply").points, POINTS)


def test_a_pcd_may_have_padding_odd_names_and_an_old_header(read):
    padded = pcd({"t(s)": POINTS[:, 0], **FIELDS, "_": POINTS[:, 0]}, "binary").replace(b"4\nTYPE", b"1\nTYPE")
    old = pcd(FIELDS).replace(b"VERSION 0.7", b"VERSION .5").replace(b"COUNT 1 1 1 1\n", b"")
    for data in (padded.replace(b"F\nCOUNT", b"U\nCOUNT").replace(b"1\nWIDTH", b"4\nWIDTH") + bytes(99), old):
        assert np.array_equal(read(data, "pcd").points, POINTS)
