"""Read the named fields of a `.pcd` file with pypcd4, and of a `.ply` file with trimesh.

Neither library says when a file ends early, so the points are counted here.
"""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.reading.text import Fault, shown
from evenbatch.tasks.lidar._extra import require_package
from evenbatch.tasks.lidar.data._doubts import NO_INTENSITY, Doubt

Fields = dict[str, NDArray[Any]]

MOST_BYTES = 1 << 29
_MOST_FIELDS = 4096
_IDLE = re.compile(rb"^(comment.*|obj_info.*|element\s+face\s+0(\s*\nproperty.*)*|)[ \t\r]*\n", re.MULTILINE)
_INTENSITIES = ("intensity", "intensities", "i", "reflectivity", "reflectance", "remission", "signal")  # best first


def pcd_fields(data: bytes) -> Fields:
    require_package("pypcd4")
    from pypcd4 import MetaData, PointCloud

    data = data.removeprefix(codecs.BOM_UTF8)
    if not (last := re.search(rb"^DATA[ \t]+(\w+).*\n?", data, re.MULTILINE)):
        raise Fault("there is no DATA line, so this is not a whole PCD file. Copy or save it again.")
    lines = (line.split() for line in data[: last.end()].decode(errors="replace").splitlines())
    given, body = {words[0].lower(): words[1:] for words in lines if words}, data[last.end() :]
    with _parsing("PCD"):
        # pypcd4 would cut the line of names at an unusual letter, and needs lines that PCL lets a file leave out.
        points, given_counts = given["points"][0], given.get("count", ["1"] * len(given["fields"]))
        columns = zip(given["fields"], given_counts, given["size"], given["type"], strict=True)
        names, counts, sizes, types = zip(*(column for column in columns if int(column[1])), strict=True)
        header = MetaData(  # without the fields of COUNT 0, which are padding that takes no bytes
            fields=[f"f{number}" for number in range(len(names))],
            count=counts,
            size=sizes,
            type=types,
            points=points,
            width=points,
            data=given["data"][0],
        )
        if sum(header.count) > _MOST_FIELDS or header.points * header.build_dtype().itemsize > MOST_BYTES:
            raise Fault(f"a scan may have {MOST_BYTES:,} bytes, and {_MOST_FIELDS:,} fields a point. Split it.")
        if last[1] == b"ascii":  # PCL takes any white space between the values, and pypcd4 one space
            body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
        rows = np.atleast_1d(PointCloud.from_fileobj(io.BytesIO(header.compose_header().encode() + body)).pc_data)
        fields = zip(names, header.fields, header.count, strict=True)
        return _counted({name: rows[key] for name, key, count in fields if count == 1 and name != "_"}, header.points)


def ply_fields(data: bytes) -> Fields:
    require_package("trimesh")
    from trimesh.exchange.ply import load_ply

    with _parsing("PLY"):
        header, end, body = data.removeprefix(codecs.BOM_UTF8).partition(b"end_header")
        # trimesh knows x, y and z only in lower case, and fails on the empty list of faces that PCL writes.
        stream = io.BytesIO(_IDLE.sub(b"", header.lower()) + end + body)
        vertex = load_ply(stream, fix_texture=False, skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
        fields: Any = {name: vertex["data"][name] if vertex["length"] else [] for name in vertex["properties"]}
        return _counted({name: np.asarray(values, float).ravel() for name, values in fields.items()}, vertex["length"])


def columns_of(fields: Fields, count: int) -> tuple[NDArray[Any], Doubt | None]:
    """A table of x, y, z, the intensity and the other fields, `count` in all, and a doubt if there is no intensity."""
    left = {name.lower().removeprefix("scalar_"): values for name, values in fields.items()}  # CloudCompare's prefix
    listed = " ".join(map(shown, fields))
    if not left.keys() >= {"x", "y", "z"}:
        raise Fault(f"its fields are {listed}. Save it with fields named x, y and z.")
    columns, doubt = [left.pop(axis) for axis in "xyz"], None
    if count > 3:
        if (name := next((name for name in _INTENSITIES if name in left), None)) is None:
            doubt = Doubt(NO_INTENSITY, f"No field is an intensity, among {listed}.", "If one is, name it intensity.")
        columns.append(np.zeros(len(columns[0])) if name is None else left.pop(name))
    if count > 4:
        if len(left) != count - 4:
            raise Fault(
                f"the config takes {count} values a point, and the fields are {listed}. Save only x, y, z, intensity "
                f"and the model's other {count - 4}, in its order."
            )
        columns += left.values()
    return np.column_stack(columns), doubt


@contextmanager
def _parsing(kind: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except Fault:
        raise
    except Exception as error:  # the libraries have no error of their own
        reason = shown(" ".join(str(error).split()))
        raise Fault(f"it is truncated, or is not a {kind} file of points ({reason}). Copy or save it again.") from None


def _counted(fields: Fields, points: int) -> Fields:
    for values in fields.values():
        if len(values) != points:
            raise Fault(f"it has {len(values):,} points, and its header says {points:,}. Copy or save it again.")
    return fields
