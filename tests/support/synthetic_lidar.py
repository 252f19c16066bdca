"""A small PointPillars config, and made-up scans of cars on a flat road, in each layout and format."""

import math
import shutil

import numpy as np
import pytest
import shapely
import torch
from shapely import affinity

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.folders._labels import labels_in
from evenbatch.training import Settings, evaluate, fit

RANGE, CELL = [0, -12, -3, 24, 12, 1], [0.5, 0.5, 4]
CALIB = "P2: 700 0 620 0 0 700 180 0 0 0 1 0\nR0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0\n"


def document(**changes):
    """`changes` are paths into the model, such as `voxel_encoder__legacy`."""
    where = {"point_cloud_range": RANGE, "voxel_size": CELL}
    matcher = {"type": "Max3DIoUAssigner", "iou_calculator": {"type": "BboxOverlapsNearest3D"}}
    model = {
        "type": "VoxelNet",
        "data_preprocessor": {"voxel": True, "voxel_layer": {**where, "max_num_points": 6, "max_voxels": [900, 999]}},
        "voxel_encoder": {"type": "PillarFeatureNet", "feat_channels": [8], **where},
        "middle_encoder": {"type": "PointPillarsScatter", "in_channels": 8, "output_shape": [48, 48]},
        "backbone": {"in_channels": 8, "out_channels": [16, 16], "layer_nums": [2, 1], "layer_strides": [2, 2]},
        "neck": {"in_channels": [16, 16], "out_channels": [8, 8], "upsample_strides": [1, 2]},
        "bbox_head": {
            "num_classes": 2,
            "feat_channels": 16,
            "assign_per_class": True,
            "anchor_generator": {
                "type": "AlignedAnchor3DRangeGenerator",
                "ranges": [[0, -12, -1.7, 24, 12, -1.7]],
                "sizes": [[3.9, 1.6, 1.5], [1.8, 0.7, 1.7]],
            },
            "loss_cls": {"type": "mmdet.FocalLoss", "use_sigmoid": True},
        },
        "train_cfg": {"assigner": [{**matcher, "pos_iou_thr": 0.55, "neg_iou_thr": 0.4, "min_pos_iou": 0.2}] * 2},
        "test_cfg": {"nms_pre": 60, "nms_thr": 0.01, "score_thr": 0.1, "max_num": 20},
    }
    for path, value in changes.items():
        *parents, last = path.split("__")
        part = model
        for parent in parents:
            part = part[parent]
        part[last] = value
    return {"class_names": ["Car", "Cyclist"], "model": model}


def model(**changes):
    """Random weights and statistics, which give some boxes."""
    made, generator = lidar.load(None, lidar.read_config(document(**changes))), torch.Generator().manual_seed(1)
    for name, tensor in made.state_dict().items():
        if tensor.ndim == 1 or name.startswith("bbox_head"):
            tensor += (torch.rand(tensor.shape, generator=generator) - 0.4) * 0.4
    made.bbox_head.conv_cls.bias.data += 2.5
    return made


def scan(seed):
    """The points, and the cars' boxes."""
    rng = np.random.default_rng(seed)
    places = np.array([[10, -3], [14, 4], [19, -5]]) + rng.uniform(-1, 1, (3, 2))
    boxes = np.array([[x, y, -1.7, 3.9, 1.6, 1.5, rng.uniform(-0.3, 0.3)] for x, y in places])
    parts = [rng.uniform([-2, -13, -1.7], [25, 13, -1.7], (rng.integers(100, 900), 3))]
    for x, y, z, *size, yaw in boxes:
        along, across, up = (rng.uniform([-0.5, -0.5, 0], [0.5, 0.5, 1], (200, 3)) * size).T
        flat = complex(x, y) + (along + 1j * across) * np.exp(1j * yaw)
        parts.append(np.column_stack([flat.real, flat.imag, z + up]))
    points = np.concatenate(parts)
    return np.column_stack([points, rng.random(len(points))]).astype(np.float32), boxes


def folder(root, frames=4, first=0):
    for part in ("velodyne", "calib", "label_2"):
        (root / part).mkdir(parents=True)
    for frame in range(first, first + frames):
        points, boxes = scan(frame)
        points.tofile(root / f"velodyne/{frame:06}.bin")
        (root / f"calib/{frame:06}.txt").write_text(CALIB)
        lines = []
        for x, y, z, length, width, height, yaw in boxes:
            pictured = f"{620 - 700 * (y + 1) / x} 185 {620 - 700 * (y - 1) / x} {180 - 700 * z / (x - 2)}"
            lines.append(f"Car 0 0 0 {pictured} {height} {width} {length} {-y} {-z} {x} {-yaw - math.pi / 2}\n")
        (root / f"label_2/{frame:06}.txt").write_text("".join(lines))
    return root


def custom_folder(root, frames=4, name="Car", lift=0, first=0):
    """The same frames in mmdet3d's custom layout. `lift` is the share of a box's height that is added to its z."""
    for part in ("points", "labels"):
        (root / part).mkdir(parents=True)
    for frame in range(first, first + frames):
        points, boxes = scan(frame)
        points.tofile(root / f"points/{frame:06}.bin")
        boxes[:, 2] += lift * boxes[:, 5]
        (root / f"labels/{frame:06}.txt").write_text("".join(f"{' '.join(map(str, box))} {name}\n" for box in boxes))
    return root


def real_yard(data, root, lift=0):
    """The real KITTI frames in the custom layout. `lift` is as in `custom_folder`."""
    for part in ("points", "labels"):
        (root / part).mkdir(parents=True)
    for frame in lidar.read_frames(data / "kitti"):
        shutil.copyfile(frame.velodyne, root / f"points/{frame.name}.bin")
        labels = labels_in(frame)
        labels.rows[:, 2] += lift * labels.rows[:, 5]
        lines = [f"{' '.join(map(str, box))} {name}\n" for name, box in zip(labels.names, labels.rows, strict=True)]
        (root / f"labels/{frame.name}.txt").write_text("".join(line for line in lines if "DontCare" not in line))
    return root


def narrow(data, **options):
    return lidar.load(data / "pointpillars/narrow.pth", data / "pointpillars/narrow.json", **options)


def pcd(columns, encoding="ascii"):
    """A PCD file's bytes, as PCL's description of the format has them. `columns` maps names to arrays."""
    rows = np.rec.fromarrays(list(columns.values()))
    kinds = [values.dtype for values in columns.values()]
    header = (
        f"# .PCD v0.7\nVERSION 0.7\nFIELDS {' '.join(columns)}\nSIZE {' '.join(str(kind.itemsize) for kind in kinds)}\n"
        f"TYPE {' '.join(kind.kind.upper() for kind in kinds)}\nCOUNT{' 1' * len(kinds)}\nWIDTH {len(rows)}\nHEIGHT 1\n"
        f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(rows)}\nDATA {encoding}\n"
    ).encode()
    if encoding != "binary_compressed":
        return header + (_lines(rows) if encoding == "ascii" else rows.tobytes())
    plain = b"".join(values.tobytes() for values in columns.values())
    runs = (plain[start : start + 32] for start in range(0, len(plain), 32))
    packed = b"".join(bytes([len(run) - 1]) + run for run in runs)  # LZF, with only literal runs
    return header + np.array([len(packed), len(plain)], "<u4").tobytes() + packed


def ply(columns, encoding="ascii"):
    names = {"f4": "float", "f8": "double", "u1": "uchar", "u2": "ushort"}
    rows = np.rec.fromarrays(list(columns.values()))
    fields = "".join(f"property {names[values.dtype.str[1:]]} {name}\n" for name, values in columns.items())
    header = f"ply\nformat {encoding} 1.0\ncomment made up\nelement vertex {len(rows)}\n{fields}end_header\n".encode()
    return header + (
        _lines(rows) if encoding == "ascii" else (rows.byteswap() if "big" in encoding else rows).tobytes()
    )


def _lines(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist()).encode()


def train(root, out, start):
    """Go on from a run, and give the scores and the count of written boxes, for the model and for its exported file."""
    frames, outcomes = lidar.read_frames(root), []
    task = lidar.PillarTask(frames, trained := lidar.load(start, to_train=True), augment=False)
    fit(task, Settings(out=out, budget=3000, max_samples=2, steps=4, lr=1e-4, device="cpu"))
    lidar.export(trained, exported := root / f"{torch.distributed.get_rank()}.onnx")
    for model in (trained, lidar.load(exported)):
        written = lidar.write_results(lidar.read_frames(root / "velodyne"), model, root / "plain", device="cpu")
        outcomes.append(evaluate(lidar.DetectionTask(frames, model), 3000, device="cpu") | {"written": written})
    return outcomes


def assert_same(found, wanted, tolerance=1e-4):
    assert found.labels == wanted.labels != []
    assert (found.pillars, found.points_kept) == (wanted.pillars, wanted.points_kept)
    assert found.scores == pytest.approx(wanted.scores, abs=tolerance)
    assert found.boxes == pytest.approx(wanted.boxes, abs=tolerance, rel=tolerance)


def polygon(x, y, length, width, turn):
    upright = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return affinity.rotate(upright, turn, (x, y), use_radians=True)
