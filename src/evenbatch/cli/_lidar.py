"""`evenbatch lidar`. Each command imports the task itself, as that takes seconds and may not be installed."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from evenbatch._support.files import write_whole
from evenbatch.cli import _options as options
from evenbatch.cli._common import is_first_rank, printable, report, settings_of
from evenbatch.cli._show import progress
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="3D boxes in LiDAR scans, with PointPillars.", no_args_is_help=True)

_MODEL = typer.Option(metavar="M", help="An mmdet3d checkpoint, an exported .onnx file or a finished run.")
_Folder = Annotated[Path, typer.Argument(metavar="FOLDER", help="A KITTI folder: label_2, velodyne and calib.")]
_Config = Annotated[
    Path | None,
    typer.Option(metavar="C", help="An mmdet3d config: .py, JSON or YAML. A run and an exported file bring their own."),
]
_Split = Annotated[Path | None, typer.Option(metavar="FILE", help="Use only the frames that this lists.")]
_Budget = Annotated[float, typer.Option(metavar="B", help="Pillars in a batch.")]
_VIEW = "--camera-view/--whole-scans"
_View = Annotated[
    bool | None,
    typer.Option(_VIEW, help="Cut a folder's scans to the camera's view. By default, if the config's are cut."),
]


@app.command()
def detect(
    scan: Annotated[Path, typer.Argument(metavar="SCAN", help="A .bin or .npy file, or a KITTI folder.")],
    model: Annotated[Path, _MODEL],
    config: _Config = None,
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Also draw the scan and its boxes.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="For a KITTI folder's result files.")] = None,
    split: _Split = None,
    camera_view: _View = None,
    budget: _Budget = defaults.PILLARS,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Print the boxes in a scan, or write KITTI result files for a folder."""
    from evenbatch.tasks import lidar
    from evenbatch.tasks.lidar._internal import page

    if scan.is_dir():
        if out is None or html is not None:
            raise ValueError(f"{scan} is a folder. Name a folder for its results with --out, and leave --html out.")
        frames, loaded = lidar.read_frames(scan, split), lidar.load(model, config)
        boxes = lidar.write_results(frames, loaded, out, camera_view=camera_view, budget=budget, device=device)
        return report({"frames": len(frames), "detections": boxes, "out": str(out)}, as_json)
    if out or split or camera_view:
        raise ValueError(f"--out, --split and --camera-view are for a KITTI folder, not {scan}. Leave them out.")
    loaded = lidar.load(model, config)
    points = lidar.read_scan(scan, loaded.config)
    found = lidar.detect(points, loaded, device=device)
    if html is not None and is_first_rank():
        write_whole(html, page(printable(scan.name), points, found, loaded.config).encode())
    result = {
        **asdict(found),
        "scores": found.scores.tolist(),
        "boxes": found.boxes.tolist(),
        "dropped": points.dropped,
    }
    rows = [[label, score, *box] for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True)]
    heading = ["label", "score", "x", "y", "z", "length", "width", "height", "yaw"]
    report(result, as_json, _table(heading, rows) if rows else "No boxes.")


@app.command()
def export(
    model: Annotated[Path, _MODEL],
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    config: _Config = None,
    opset: Annotated[int, typer.Option(metavar="N", help="ONNX's opset, from 11 to 22.")] = 17,
    as_json: options.JsonOption = False,
) -> None:
    """Write an ONNX file, after checking it against PyTorch."""
    from evenbatch.tasks import lidar

    with progress("Exporting and checking."):
        difference = lidar.export(lidar.load(model, config), out, opset=opset)
    text = f"Wrote {out} at opset {opset}. It is within {difference:.1g} of PyTorch."
    report({"out": str(out), "opset": opset, "difference": difference}, as_json, text)


@app.command()
def train(
    command: typer.Context,
    folder: _Folder,
    out: options.RunOption,
    config: _Config = None,
    model: Annotated[Path | None, typer.Option(metavar="M", help="A checkpoint or a run to start from.")] = None,
    split: _Split = None,
    budget: _Budget = defaults.PILLARS,
    max_samples: options.MaxSamplesOption = defaults.SCANS,
    accumulate: options.AccumulateOption = 1,
    oversize: options.OversizeOption = options.Oversize.error,
    epochs: options.EpochsOption = None,
    steps: options.StepsOption = None,
    lr: options.LrOption = 3e-3,
    save_every: options.SaveEveryOption = 500,
    validation: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Held-out data: a KITTI folder, or a list of FOLDER's frames.")
    ] = None,
    evaluate_every: options.EvaluateEveryOption = None,
    keep_best: options.KeepBestOption = False,
    track: options.TrackOption = None,
    shard: options.ShardOption = False,
    precision: options.PrecisionOption = options.Precision.auto,
    compile: options.CompileOption = False,
    camera_view: Annotated[bool, typer.Option(_VIEW, help="Cut the scans to the view that KITTI labels.")] = True,
    augment: Annotated[bool, typer.Option(help="Flip, turn and scale the scans.")] = True,
    without: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Leave a step of the config's training pipeline out.")
    ] = None,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Train from scratch, or from --model. With neither that nor --config, it is the built-in model for KITTI."""
    from evenbatch.tasks import lidar  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training

    settings, loaded = settings_of(command.params), lidar.load(model, config, seed=seed)
    frames, held = lidar.read_frames(folder, split), None
    with progress("Counting the pillars."):
        if validation is not None:
            others = lidar.read_frames(validation) if validation.is_dir() else lidar.read_frames(folder, validation)
            held = lidar.DetectionTask(others, loaded, camera_view=camera_view)
            if split is None and not validation.is_dir():
                frames = sorted(set(frames) - set(others), key=lambda frame: frame.name)
        task = lidar.PillarTask(frames, loaded, camera_view=camera_view, augment=augment, without=without or ())
    report(asdict(training.fit(task, settings, validation=held)), as_json)


@app.command()
def evaluate(
    folder: _Folder,
    results: Annotated[Path | None, typer.Option(metavar="FOLDER", help="KITTI result files to score.")] = None,
    model: Annotated[Path | None, _MODEL] = None,
    config: _Config = None,
    split: _Split = None,
    camera_view: _View = None,
    budget: _Budget = defaults.PILLARS,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Give KITTI's AP40, from 0 to 100, for result files or for a model."""
    from evenbatch.tasks import lidar  # isort: skip
    from evenbatch import training

    if results is not None and model is None and config is None and camera_view is None:
        result = lidar.score_results(folder, results, split)
    elif results is None and model is not None:
        task = lidar.DetectionTask(lidar.read_frames(folder, split), lidar.load(model, config), camera_view=camera_view)
        result = training.evaluate(task, budget, max_samples=defaults.SCANS, device=device)
    else:
        raise ValueError("Pass either --results, or --model with its options.")
    rows = [[f"{name} {view}", *ap.values()] for name, views in result["ap40"].items() for view, ap in views.items()]
    report(result, as_json, _table([f"AP40, {result['frames']:,} frames", "easy", "moderate", "hard"], rows))


def _table(heading: list[str], rows: list[list[Any]]) -> str:
    lines = [heading, *([printable(name), *(f"{value:.2f}" for value in values)] for name, *values in rows)]
    width = max(len(line[0]) for line in lines)
    return "\n".join(name.ljust(width) + "".join(cell.rjust(9) for cell in cells) for name, *cells in lines)
