"""Write files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFT = ".part"  # ends the name of whatever is still being written


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a draft, which takes the place of `path` if the block ends well."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device. Name a file to write.")
    target = path.resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}{DRAFT}")
    try:
        with draft.open("xb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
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


def unwritable(path: Path, error: Exception) -> ValueError:
    reason = getattr(error, "strerror", None) or error
    return ValueError(f"{path} cannot be written ({reason}). Make room on the disk, or name a writable folder.")
