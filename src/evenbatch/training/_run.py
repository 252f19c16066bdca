"""A run's folder, which docs/formats.md specifies. Every rank reads it, and only the first writes.

The checkpoint is one file, replaced by a rename, so a run that is killed at any moment holds a whole one. It records
how long `metrics.jsonl` was, and a resume cuts off what came later.
"""

import json
import os
import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from evenbatch._support.files import DRAFT, unwritable, whole_file, write_whole
from evenbatch.distributed._internal import gathered, rank_and_ranks, together

FORMAT = 1
SETTINGS, CHECKPOINT, METRICS, _LOCK = "settings.json", "checkpoint.pt", "metrics.jsonl", ".lock"


class Run(ExitStack):
    """With no `folder`, nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self.folder = folder

    def open(self, identity: Mapping[str, Any]) -> dict[str, Any] | None:
        """Claim the folder, and return its checkpoint if it has one. Nothing in it changes yet."""
        self._write(lambda folder: self._claim(folder, identity))
        if (folder := self.folder) is None:
            return None
        saved = together(lambda: _checkpoint(folder / CHECKPOINT))
        if len(set(gathered(saved and saved["result"]["steps"]))) > 1:
            raise ValueError(f"The ranks see different checkpoints in {folder}. Put it where all machines share it.")
        return saved

    def begin(self, identity: Mapping[str, Any], settings: Mapping[str, Any], saved: Mapping[str, Any] | None) -> None:
        def write(folder: Path) -> None:
            for draft in folder.glob(f".*{DRAFT}"):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
            described = {"format": FORMAT, "identity": identity, "settings": settings}
            write_whole(folder / SETTINGS, json.dumps(described, indent=2, default=str).encode())
            with (folder / METRICS).open("ab") as metrics:
                metrics.truncate(min(metrics.tell(), saved["metrics_bytes"] if saved else 0))

        self._write(write)

    def log(self, line: Mapping[str, Any]) -> None:
        def write(folder: Path) -> None:
            with (folder / METRICS).open("a", encoding="utf-8") as metrics:
                metrics.write(json.dumps(line) + "\n")

        self._write(write)

    def save(self, state: Mapping[str, Any]) -> None:
        def write(folder: Path) -> None:
            _to_disk(folder / METRICS)
            whole = {"format": FORMAT, "metrics_bytes": (folder / METRICS).stat().st_size, **state}
            with whole_file(folder / CHECKPOINT) as out, _plain_errors():
                torch.save(whole, out)
                out.flush()
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(out.name):
                    raise ValueError(f"A checkpoint cannot hold {unsafe[0]}, as loading it would run code. Remove it.")

        self._write(write)

    def export(self, export: Callable[[Path], None]) -> None:
        def write(folder: Path) -> None:
            draft = folder / f".model{DRAFT}"
            draft.mkdir()
            try:
                export(draft)
                for made in sorted(draft.iterdir(), key=lambda made: made.name == "config.json"):  # it marks a model
                    if made.is_file():
                        shutil.copymode(folder / SETTINGS, made)  # safetensors writes for the owner alone
                        _to_disk(made)
                    shutil.rmtree(folder / made.name, ignore_errors=True)
                    made.replace(folder / made.name)
            finally:
                shutil.rmtree(draft)

        self._write(write)

    def _write(self, write: Callable[[Path], None]) -> None:
        def on_first_rank() -> None:
            if self.folder is not None and rank_and_ranks()[0] == 0:
                try:
                    write(self.folder)
                except (OSError, SafetensorError) as error:
                    raise unwritable(self.folder, error) from None

        together(on_first_rank)

    def _claim(self, folder: Path, identity: Mapping[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / SETTINGS).exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise ValueError(f"{folder} holds other files, and is not a run. Name a new folder.")
        try:
            self.enter_context(FileLock(folder / _LOCK, timeout=3))
        except Timeout:
            raise ValueError(f"{folder} is in use by another training. Stop that one, or name a new folder.") from None
        if (folder / SETTINGS).exists():
            stored = _stored_identity(folder)
            for name, value in json.loads(json.dumps(identity)).items():
                if stored.get(name, value) != value:
                    raise ValueError(
                        f"{folder} is a run with other {name} ({stored[name]} there, {value} here), and was left as it "
                        "is. Name a new folder, or run the command that made it."
                    )


def _stored_identity(folder: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads((folder / SETTINGS).read_bytes())
        _check_format(folder, stored["format"])
        return dict(stored["identity"])
    except (json.JSONDecodeError, KeyError, TypeError):
        raise ValueError(f"{folder / SETTINGS} is not a run's. Name a new folder.") from None


def _checkpoint(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        _check_format(path, saved["format"])
    except (RuntimeError, pickle.UnpicklingError, EOFError, LookupError, TypeError, OSError):
        raise ValueError(
            f"{path} is damaged, or is not a checkpoint. Restore it, or delete it to start over."
        ) from None
    return saved


def _check_format(path: Path, number: object) -> None:
    if number != FORMAT:
        raise ValueError(f"{path} has format {number!r}, and this release reads {FORMAT}. Upgrade evenbatch.")


def _to_disk(path: Path) -> None:
    with path.open("ab") as written:
        os.fsync(written.fileno())


@contextmanager
def _plain_errors() -> Iterator[None]:
    """When a write fails, `torch.save` fails again on closing, which hides the cause."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
