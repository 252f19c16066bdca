"""PointPillars beside spconv and mmdet3d. Each function yields a table's heading, then its rows.

mmdet3d needs an environment of its own. `EVENBATCH_MMDET3D` names that environment's Python.
"""

import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import corpora
import numpy as np
import torch
from clock import best_times

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.data._internal import intersections
from evenbatch.tasks.lidar.kitti._camera import camera_of
from evenbatch.tasks.lidar.kitti._internal import labels_of
from evenbatch.training import Settings, fit

FRAMES = ("000001", "000008")


def _file(name):
    return corpora.folder().parent / (
        f"kitti/training/velodyne/{name}.bin" if name.isdigit() else f"pointpillars/{name}"
    )


def voxels():
    from spconv.pytorch.utils import PointToVoxel

    yield "frame", "pillars", "evenbatch", "spconv", "spconv ÷ evenbatch", "same output"
    config = json.loads(_file("kitti.json").read_text())
    del config["test_dataloader"]  # spconv has no range filter, which drops points on the grid's edge
    config = lidar.read_config(config)
    theirs = PointToVoxel([0.16, 0.16, 4], [0, -39.68, -3, 69.12, 39.68, 1], 4, 40_000, 32)
    for frame in FRAMES:
        points = lidar.read_scan(_file(frame), config).points
        jobs = partial(lidar.voxelize, points, config), partial(theirs, torch.tensor(points))
        (cells, counts, coors), peer = jobs[0](), jobs[1]()
        same = all(map(np.array_equal, (cells, coors[:, 1:], counts), (part.numpy() for part in peer)))
        ours, other = best_times(*jobs, rounds=200)
        yield (
            frame,
            f"{len(counts):,}",
            f"{1000 * ours:.2f} ms",
            f"{1000 * other:.2f} ms",
            f"{other / ours:.2f} ×",
            same,
        )


def detection():
    yield "frame", "evenbatch", "its ONNX file", "mmdet3d", "mmdet3d ÷ evenbatch", "boxes", "largest difference"
    if not (python := os.environ.get("EVENBATCH_MMDET3D")):
        yield "set EVENBATCH_MMDET3D", *[""] * 6
        return
    model = _stand_in()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), weights := Path(folder, "weights.pth"))
        lidar.export(model, Path(folder, "model.onnx"))
        exported, script = lidar.load(Path(folder, "model.onnx")), Path(__file__).with_name("mmdet3d_peer.py")
        command = [python, "-W", "ignore", script, _file("kitti.json"), weights, str(torch.get_num_threads())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def theirs(path):
                print(path, file=peer.stdin, flush=True)
                return json.loads(peer.stdout.readline())

            for frame in FRAMES:
                jobs = [partial(lidar.detect, _file(frame), one, device="cpu") for one in (model, exported)]
                found, wanted = jobs[0](), theirs(_file(frame))
                ours, onnx, other = best_times(*jobs, partial(theirs, _file(frame)), rounds=5)
                difference = np.abs(found.boxes[:, None] - wanted["boxes"]).max(axis=2).min(axis=0).max()
                times = (f"{seconds:.2f} s" for seconds in (ours, onnx, other))
                yield frame, *times, f"{other / ours:.2f} ×", len(found.labels), f"{difference:.0e}"


@torch.no_grad()
def _stand_in():
    """Random weights of the full size, with batch norm fitted to a scan and scores that give boxes."""
    model = lidar.load(None, _file("kitti.json")).train()
    model(*map(torch.from_numpy, lidar.voxelize(lidar.read_scan(_file(FRAMES[0]), model.config).points, model.config)))
    model.bbox_head.conv_cls.bias += 2
    return model.eval()


def learning():
    yield "narrow model", "steps", "cars found, of 11", "their mean IoU", "other cars over 0.3"
    frames = lidar.read_frames(corpora.folder().parent / "kitti")
    for augment, steps in ((False, 150), (True, 1200)):
        model = lidar.load(None, _file("narrow.json"))
        settings = Settings(budget=48_000, max_samples=6, steps=steps, lr=3e-3)
        fit(lidar.PillarTask(frames, model, augment=augment), settings)
        overlaps, others = found_cars(frames, model)
        found = overlaps[overlaps > 0.5]
        yield "augmented" if augment else "plain", steps, len(found), f"{found.sum() / max(len(found), 1):.2f}", others


def found_cars(frames, model):
    """Each labelled car's best IoU, from above, with a car that scores over 0.3. Also the count that match none."""
    best, others = [], 0
    for frame, labels in zip(frames, labels_of(frames), strict=True):
        camera = camera_of(frame)
        found = lidar.detect(camera.view_of(lidar.read_scan(frame.velodyne, model.config).points), model)
        truth = camera.boxes_of(labels.values[np.isin(labels.names, "Car")])
        sure = found.boxes[np.isin(found.labels, "Car") & (found.scores > 0.3)]
        shared = intersections(*(np.ascontiguousarray(boxes[:, [0, 1, 3, 4, 6]]) for boxes in (truth, sure)))
        overlaps = shared / (np.add.outer(truth[:, 3] * truth[:, 4], sure[:, 3] * sure[:, 4]) - shared)
        best.append(overlaps.max(axis=1, initial=0))
        others += np.count_nonzero(overlaps.max(axis=0, initial=0) <= 0.5)
    return np.concatenate(best), others
