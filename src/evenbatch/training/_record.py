"""A run's `settings.json`, which docs/formats.md specifies: what it trains, how, and which step its model is of."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from evenbatch._support.files import write_whole
from evenbatch.training._checkpoint import FORMAT, check_format

SETTINGS = "settings.json"


@dataclass(frozen=True)
class Record:
    identity: dict[str, Any]
    settings: dict[str, Any]
    changes: list[dict[str, Any]] = field(default_factory=list)  # settings that a resume replaced, and at which step
    held_out: list[int] | None = None  # samples that are not trained on. None if the run began before format 3
    step_size: dict[str, Any] | None = None  # the options that the size of a step was set with
    found_budget: float | None = None  # under `budget="auto"`
    model_files: list[str] = field(default_factory=list)
    model_step: int | None = None  # None while the model's files are being replaced
    model_checksums: dict[str, str] = field(default_factory=dict)  # of each of those files, as the run wrote it

    def write(self, folder: Path) -> None:
        write_whole(folder / SETTINGS, json.dumps({"format": FORMAT, **asdict(self)}, indent=2).encode())


def read_record(folder: Path) -> Record | None:
    """None for a folder that is no run yet."""
    if not (folder / SETTINGS).exists():
        return None
    try:
        stored = json.loads((folder / SETTINGS).read_bytes())
        check_format(folder, stored.pop("format"))
        return Record(**stored | {"identity": dict(stored["identity"]), "settings": dict(stored["settings"])})
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, KeyError, TypeError):
        raise ValueError(f"{folder / SETTINGS} is not a run's. Name a new folder.") from None


def stored_identity(folder: Path) -> dict[str, Any] | None:
    """None for a folder that is no run yet."""
    record = read_record(folder)
    return None if record is None else record.identity
