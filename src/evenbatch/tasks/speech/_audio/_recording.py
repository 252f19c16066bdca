"""Where a recording's bytes are: in a file of their own, or inside an archive."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

_BLOCKS, _BLOCK = 8, 4096  # of a fingerprint, and the bytes in each


class Unreadable(Exception):
    """Why a recording cannot be read."""


@dataclass(frozen=True, slots=True)
class Recording:
    """The file at `path` or, if there is a `member`, its `size` bytes from `start` on.

    Those bytes are in the file `stored_in`, if that is given, which may be an unpacked copy of `path`.
    """

    path: Path
    member: str = ""
    start: int = 0
    size: int = 0
    stored_in: Path | None = None

    def __str__(self) -> str:
        return str(self.path / self.member)

    def open(self, skip: int = 0) -> BinaryIO:
        """A file that starts `skip` bytes into the recording."""
        if not (self.member or skip):
            return self.path.open("rb")
        size = self.size if self.member else self.path.stat().st_size
        return io.BufferedReader(_Part(self.stored_in or self.path, self.start + skip, size - skip))

    def fingerprint(self) -> bytes:
        """The same for a copy under any name. It is a hash of the size, and of blocks spread evenly over the bytes."""
        with self.open() as file:
            size = file.seek(0, io.SEEK_END)
            digest = hashlib.sha256(str(size).encode())
            for start in range(0, size, max(size // _BLOCKS, _BLOCK)):
                file.seek(start)
                digest.update(file.read(_BLOCK))
        return digest.digest()


class _Part(io.RawIOBase):
    def __init__(self, path: Path, start: int, size: int) -> None:
        self._start, self._size, self._at, self._file = start, size, 0, io.FileIO(path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._at)]) or 0
        self._at += count
        return count

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()
