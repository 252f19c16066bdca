"""A run's folder, which docs/formats.md specifies.

A checkpoint gets its name by a rename, so a run that is killed at any moment holds a whole one. The one before it is
kept too. Each records how long `metrics.jsonl` was, and a resume cuts off what came later.
"""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from evenbatch._support.files import DRAFT, unwritable, write_whole
from evenbatch.distributed._internal import gathered, rank_and_ranks, together
from evenbatch.training._checkpoint import FORMAT, Checkpoint, check_format, verified, write_checkpoint
from evenbatch.training._settings import Settings
from evenbatch.training._trackers import Trackers

SETTINGS, METRICS, _CHECKPOINTS, _LOCK = "settings.json", "metrics.jsonl", "checkpoints", ".lock"
_CHECKPOINT_1 = "checkpoint.pt"  # the only one of a run of format 1
MARKS = ("config.json", "adapter_config.json")  # of a finished model, so they are put in place last
_log = logging.getLogger("evenbatch")


class Run(ExitStack):
    """Every rank calls each method. With no `settings.out`, nothing is kept."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.folder, self._first = None if settings.out is None else Path(settings.out), rank_and_ranks()[0] == 0
        self._trackers = self.enter_context(Trackers(settings.track, self.folder))
        self._latest: Path | None = None  # the newest checkpoint that is known to be whole
        self._failure: ValueError | None = None

    def open(self, identity: Mapping[str, Any]) -> Checkpoint | None:
        """Claim the folder, and return its newest checkpoint that is whole, if any. Nothing in it changes yet."""
        self._write(lambda folder: self._claim(folder, identity))
        if (folder := self.folder) is None:
            return None
        paths = together(lambda: _checkpoints(folder))
        if len(set(gathered(tuple(path.name for path in paths)))) > 1:
            raise ValueError(f"The ranks see different checkpoints in {folder}. Put it where all machines share it.")
        for path in paths:
            if saved := verified(path):
                if path != paths[0]:
                    _log.warning("%s is damaged. Falling back on %s.", paths[0], path)
                self._latest = path
                return saved
        if paths:
            raise ValueError(
                f"{paths[0]} is damaged, and no whole checkpoint is before it. Restore it, or name a new folder."
            )
        return None

    def begin(self, described: Mapping[str, Any], saved: Checkpoint | None, on_cpu: bool) -> None:
        def write(folder: Path) -> None:
            for draft in folder.glob(f".*{DRAFT}"):
                _remove(draft)
            write_whole(folder / SETTINGS, json.dumps({"format": FORMAT, **described}, indent=2, default=str).encode())
            with (folder / METRICS).open("ab") as metrics:
                metrics.truncate(min(metrics.tell(), saved.state["metrics_bytes"] if saved else 0))

        self._write(write)
        together(lambda: self._trackers.start(on_cpu) if self._first else None)

    def log(self, line: Mapping[str, Any]) -> None:
        """The ranks do not meet here, so a failure waits for `check`."""
        try:
            with self._writing():
                if self.folder is not None and self._first:
                    with (self.folder / METRICS).open("a", encoding="utf-8") as metrics:
                        metrics.write(json.dumps(line) + "\n")
                self._trackers.log(line)
        except ValueError as error:
            self._failure = error

    def check(self) -> None:
        """Call it inside `together`."""
        if self._failure is not None:
            raise self._failure

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        together(self.check)
        if self.folder is None:
            return
        draft, path = self.folder / f".checkpoint{DRAFT}", self.folder / _CHECKPOINTS / f"step-{step}"

        def prepare(folder: Path) -> None:
            _to_disk(folder / METRICS)
            draft.mkdir()

        def publish(folder: Path) -> None:
            path.parent.mkdir(exist_ok=True)
            for other in _checkpoints(folder):  # any after the latest whole one is damaged
                if other != self._latest:
                    other.replace(unwanted := folder / f".unwanted{DRAFT}")
                    _remove(unwanted)
            draft.replace(path)

        try:
            self._write(prepare)
            length = (self.folder / METRICS).stat().st_size if self._first else 0
            write_checkpoint(draft, {"metrics_bytes": length, **state})
            self._write(publish)
        finally:
            if self._first:
                shutil.rmtree(draft, ignore_errors=True)
        self._latest = path

    def export(self, export: Callable[[Path], None]) -> None:
        def write(folder: Path) -> None:
            draft = folder / f".model{DRAFT}"
            draft.mkdir()
            try:
                export(draft)
                for made in sorted(draft.iterdir(), key=lambda made: made.name in MARKS):
                    for file in filter(Path.is_file, [made, *made.rglob("*")]):
                        shutil.copymode(folder / SETTINGS, file)  # safetensors writes for the owner alone
                        _to_disk(file)
                    shutil.rmtree(folder / made.name, ignore_errors=True)
                    made.replace(folder / made.name)
            finally:
                shutil.rmtree(draft)

        self._write(write)

    def _write(self, write: Callable[[Path], None]) -> None:
        def on_first_rank() -> None:
            if self.folder is not None and self._first:
                with self._writing():
                    write(self.folder)

        together(on_first_rank)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise unwritable(self.folder or Path(), error) from None

    def _claim(self, folder: Path, identity: Mapping[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / SETTINGS).exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise ValueError(f"{folder} holds other files, and is not a run. Name a new folder.")
        try:
            self.enter_context(FileLock(folder / _LOCK, timeout=3))
        except Timeout:
            raise ValueError(f"{folder} is in use by another training. Stop that one, or name a new folder.") from None
        if (stored := stored_identity(folder)) is not None:
            for name, value in json.loads(json.dumps(identity)).items():
                if stored.get(name, value) != value:
                    raise ValueError(
                        f"{folder} is a run with other {name} ({stored[name]} there, {value} here), and was left as it "
                        "is. Name a new folder, or run the command that made it."
                    )


def stored_identity(folder: Path) -> dict[str, Any] | None:
    """None for a folder that is no run yet."""
    if not (folder / SETTINGS).exists():
        return None
    try:
        stored: dict[str, Any] = json.loads((folder / SETTINGS).read_bytes())
        check_format(folder, stored["format"])
        return dict(stored["identity"])
    except (json.JSONDecodeError, KeyError, TypeError):
        raise ValueError(f"{folder / SETTINGS} is not a run's. Name a new folder.") from None


def _checkpoints(folder: Path) -> list[Path]:
    """The newest is first."""
    steps = {int(path.name[5:]): path for path in folder.glob(f"{_CHECKPOINTS}/step-*") if path.name[5:].isdecimal()}
    return [*(steps[step] for step in sorted(steps, reverse=True)), *folder.glob(_CHECKPOINT_1)]


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _to_disk(path: Path) -> None:
    with path.open("ab") as written:
        os.fsync(written.fileno())
