"""Write files that appear whole or not at all, and remove the drafts that a killed process left.

A writer locks its draft, and the system frees the lock when the process ends. So an unlocked draft is abandoned.
"""

import os
import platform
import re
import secrets
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

DRAFT = ".part"  # ends the name of whatever is still being written
_DRAFT_NAME = re.compile(r"\.[0-9a-f]{16}(?:-(?P<host>[0-9a-f]{8})-(?P<target>[0-9a-f]{8}))?\.part")
_DAY = 24 * 60 * 60
_TIME_TO_LOCK = 0.1  # seconds that a writer is given between making its draft and locking it


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a draft, which takes the place and the mode of `path` if the block ends well."""
    check_not_special(path)
    target = path.resolve()
    draft = draft_of(target)
    try:
        with draft.open("xb") as out, locked(draft):
            keep_permissions(target, draft)
            yield out
            out.flush()
            os.fsync(out.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                out.close()
            draft.replace(target)
    except OSError as error:
        if error.filename not in (None, str(draft)):
            raise
        raise unwritable(path, error) from None
    finally:
        if draft.exists():
            draft.unlink()


def write_whole(path: Path, data: bytes) -> None:
    with whole_file(path) as out:
        out.write(data)


def check_not_special(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device. Name a file to write.")


def check_not_read_only(path: Path) -> None:
    """A rename would replace it all the same, and root may write to anything."""
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise ValueError(f"{path} is read-only. Name another output, or make it writable.")


def unwritable(path: Path, error: Exception) -> ValueError:
    reason = getattr(error, "strerror", None) or error
    return ValueError(f"{path} cannot be written ({reason}). Make room on the disk, or name a writable folder.")


def keep_permissions(old: Path, new: Path) -> None:
    """Give `new` the owner, group and mode of `old`, if there is one, as far as we are allowed to."""
    if not old.exists():
        return
    status = old.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    with suppress(OSError):  # some mounts have one mode for all files
        shutil.copymode(old, new)


def draft_of(target: Path) -> Path:
    """A new, hidden name beside `target`."""
    return target.with_name(f".{secrets.token_hex(8)}-{_tag(platform.node())}-{_tag(target.name)}{DRAFT}")


@contextmanager
def locked(draft: Path) -> Iterator[bool]:
    """Hold the lock of a file or a folder. Yields False if another writer has it."""
    if sys.platform == "win32":  # which refuses to remove a file that is open
        yield True
        return
    import fcntl

    descriptor, is_free = os.open(draft, os.O_RDONLY if draft.is_dir() else os.O_RDWR), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error is of a file system that has no locks
            is_free = not isinstance(error, BlockingIOError)
        yield is_free
    finally:
        os.close(descriptor)


def remove_abandoned_drafts(target: Path) -> None:
    """Remove the drafts beside `target` whose writers have died.

    Locks may not reach from one machine to another, so its drafts of other files are given a day.
    """
    for draft in target.parent.glob(f".*{DRAFT}"):
        if not (name := _DRAFT_NAME.fullmatch(draft.name)):
            continue
        with suppress(OSError):
            if time.time() - draft.stat().st_ctime < _TIME_TO_LOCK:
                time.sleep(_TIME_TO_LOCK)
        with suppress(OSError), locked(draft) as is_free:
            is_local = name["host"] in (None, _tag(platform.node()))
            is_stale = name["target"] == _tag(target.name) or time.time() - draft.stat().st_mtime > _DAY
            if is_free and (is_local or is_stale):
                remove(draft)


@contextmanager
def redirected(descriptor: int, target: int) -> Iterator[None]:
    """Send what compiled code writes to one file descriptor to another."""
    original = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _tag(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"
