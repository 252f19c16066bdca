"""PointPillars and CenterPoint beside spconv and mmdet3d. Each function yields a table's heading, then its rows.

mmdet3d needs an environment of its own. `EVENBATCH_MMDET3D` names that environment's Python, and
`EVENBATCH_MMDET3D_SOURCE` a clone of mmdetection3d at v1.4.0, for its configs and its nuScenes scan.
"""

import json
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import corpora
import numpy as np
import torch
from clock import spread, timed
from in_step import one_thread
from quick import amount

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.data._internal import overlaps as box_overlaps
from evenbatch.tasks.lidar.folders._internal import camera_of, objects_in
from evenbatch.training import Settings, fit

FRAMES = ("000001", "000008")
CONFIGS = {
    "PointPillars, KITTI": "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class.py",
    "PointPillars, nuScenes": "pointpillars/pointpillars_hv_secfpn_sbn-all_8xb4-2x_nus-3d.py",
    "CenterPoint": "centerpoint/centerpoint_pillar02_second_secfpn_head-circlenms_8xb4-cyclic-20e_nus-3d.py",
}


def _file(name):
    return corpora.folder().parent / (
        f"kitti/training/velodyne/{name}.bin" if name.isdigit() else f"pointpillars/{name}"
    )


def voxels():
    from spconv.pytorch.utils import PointToVoxel

    yield "frame", "pillars", "evenbatch, ms", "spconv, ms", "spconv ÷ evenbatch"
    config = json.loads(_file("kitti.json").read_text())
    del config["test_dataloader"]  # spconv has no range filter, which drops points on the grid's edge
    config = lidar.read_config(config)
    theirs = PointToVoxel([0.16, 0.16, 4], [0, -39.68, -3, 69.12, 39.68, 1], 4, 40_000, 32)
    for frame in FRAMES:
        points = lidar.read_scan(_file(frame), config).points
        jobs = partial(lidar.voxelize, points, config), partial(theirs, torch.tensor(points))
        (cells, counts, coors), peer = jobs[0](), jobs[1]()
        assert all(map(np.array_equal, (cells, coors[:, 1:], counts), (part.numpy() for part in peer)))
        ours, other = 1000 * np.median(timed(*jobs, rounds=200).reshape(2, 5, -1), axis=2)
        yield frame, f"{len(counts):,}", spread(ours), spread(other), spread(other / ours)


def detection():
    """Times are CPU seconds on one thread: the median of five rounds in which all ways take turns, and the range."""
    yield (
        *("model", "scan", "pillars", "PyTorch", "ONNX", "ONNX, dense", "mmdet3d", "mmdet3d, tuned"),
        *("mmdet3d ÷ PyTorch", "tuned ÷ PyTorch", "same boxes", "largest difference"),
    )
    python, source = os.environ.get("EVENBATCH_MMDET3D"), os.environ.get("EVENBATCH_MMDET3D_SOURCE")
    if not python or not source:
        print("Not run: set EVENBATCH_MMDET3D and EVENBATCH_MMDET3D_SOURCE.")
        return
    with one_thread(), tempfile.TemporaryDirectory() as folder:
        points = np.fromfile(_file(FRAMES[0]), np.float32).reshape(-1, 4) * np.float32([1, 1, 1, 255])
        np.pad(points, [(0, 0), (0, 1)]).tofile(widened := Path(folder, "widened.bin"))
        five = {"nuScenes": next(Path(source).glob("demo/data/nuscenes/*.bin")), FRAMES[0]: widened}
        for name, config in list(CONFIGS.items())[: amount(None, 1)]:
            scans = {frame: _file(frame) for frame in FRAMES} if "KITTI" in name else five
            for row in _beside_mmdet3d(python, Path(source, "configs", config), scans, Path(folder)):
                yield name, *row


def _beside_mmdet3d(python, config, scans, folder):
    script, weights = Path(__file__).with_name("mmdet3d_peer.py"), folder / "weights.pth"
    command = [python, "-W", "ignore", script, config, weights, next(iter(scans.values()))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def theirs(path):
            print(path, file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        wanted, models = {name: theirs(path) for name, path in scans.items()}, [lidar.load(weights, config)]
        for dense in (False, True):
            lidar.export(models[0], folder / "model.onnx", dense=dense)
            models.append(lidar.load(folder / "model.onnx"))
        for name, path in scans.items():
            jobs = [partial(lidar.detect, path, model, device="cpu") for model in models]
            found = [job() for job in jobs]
            gaps = np.array([_gaps(one, wanted[name]) for one in found])
            times = np.array(
                [
                    [*timed(*jobs, rounds=1, clock=time.process_time)[:, 0], *theirs(path)["seconds"]]
                    for _ in range(amount(5, 1))
                ]
            ).T
            ours, default, tuned = times[:3], times[3], min(times[4:], key=np.median)
            yield (
                *(name, f"{found[0].pillars:,}", *map(spread, (*ours, default, tuned))),
                *(spread(other / ours[0]) for other in (default, tuned)),
                f"{(gaps < 0.01).sum(axis=1).min()} of {gaps.shape[1]}",
                f"{gaps[gaps < 0.01].max():.0e}",
            )


def _gaps(found, wanted):
    """For each of mmdet3d's boxes, the largest difference in its score and values from the nearest of its class."""
    ours, theirs = np.column_stack([found.boxes, found.scores]), np.column_stack([wanted["boxes"], wanted["scores"]])
    other_class = np.not_equal.outer(np.array(found.labels, object), np.array(wanted["labels"], object))
    return (np.abs(ours[:, None] - theirs).max(axis=2) + other_class).min(axis=0)


def learning():
    yield "narrow model", "steps", "cars found, of 11", "their mean IoU", "other cars over 0.3"
    frames = lidar.read_frames(corpora.folder().parent / "kitti")
    for augment, steps in ((False, amount(150, 2)), (True, amount(1200, 2))):
        model = lidar.load(None, _file("narrow.json"))
        settings = Settings(budget=48_000, max_samples=6, steps=steps, lr=3e-3)
        fit(lidar.PillarTask(frames, model, augment=augment), settings)
        overlaps, others = found_cars(frames, model)
        found = overlaps[overlaps > 0.5]
        yield "augmented" if augment else "plain", steps, len(found), f"{found.sum() / max(len(found), 1):.2f}", others


def found_cars(frames, model):
    """Each labelled car's best IoU, from above, with a car that scores over 0.3. Also the count that match none."""
    best, others = [], 0
    for frame, labels in zip(frames, map(objects_in, frames), strict=True):
        camera = camera_of(frame)
        found = lidar.detect(camera.view_of(lidar.read_scan(frame.velodyne, model.config).points), model)
        truth = camera.boxes_of(labels.values[np.isin(labels.names, "Car")])
        sure = found.boxes[np.isin(found.labels, "Car") & (found.scores > 0.3)]
        overlaps = box_overlaps(truth, sure)["bev"]
        best.append(overlaps.max(axis=1, initial=0))
        others += np.count_nonzero(overlaps.max(axis=0, initial=0) <= 0.5)
    return np.concatenate(best), others
