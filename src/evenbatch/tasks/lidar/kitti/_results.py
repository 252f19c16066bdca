"""Score and write folders of KITTI result files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evenbatch._support.files import write_whole
from evenbatch.tasks.lidar.kitti._files import (
    SCORE,
    Frame,
    Objects,
    files_in,
    labels_of,
    one_word,
    read_frames,
    read_objects,
)
from evenbatch.tasks.lidar.kitti._score import scored

_CLASSES = ("Car", "Pedestrian", "Cyclist")


def score_results(
    folder: str | os.PathLike[str],
    results: str | os.PathLike[str],
    split: str | os.PathLike[str] | Sequence[str] | None = None,
) -> dict[str, Any]:
    """Score a folder of KITTI result files against a KITTI folder's labels. `split` is as for `read_frames`."""
    frames, files = read_frames(folder, split), files_in(Path(results), ".txt")
    if missing := [frame.name for frame in frames if frame.name not in files]:
        raise ValueError(
            f"{results} has no file for {len(missing):,} of the {len(frames):,} frames, such as {missing[0]}.txt. Give "
            "a frame with no boxes an empty file, or list the frames to score with --split."
        )
    if split is None and (unknown := sorted(files.keys() - {frame.name for frame in frames})):
        raise ValueError(f"{files[unknown[0]]} has no label file. Remove it, or list the frames with --split.")
    return scored(labels_of(frames), [read_objects(files[frame.name], scored=True) for frame in frames], _CLASSES)


def check_result_folder(out: Path, frames: Sequence[Frame]) -> None:
    inputs = {path.parent for frame in frames for path in (frame.label_2, frame.calib) if path}
    if out.exists() and any(out.samefile(folder) for folder in inputs):
        raise ValueError(f"{out} holds the frames' own files, which the results would replace. Name a new folder.")
    out.mkdir(parents=True, exist_ok=True)


def write_objects(out: Path, frames: Sequence[Frame], objects: Sequence[Objects]) -> None:
    for frame, found in zip(frames, objects, strict=True):
        lines = (
            f"{one_word(name)} -1 -1 {' '.join(f'{value:.4f}' for value in row[2:SCORE])} {row[SCORE]:.6f}\n"
            for name, row in zip(found.names, found.values, strict=True)
        )
        write_whole(out / f"{frame.name}.txt", "".join(lines).encode())
