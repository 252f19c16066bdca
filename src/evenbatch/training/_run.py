"""A run's folder, which docs/formats.md specifies.

A checkpoint gets its name by a rename, so a run that is killed at any moment holds a whole one. The one before it is
kept too. Each records how long `metrics.jsonl` was, and a resume cuts off what came later.
"""

import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from evenbatch._support.files import DRAFT, check_not_read_only, draft_of, keep_permissions, remove, unwritable
from evenbatch._support.outputs import file_checksum
from evenbatch.distributed._internal import gathered, raise_on_all_ranks, rank_and_ranks
from evenbatch.training._checkpoint import Checkpoint, verified, write_checkpoint
from evenbatch.training._record import SETTINGS, Record, read_record
from evenbatch.training._settings import Settings
from evenbatch.training._trackers import Trackers

METRICS, _CHECKPOINTS, _LOCK = "metrics.jsonl", "checkpoints", ".lock"
_CHECKPOINT_1 = "checkpoint.pt"  # the only one of a run of format 1
MARKS = ("config.json", "adapter_config.json")  # of a finished model, so they are put in place last
_SECONDS_TO_APPEAR = 15  # that a network file system is given to show another machine's new file
_log = logging.getLogger("evenbatch")


class Run(ExitStack):
    """Every rank calls each method. With no `settings.out`, nothing is kept."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.folder, self._first = None if settings.out is None else Path(settings.out), rank_and_ranks()[0] == 0
        self._trackers = self.enter_context(Trackers(settings.track, self.folder))
        self._latest: Path | None = None  # the newest checkpoint that is known to be whole
        self._failure: ValueError | None = None
        self._record = Record({}, {})

    def stored(self) -> Record | None:
        """The record of the run in the folder, if that has saved anything. Nothing is written."""
        return gathered(raise_on_all_ranks(lambda: _begun(self.folder) if self.folder and self._first else None))[0]

    def open(self, stored: Record | None) -> Checkpoint | None:
        """Claim the folder, and return its newest checkpoint that is whole, if any. Nothing in it changes yet."""
        self._write(lambda folder: self._claim(folder, stored))
        if (folder := self.folder) is None:
            return None
        self._check_shared(folder)
        paths = raise_on_all_ranks(lambda: _checkpoints(folder))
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

    def begin(self, record: Record, saved: Checkpoint | None, is_finished: bool, on_cpu: bool) -> None:
        """A resumed run's record is written with its next checkpoint or model, as it is not true of the last."""
        self._record = record

        def write(folder: Path) -> None:
            for name in (SETTINGS, METRICS, *record.model_files):
                check_not_read_only(folder / name)
            _check_model_is_ours(folder, record, is_finished)
            for draft in folder.glob(f".*{DRAFT}"):
                remove(draft)
            if saved is None:
                record.write(folder)
            with (folder / METRICS).open("ab") as metrics:
                metrics.truncate(min(metrics.tell(), saved.state["metrics_bytes"] if saved else 0))

        self._write(write)
        raise_on_all_ranks(lambda: self._trackers.start(on_cpu) if self._first else None)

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
        """Call it inside `raise_on_all_ranks`."""
        if self._failure is not None:
            raise self._failure

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        raise_on_all_ranks(self.check)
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
                    remove(unwanted)
            self._record.write(folder)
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

    def has_model(self, step: int) -> bool:
        """Whether the folder holds all the files of that step's model."""
        folder, record = self.folder, self._record
        if folder is None or record.model_step != step:
            return False
        return gathered(all((folder / name).exists() for name in record.model_files))[0]

    def export(self, step: int, export: Callable[[Path], None]) -> None:
        def write(folder: Path) -> None:
            draft = folder / f".model{DRAFT}"
            draft.mkdir()
            try:
                with redirect_stdout(sys.stderr):  # transformers imports DeepSpeed here, which greets on it
                    export(draft)
                self._publish_model(folder, draft, step)
            finally:
                shutil.rmtree(draft)

        self._write(write)
        self._record = gathered(self._record)[0]

    def _publish_model(self, folder: Path, draft: Path, step: int) -> None:
        """A model has several files, so the record says that there is none until all are in place."""
        names = sorted((entry.name for entry in draft.iterdir()), key=lambda name: (name in MARKS, name))
        checksums = {}
        for file in filter(Path.is_file, draft.rglob("*")):
            checksums[file.relative_to(draft).as_posix()] = file_checksum(file)
            earlier = folder / file.relative_to(draft)
            _to_disk(file)
            keep_permissions(earlier if earlier.exists() else folder / SETTINGS, file)  # safetensors' mode is 0600
        outdated = [name for name in self._record.model_files if name not in names]
        replace(self._record, model_files=[*names, *outdated], model_step=None, model_checksums={}).write(folder)
        for entry in folder.iterdir():
            if entry.name in outdated or (entry.name in names and entry.is_dir()):
                remove(entry)
        for name in names:
            (draft / name).replace(folder / name)
        self._record = replace(self._record, model_files=names, model_step=step, model_checksums=checksums)
        self._record.write(folder)

    def _write(self, write: Callable[[Path], None]) -> None:
        def on_first_rank() -> None:
            if self.folder is not None and self._first:
                with self._writing():
                    write(self.folder)

        raise_on_all_ranks(on_first_rank)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise unwritable(self.folder or Path(), error) from None

    def _claim(self, folder: Path, stored: Record | None) -> None:
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file, and a run is a folder. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / SETTINGS).exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise ValueError(f"{folder} holds other files, and is not a run. Name a new folder.")
        in_use = ValueError(f"{folder} is in use by another training. Stop that one, or name a new folder.")
        try:
            self.enter_context(FileLock(folder / _LOCK, timeout=3))
        except Timeout:
            raise in_use from None
        if _begun(folder) != stored:
            raise in_use

    def _check_shared(self, folder: Path) -> None:
        """Each rank writes and reads its part of a checkpoint, so all must see a file that the first has just made."""
        if rank_and_ranks()[1] == 1:
            return
        probe = folder / gathered(draft_of(folder).name)[0]
        self._write(lambda _: probe.touch())
        seen = gathered(_appears(probe))
        self._write(lambda _: probe.unlink())
        if not all(seen):
            raise ValueError(
                f"Rank {seen.index(False)} does not see the folder {folder} that rank 0 does. Name a folder that all "
                "the machines share, such as one on NFS."
            )


def is_unfinished(folder: Path) -> bool:
    """Whether it is a run whose model is missing, half replaced, or older than its training."""
    if not (folder / SETTINGS).exists():
        return False
    if not any((folder / mark).exists() for mark in MARKS):
        return True
    try:
        record = read_record(folder)
    except ValueError:  # a model's folder may have a settings.json of its own
        return False
    if record is None or not record.model_files:
        return False
    if record.model_step is None:
        return True
    return not record.settings["keep_best"] and max(_numbered_checkpoints(folder), default=0) > record.model_step


def _begun(folder: Path) -> Record | None:
    """A run that never saved anything has nothing to lose, so it counts as none."""
    record = read_record(folder)
    if record is None or _checkpoints(folder):
        return record
    if record.model_files or any((folder / name).exists() for name in (*MARKS, "model.safetensors")):
        raise ValueError(
            f"{folder} holds a model, and no checkpoint to go on from. Name a new folder. To train further, start that "
            "run from this one's model."
        )
    return None


def _check_model_is_ours(folder: Path, record: Record, is_finished: bool) -> None:
    """More training would replace a file that the user has changed. Other weights would not have the run's figures."""
    will_export = not is_finished or not all((folder / name).exists() for name in record.model_files)
    for name, checksum in record.model_checksums.items():
        matters = will_export or name.endswith(".safetensors")
        if matters and (folder / name).is_file() and file_checksum(folder / name) != checksum:
            raise ValueError(
                f"{folder / name} has changed since the run wrote it, and was left as it is. Move it out of the run, "
                "which will then write its own again. Or start a new run, from this one's model."
            )


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        for folder in reversed(path.absolute().parents):
            with suppress(OSError):
                os.scandir(folder).close()  # NFS remembers that a name was missing, until its folder is opened
    return True


def _checkpoints(folder: Path) -> list[Path]:
    """The newest is first."""
    steps = _numbered_checkpoints(folder)
    return [*(steps[step] for step in sorted(steps, reverse=True)), *folder.glob(_CHECKPOINT_1)]


def _numbered_checkpoints(folder: Path) -> dict[int, Path]:
    return {int(path.name[5:]): path for path in folder.glob(f"{_CHECKPOINTS}/step-*") if path.name[5:].isdecimal()}


def _to_disk(path: Path) -> None:
    with path.open("ab") as written:
        os.fsync(written.fileno())
