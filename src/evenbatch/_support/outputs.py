"""Guard a command's outputs before its work starts, and then write them whole.

An input is never replaced, nor a read-only file. Any other file is replaced only if it is the command's own earlier
output, or with `overwrite`. Where a format cannot say who wrote it, a hidden record keeps the checksum of what we
wrote, so a file that has been corrected since is the user's. docs/formats.md specifies the record.
"""

import ctypes
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from evenbatch._support import files

_RECORD, _FORMAT = ".evenbatch", 1
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # of Linux's renameat2

Inputs = Iterable[str | os.PathLike[str] | None]
Checksums = Mapping[str, list[str]]  # for each file's name, those of the contents that we gave it


@dataclass(frozen=True)
class OutputFile:
    """A file that `guard_file` has allowed. `record` is None if its format says who wrote it."""

    path: Path
    command: str
    record: Path | None

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Yield a draft, which takes the file's place if the block ends well."""
        with files.whole_file(self.path) as draft:
            yield draft
            if self.record is not None:
                draft.flush()
                target = self.path.resolve()
                checksums = [file_checksum(Path(draft.name))]
                if _is_recorded(target, _read_record(self.record, self.command).get(target.name)):
                    checksums.append(file_checksum(target))  # it stays ours if we are killed before the rename
                _write_record(self.record, self.command, {target.name: checksums})

    def write(self, data: bytes) -> None:
        with self.open() as draft:
            draft.write(data)


@dataclass(frozen=True)
class OutputFolder:
    """A folder of results that `guard_folder` has allowed. `outdated` names the earlier results that must go."""

    path: Path
    command: str
    outdated: frozenset[str]

    def write(self, results: Iterable[tuple[str, bytes]]) -> None:
        """Write each (name, content). No result appears before the last is written."""
        folder = self.path.resolve()
        draft = files.draft_of(folder / _RECORD)
        try:
            draft.mkdir(parents=True)
            with files.locked(draft):
                checksums = {name: [_write_result(draft / name, folder / name, data)] for name, data in results}
                if not self._swap(folder, draft, checksums):
                    self._move_each(folder, draft, checksums)
        except OSError as error:
            if error.filename is not None and not str(error.filename).startswith(str(folder)):
                raise  # of an input, which `results` was reading
            raise files.unwritable(self.path, error) from None
        finally:
            with suppress(OSError):
                files.remove(draft)

    def _swap(self, folder: Path, draft: Path, checksums: Checksums) -> bool:
        """Put the draft in the folder's place in one step, unless something in the folder must stay."""
        replaced = {folder / name for name in (*checksums, *self.outdated, _RECORD)}
        replaced |= {parent for path in replaced for parent in path.parents}
        entries = (entry for entry in folder.rglob("*") if not entry.is_relative_to(draft))
        if Path.cwd().is_relative_to(folder) or any(entry not in replaced or entry.is_symlink() for entry in entries):
            return False
        _write_record(draft / _RECORD, self.command, checksums)
        files.keep_permissions(folder, draft)
        beside = files.draft_of(folder)
        try:
            draft.rename(beside)
        except OSError:  # the folder is a mount, or its parent is not ours
            return False
        if not _exchange(beside, folder):
            beside.rename(draft)
            return False
        with suppress(FileNotFoundError):  # it has no lock now, so another command may be removing it too
            files.remove(beside)
        return True

    def _move_each(self, folder: Path, draft: Path, checksums: Checksums) -> None:
        """Every old result goes before any new one comes, and meanwhile the record says that it is unfinished."""
        record = folder / _RECORD
        earlier = _read_record(record, self.command)
        old_and_new = {name: [*earlier.get(name, []), *checksums.get(name, [])] for name in {*earlier, *checksums}}
        _write_record(record, self.command, old_and_new, finished=False)
        for name in self.outdated:
            (folder / name).unlink(missing_ok=True)
        targets = {name: (folder / name).resolve() for name in checksums}
        for target in targets.values():
            if target.is_relative_to(folder):
                target.unlink(missing_ok=True)
        for name, target in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.is_relative_to(folder):
                (draft / name).replace(target)
            else:  # a link, which may lead to another disk
                files.write_whole(target, (draft / name).read_bytes())
        kept = {name: values for name, values in earlier.items() if name not in self.outdated}
        _write_record(record, self.command, {**kept, **checksums})


def guard_file(
    path: str | os.PathLike[str],
    command: str,
    *,
    inputs: Inputs = (),
    overwrite: bool = False,
    is_earlier_output: Callable[[Path], bool] | None = None,
) -> OutputFile:
    """Refuse to write `path` if that would lose something.

    Args:
        path: The file that is to be written.
        command: Who writes it, such as "lm prepare".
        inputs: The files that are read, and those that they list. A folder stands for the user's files under it.
        overwrite: Whether to replace a file that is not this command's own.
        is_earlier_output: Tells our file by its content. Without it, a record is kept beside the file.
    """
    path = Path(path)
    target = path.resolve()
    record = target.with_name(
        f".{os.fsdecode(os.fsencode(target.name)[:240])}{_RECORD}"
    )  # a name has at most 255 bytes

    def is_recorded(existing: Path) -> bool:
        return _is_recorded(existing, _read_record(record, command).get(target.name))

    _check_replaceable([path], command, inputs, overwrite, is_earlier_output or is_recorded)
    _check_writable(path, target.parent)
    files.remove_abandoned_drafts(target)
    return OutputFile(path, command, None if is_earlier_output else record)


def guard_folder(
    path: str | os.PathLike[str],
    command: str,
    names: Iterable[str],
    *,
    inputs: Inputs = (),
    overwrite: bool = False,
    remove_earlier: bool = False,
) -> OutputFolder:
    """As `guard_file`, for the files `names` in the folder `path`, which need not exist yet.

    With `remove_earlier`, the command's earlier results there go too, unless they have been changed.
    """
    path = Path(path)
    folder = path.resolve()
    _check_writable(path, next(parent for parent in (folder, *folder.parents) if parent.exists()))
    earlier = _read_record(folder / _RECORD, command)

    def is_recorded(existing: Path) -> bool:
        return _is_recorded(existing, earlier.get(existing.relative_to(path).as_posix()))

    outdated = frozenset(name for name in earlier if remove_earlier and is_recorded(path / name))
    _check_replaceable([path / name for name in sorted({*names, *outdated})], command, inputs, overwrite, is_recorded)
    files.remove_abandoned_drafts(folder / _RECORD)
    files.remove_abandoned_drafts(folder)
    return OutputFolder(path, command, outdated)


def check_finished(folder: Path) -> None:
    """Refuse to read a folder whose writer was killed while it moved the results in."""
    record = _parsed_record(folder / _RECORD)
    if record.get("finished") is False:
        raise ValueError(f"{folder} lacks some results, as `{record.get('command')}` was stopped. Run that again.")


def starts_with(magic: bytes) -> Callable[[Path], bool]:
    """An `is_earlier_output` for a format of our own."""
    return lambda path: _head(path, len(magic)) == magic


def is_our_page(path: Path) -> bool:
    """An `is_earlier_output` for HTML."""
    return " · evenbatch</title>".encode() in _head(path, 1 << 13)


def file_checksum(path: Path) -> str:
    with path.open("rb") as stored:
        return hashlib.file_digest(stored, "sha256").hexdigest()


def _check_replaceable(
    outputs: list[Path], command: str, inputs: Inputs, overwrite: bool, is_earlier_output: Callable[[Path], bool]
) -> None:
    existing = [path for path in outputs if path.exists()]
    if not existing:
        return
    sources = {_file_key(source): source for source in inputs if source is not None}
    sources.pop(None, None)
    for path in existing:
        files.check_not_special(path)
        if source := sources.get(_file_key(path)):
            alias = "" if Path(source) == path else f" (as {source})"
            raise ValueError(f"{path} is an input{alias}, and an input is never overwritten. Name another output.")
        files.check_not_read_only(path)
    foreign = [path for path in existing if path.stat().st_size and not is_earlier_output(path)]
    for path in foreign:
        for parent in path.resolve().parents:
            if source := sources.get(_file_key(parent)):
                raise ValueError(f"{path} is in {source}, and an input is never overwritten. Name another output.")
    if foreign and not overwrite:
        others = f" The same goes for {len(foreign) - 1:,} more." if len(foreign) > 1 else ""
        raise ValueError(
            f"{foreign[0]} exists, and is not as `{command}` wrote it.{others} Name another output, or pass "
            "--overwrite (overwrite=True in Python)."
        )


def _check_writable(output: Path, folder: Path) -> None:
    if not folder.is_dir():
        raise ValueError(f"{output} cannot be written: there is no folder {folder}. Make it, or name another output.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise files.unwritable(output, OSError(f"{folder} is read-only"))


def _file_key(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """The same for every name of a file, and None if there is no such file."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _head(path: Path, count: int) -> bytes:
    with path.open("rb") as stored:
        return stored.read(count)


def _is_recorded(path: Path, checksums: list[str] | None) -> bool:
    return isinstance(checksums, list) and path.is_file() and file_checksum(path) in checksums


def _parsed_record(path: Path) -> dict[str, object]:
    """Empty if it is missing or damaged, which leaves every file the user's."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and record.get("format") == _FORMAT else {}


def _read_record(path: Path, command: str) -> Checksums:
    record = _parsed_record(path)
    checksums = record.get("files")
    if record.get("command") != command or not isinstance(checksums, dict):
        return {}
    return {
        name: values for name, values in checksums.items() if not Path(name).anchor and ".." not in Path(name).parts
    }


def _write_record(path: Path, command: str, checksums: Checksums, finished: bool = True) -> None:
    record = {"format": _FORMAT, "command": command, "finished": finished, "files": checksums}
    files.write_whole(path, json.dumps(record, sort_keys=True).encode())


def _write_result(draft: Path, target: Path, data: bytes) -> str:
    draft.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("wb") as out:
        files.keep_permissions(target, draft)
        out.write(data)
        out.flush()
        os.fsync(out.fileno())
    return hashlib.sha256(data).hexdigest()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if renameat2 is None:
        return False
    return bool(renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)
