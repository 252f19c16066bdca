"""Tell whether a compressed file is whole. FFmpeg reads one that was cut short as if it were."""

import io
import re
from typing import Any

from evenbatch.tasks.speech._audio._recording import Recording, Unreadable

_SLACK = 0.25  # seconds. A stated length may count the encoder's padding.
_LONGEST_FRAME, _LONGEST_PAGE = 2881, 65_307  # bytes, of MP3 and of Ogg
_FRAME_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f](.{4})|VBRI\0\x01.{8}(.{4})", re.DOTALL)
_KILOBITS = {  # of Layer III, by whether it is MPEG-1
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}


def check_stated_length(container: Any, stream: Any, seconds: float, last_time: float) -> None:
    """`last_time` is when the last packet of any stream ends. Only these containers' lengths are no estimates."""
    name = container.format.name.split(",")[0]
    if name in ("mov", "flac", "wv", "ape") and stream.duration:
        stated = float(stream.duration * stream.time_base)
    elif name in ("matroska", "flv") and container.duration and not stream.duration:
        stated, seconds = container.duration / 1e6, last_time
    else:
        return
    if stated > seconds + _SLACK:
        raise Unreadable(f"it was cut short, at {seconds:.1f} of {stated:.1f} s")


def check_mp3(recording: Recording, start: int, frames: int, last: bytes, rate: int) -> bool:
    """Return whether it ends abruptly. `start` is the first frame's place, before which a header may count them."""
    with recording.open() as file:
        file.seek(before := max(0, start - _LONGEST_FRAME))
        header = _FRAME_COUNT.search(file.read(start - before))
    if header and frames < (stated := int.from_bytes(header[1] or header[2])) - 1:  # some count the header too
        raise Unreadable(f"it was cut short, at {frames:,} of {stated:,} frames")
    if len(last) > 2 and last[0] == 0xFF and last[1] & 0xE6 == 0xE2:
        mpeg1 = last[1] & 0x18 == 0x18
        return not header and len(last) < (144_000 if mpeg1 else 72_000) * _KILOBITS[mpeg1][last[2] >> 4] // rate
    return False


def check_ogg(recording: Recording) -> bool:
    """Return whether it ends inside a page. A page has its stream's number at byte 14, and a table of sizes at 26.

    The flag that marks the last page is no sign, as many recorders of live sound never set it.
    """
    with recording.open() as file:
        head = file.read(_LONGEST_PAGE)
        file.seek(max(0, file.seek(0, io.SEEK_END) - _LONGEST_PAGE))
        page = file.read().rpartition(b"OggS\0")[2].ljust(22, b"\0")  # from its byte 5 on
    first_pages = re.match(rb"(?:OggS\0\x02.*?(?=OggS\0|\Z))*", head, re.DOTALL)
    if first_pages and any(page[9:13]) and page[9:13] not in first_pages[0]:
        raise Unreadable("it is several recordings joined end to end")
    return len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])
