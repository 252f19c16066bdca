"""What mmdeploy's `test()` does: find the frames that a config names, and score any detector by KITTI's metric."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evenbatch.tasks.lidar.config._internal import Config, Sensor, dataset_of, kind_of
from evenbatch.tasks.lidar.data._internal import Detections, Scan
from evenbatch.tasks.lidar.folders._internal import (
    NO_NUSCENES,
    EvaluationSet,
    Frame,
    guard_results,
    lack_2d_boxes,
    read_frames,
    write_files,
)
from evenbatch.tasks.lidar.model._internal import plain_values
from evenbatch.training._internal import progress


def frames_to_test(document: Mapping[str, Any]) -> list[Frame]:
    """The frames that an mmdet3d config's `test_dataloader` names."""
    dataset = dataset_of(document, "test")
    if kind_of(dataset.get("type")) == "NuScenesDataset":
        raise ValueError(f"{NO_NUSCENES} Take each scan's boxes from test_step, and score them with nuscenes-devkit.")
    if not dataset.get("data_root") or kind_of(dataset.get("type", "KittiDataset")) != "KittiDataset":
        raise ValueError("test_dataloader.dataset is not a KittiDataset with a data_root. Set that to a KITTI folder.")
    root = Path(dataset["data_root"])
    folder = root / Path((dataset.get("data_prefix") or {}).get("pts") or "velodyne").parent
    if not dataset.get("ann_file"):
        return read_frames(folder)
    if (listing := root / dataset["ann_file"]).suffix.lower() != ".pkl":
        return read_frames(folder, listing)
    with listing.open("rb") as stream:
        try:
            names = [entry["lidar_points"]["lidar_path"] for entry in plain_values(stream)["data_list"]]
        except Exception:  # a damaged pickle may raise anything
            raise ValueError(f"{listing} is not mmdet3d's infos. Set ann_file to a list such as val.txt.") from None
    return read_frames(folder, names)


def evaluate_detector(
    find: Callable[[Scan], Detections], frames: Sequence[Frame], config: Config, out: Path, sensor: Sensor
) -> dict[str, float]:
    """Give all of KITTI's scores and `write_results`' files for any detector, one scan at a time."""
    if not all(frame._kitti for frame in frames):
        raise ValueError(f"{frames[0].folder} is not in KITTI's layout. Score it with evenbatch lidar evaluate.")
    if lack_2d_boxes(frames, config.classes):
        raise ValueError(
            f"The labels in {frames[0].folder} have no 2D boxes that KITTI's metric would count. Score their 3D boxes "
            "with evenbatch lidar evaluate."
        )
    folder = guard_results(out, frames, config._files, overwrite=False)
    evaluation, results = EvaluationSet(frames, config, sensor), []
    with progress("Testing", 0, len(frames)) as advance:
        for index in range(len(frames)):
            results.append(find(Scan(evaluation.scans.points(index))))
            advance("")
    write_files(folder, frames, results, all_round=False)
    return evaluation.scorer.in_full(results)
