"""`evenbatch lidar`. Each command imports the task itself, as that takes seconds and may not be installed."""

import logging
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from evenbatch._support.outputs import guard_file, is_our_page
from evenbatch.cli import _options as options
from evenbatch.cli._common import is_first_rank, printable, report
from evenbatch.cli._show import progress
from evenbatch.cli._train import TrainingFlags, budget_flag, with_training_flags
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="3D boxes in LiDAR scans, with PointPillars and CenterPoint.", no_args_is_help=True)


class _LabelZ(StrEnum):
    bottom = "bottom"
    centre = "centre"
    american = "center"


def _factor(text: str) -> float:
    """A number, or one number over another."""
    over, _, under = str(text).partition("/")
    try:
        return float(over) / float(under or 1)
    except (ValueError, ZeroDivisionError):
        raise typer.BadParameter(f"{text} is not a number, or a ratio such as 1/255.") from None


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise typer.BadParameter(f"{text} is not a list of numbers, such as 0,-20,-3,40,20,1.") from None


_MODEL = typer.Option(metavar="M", help="An mmdet3d checkpoint, an exported .onnx file or a finished run.")
_Folder = Annotated[
    Path, typer.Argument(metavar="FOLDER", help="It holds points and labels, or KITTI's velodyne, label_2 and calib.")
]
_Config = Annotated[
    Path | None,
    typer.Option(metavar="C", help="An mmdet3d config: .py, JSON or YAML. A run and an exported file bring their own."),
]
_Split = Annotated[Path | None, typer.Option(metavar="FILE", help="Use only the frames that this lists.")]
_Budget = Annotated[float, typer.Option(metavar="B", help="Pillars in a batch.")]
_VIEW = "--camera-view/--whole-scans"
_View = Annotated[
    bool | None,
    typer.Option(_VIEW, help="Cut a KITTI folder's scans to the camera's view. By default, if the config's are cut."),
]
_Intensity = Annotated[
    float | None,
    typer.Option(
        metavar="X", parser=_factor, help="Multiply the scans' intensities, such as by 1/255. A run keeps it."
    ),
]
_Length = Annotated[
    float | None,
    typer.Option(metavar="X", parser=_factor, help="Multiply the scans' x, y and z, to give metres. A run keeps it."),
]
_ZShift = Annotated[
    float | None,
    typer.Option(
        metavar="M", help="Add this to the scans' z, to put the ground where the model expects it. A run keeps it."
    ),
]
_MaxPillars = Annotated[
    int | None, typer.Option(metavar="N", help="Drop a scan's pillars past this many. By default all are used.")
]
_Z = Annotated[
    _LabelZ | None,
    typer.Option(case_sensitive=False, help="Where a box's z is, in labels and result files. By default, its bottom."),
]
_Pictures = Annotated[bool, typer.Option(help="Score a KITTI folder by its rules, if its labels have 2D boxes.")]


@app.command()
def detect(
    scan: Annotated[Path, typer.Argument(metavar="SCAN", help="A .bin, .npy, .pcd or .ply file, or a folder.")],
    model: Annotated[Path, _MODEL],
    config: _Config = None,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Also draw the scan and its boxes.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="For a folder's result files.")] = None,
    split: _Split = None,
    camera_view: _View = None,
    intensity_scale: _Intensity = None,
    length_scale: _Length = None,
    z_shift: _ZShift = None,
    label_z: _Z = None,
    max_pillars: _MaxPillars = None,
    budget: _Budget = defaults.PILLARS,
    device: options.DeviceOption = "auto",
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Print the boxes in a scan, or in each scan of a folder."""
    from evenbatch.tasks import lidar
    from evenbatch.tasks.lidar._internal import detect_frames, page

    if scan.is_dir() and html is not None:
        raise ValueError(f"--html draws one scan, and {scan} is a folder. Name a scan in it, or leave --html out.")
    if not scan.is_dir() and (out or split or camera_view):
        raise ValueError(f"--out, --split and --camera-view are for a folder, not {scan}. Leave them out.")
    if out is None and label_z in (_LabelZ.centre, _LabelZ.american):
        raise ValueError("--label-z is for the files in --out. A printed box's z is its bottom. Leave it out.")
    loaded = lidar.load(model, config, max_pillars=max_pillars, **_units(intensity_scale, length_scale, z_shift))
    if scan.is_dir():
        frames = lidar.read_frames(scan, split, label_z=label_z)
        results, dropped, count = detect_frames(frames, loaded, out, camera_view, budget, device, overwrite)
        summary = {"frames": len(frames), "detections": count, "out": out and str(out)}
        if as_json:
            scans = dict(zip((frame.name for frame in frames), map(_plain, results, dropped), strict=True))
            return report(summary | {"scans": scans}, as_json)
        tables = (f"{printable(frame.name)}\n{_boxes(found)}" for frame, found in zip(frames, results, strict=True))
        return report(summary, as_json, None if out else "\n\n".join(tables))
    inputs = (scan, *loaded._files, *loaded.config._files)
    drawing = html and guard_file(
        html, "lidar detect", inputs=inputs, overwrite=overwrite, is_earlier_output=is_our_page
    )
    points = lidar.read_scan(scan, loaded.config)
    found = lidar.detect(points, loaded, device=device)
    if drawing and is_first_rank():
        drawing.write(page(printable(scan.name), points, found, loaded.config).encode())
    report(_plain(found, points.dropped), as_json, _boxes(found))


@app.command()
def export(
    model: Annotated[Path, _MODEL],
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    config: _Config = None,
    opset: Annotated[int, typer.Option(metavar="N", help="ONNX's opset, from 11 to 22.")] = 17,
    dense: Annotated[bool, typer.Option("--dense", help="Write plain convolutions, for TensorRT or a GPU.")] = False,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Write an ONNX file, after checking it against PyTorch."""
    from evenbatch.tasks import lidar

    with progress("Exporting and checking."):
        difference = lidar.export(lidar.load(model, config), out, opset=opset, dense=dense, overwrite=overwrite)
    text = f"Wrote {out} at opset {opset}. It is within {difference:.1g} of PyTorch."
    report({"out": str(out), "opset": opset, "difference": difference}, as_json, text)


@app.command()
@with_training_flags
def train(
    flags: TrainingFlags,
    folder: _Folder,
    config: _Config = None,
    model: Annotated[Path | None, typer.Option(metavar="M", help="A checkpoint or a run to start from.")] = None,
    point_range: Annotated[
        Any,
        typer.Option(
            "--range",
            metavar="X,Y,Z,X,Y,Z",
            parser=_numbers,
            help="The least x, y and z that the model sees, then the greatest, in metres. Both of z may be left out.",
        ),
    ] = None,
    from_labels: Annotated[
        bool | None,
        typer.Option(
            "--from-labels/--from-config",
            help="Where the classes, anchors and grid come from. By default the labels, if there is no config.",
        ),
    ] = None,
    split: _Split = None,
    budget: Annotated[Any, budget_flag("Pillars in a batch.", whole=False)] = defaults.PILLARS,
    max_samples: options.MaxSamplesOption = defaults.SCANS,
    oversize: options.OversizeOption = options.Oversize.error,
    lr: options.LrOption = 3e-3,
    validation: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Held-out data: another folder, or a list of FOLDER's frames.")
    ] = None,
    camera_view: Annotated[bool, typer.Option(_VIEW, help="Cut a KITTI folder's scans to the camera's view.")] = True,
    augment: Annotated[bool, typer.Option(help="Paste objects, and flip, turn and scale the scans.")] = True,
    without: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Leave a step of the config's training pipeline out.")
    ] = None,
    freeze_norm: Annotated[
        bool | None,
        typer.Option(
            "--freeze-norm/--update-norm", help="Keep batch norm's statistics. By default a trained model's are kept."
        ),
    ] = None,
    intensity_scale: _Intensity = None,
    length_scale: _Length = None,
    z_shift: _ZShift = None,
    label_z: _Z = None,
    pictures: _Pictures = True,
) -> None:
    """Train from --model, from the config's load_from, or from scratch. It needs no config."""
    from evenbatch.tasks.lidar._internal import load_to_train  # isort: skip - first, so that an error names this extra
    from evenbatch import training
    from evenbatch.tasks import lidar
    from evenbatch.training._internal import stored_identity

    settings = flags.settings(budget=budget, lr=lr, oversize=oversize.value)
    read, others, held_out = partial(lidar.read_frames, label_z=label_z), [], None
    frames = read(folder, split)
    if validation is not None:
        others = read(validation) if validation.is_dir() else read(folder, validation)
    trained = sorted(set(frames) - set(others), key=lambda frame: frame.name)
    if split is None and validation is not None and not validation.is_dir():
        frames = trained
    loaded = load_to_train(
        model,
        config,
        flags.out,
        trained,
        from_labels=from_labels,
        point_range=point_range,
        seed=flags.seed,
        units=_units(intensity_scale, length_scale, z_shift),
    )
    if freeze_norm is None and (identity := stored_identity(flags.out)):  # a run goes on as it began
        freeze_norm = identity.get("freeze_norm", False)
    with progress("Counting the pillars."):
        task = lidar.PillarTask(
            frames, loaded, camera_view=camera_view, augment=augment, without=without or (), freeze_norm=freeze_norm
        )
        if others:
            cut = camera_view and others[0]._kitti
            held_out = lidar.DetectionTask(others, loaded, camera_view=cut, pictures=pictures)
    report(asdict(training.fit(task, settings, validation=held_out)), flags.as_json)


@app.command()
def evaluate(
    folder: _Folder,
    results: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Result files to score.")] = None,
    model: Annotated[Path | None, _MODEL] = None,
    config: _Config = None,
    split: _Split = None,
    camera_view: _View = None,
    intensity_scale: _Intensity = None,
    length_scale: _Length = None,
    z_shift: _ZShift = None,
    label_z: _Z = None,
    pictures: _Pictures = True,
    max_pillars: _MaxPillars = None,
    budget: _Budget = defaults.PILLARS,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Give AP40, from 0 to 100, for result files or for a model."""
    from evenbatch.tasks import lidar
    from evenbatch.tasks.lidar._internal import score_model

    units = _units(intensity_scale, length_scale, z_shift)
    if results and not (model or config or units or max_pillars) and camera_view is None:
        result = lidar.score_results(folder, results, split, pictures=pictures, label_z=label_z)
    elif results is None and model is not None:
        frames = lidar.read_frames(folder, split, label_z=label_z)
        loaded = lidar.load(model, config, max_pillars=max_pillars, **units)
        if unfollowed := [name for name in loaded.config._unfollowed if name.startswith("test_")]:
            logging.getLogger("evenbatch").info("These settings are not followed: %s.", ", ".join(unfollowed))
        result = score_model(frames, loaded, camera_view, pictures, budget, device)
    else:
        raise ValueError("Pass either --results, or --model with its options.")
    report(result, as_json, _scores(result) + _out_of_range(result))


def _units(intensity_scale: float | None, length_scale: float | None, z_shift: float | None) -> dict[str, Any]:
    """Those that were given, as `load`'s arguments."""
    units = {"intensity_scale": intensity_scale, "length_scale": length_scale, "z_shift": z_shift}
    return {name: value for name, value in units.items() if value is not None}


def _plain(found: Any, dropped: int) -> dict[str, Any]:
    return {**asdict(found), "scores": found.scores.tolist(), "boxes": found.boxes.tolist(), "dropped": dropped}


def _boxes(found: Any) -> str:
    rows = [[label, score, *box] for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True)]
    heading = ["label", "score", "x", "y", "z", "length", "width", "height", "yaw", "vx", "vy"]
    return _table(heading[: len(rows[0])], rows) if rows else "No boxes."


def _scores(result: dict[str, Any]) -> str:
    title, table = f"AP40, {result['frames']:,} frames", result["ap40"]
    if "labels" not in result:
        rows = [[f"{name} {view}", *ap.values()] for name, views in table.items() for view, ap in views.items()]
        return _table([title, "easy", "moderate", "hard"], rows)
    rows = [
        [name, result["labels"][name], *ap.values(), *result["ap40_loose"][name].values()] for name, ap in table.items()
    ]
    return _table([title, "labels", "bev", "3d", "loose bev", "loose 3d"], rows)


def _out_of_range(result: dict[str, Any]) -> str:
    counts = [f"{count:,} {printable(name)}" for name, count in result.get("out_of_range", {}).items() if count]
    return f"\nLabels outside the model's range, which it cannot find: {', '.join(counts)}." if counts else ""


def _table(heading: list[str], rows: list[list[Any]]) -> str:
    lines = [heading, *([printable(name), *map(_cell, values)] for name, *values in rows)]
    width, column = max(len(line[0]) for line in lines), max(9, *(len(title) + 1 for title in heading[1:]))
    return "\n".join(name.ljust(width) + "".join(cell.rjust(column) for cell in cells) for name, *cells in lines)


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
