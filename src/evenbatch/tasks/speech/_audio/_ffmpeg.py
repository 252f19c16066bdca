"""Read compressed audio and video with FFmpeg, through PyAV.

A container's length may be a guess, so `scan` finds the last packet and decodes it. Samples are placed by their
timestamps, so a gap is silence, and times agree with a video's picture.
"""

import math
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from statistics import median_low
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from evenbatch.tasks.speech._audio._endings import check_mp3, check_ogg, check_stated_length
from evenbatch.tasks.speech._audio._recording import Recording, Unreadable

_BARE = ("mp3", "aac")  # frames with no index, in which FFmpeg would seek by reading from the start
_INDEXED = ("ogg", "mov")  # whose last packets can be reached without reading the others
_MARK_EVERY = 4  # seconds
_LEAD_IN = 1.0  # seconds that are decoded before a segment, as a frame depends on those before it
_JITTER = 0.1  # seconds. A timestamp that is further from the count of samples marks a gap.
_LAST_PACKETS = 12


class Scan(NamedTuple):
    seconds: float
    channels: int
    abrupt: bool
    rate: int
    origin: float  # the timestamp at which the recording starts
    format: str
    marks: tuple["array[float]", "array[int]"]  # of a bare stream: some frames' timestamps, and their places in bytes


def scan(recording: Recording) -> Scan:
    status = recording.path.stat()
    return _scan(recording, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(1 << 16)
def _scan(recording: Recording, version: object) -> Scan:
    with _opened(recording) as (container, stream):
        name = container.format.name.split(",")[0]
        first = next(_decoded(container.demux(stream), []), None)
        if first is None:
            if name not in ("wav", "flac", "aiff"):
                raise Unreadable("no sound in it can be decoded")
            return Scan(0.0, stream.channels, False, stream.rate, 0.0, name, (array("d"), array("q")))
        pictures = (one.start_time * one.time_base for one in container.streams.video if one.start_time is not None)
        moving = [float(time) for time in pictures if name not in _BARE]  # in an MP3, a picture is its cover
        origin, rate, channels = min([first.time or 0.0, *moving]), first.sample_rate, first.layout.nb_channels

    with _opened(recording) as (container, stream):
        times, places, last = array("d"), array("q"), deque[Any](maxlen=_LAST_PACKETS)
        count, latest, end, unit = 0, -math.inf, 0.0, float(stream.time_base)
        if name in _INDEXED and (stream.duration or 0) * unit > 60 and _is_whole(recording, stream):
            container.seek((stream.start_time or 0) + stream.duration - round(5 / unit), stream=stream)
        for packet in container.demux():
            if packet.stream_index == stream.index and packet.size:
                last.append(packet)
                count += 1
                if packet.pts is not None:
                    if (time := packet.pts * unit) < latest - 1:
                        raise Unreadable("it is several recordings joined end to end")
                    if name in _BARE and (not times or time >= times[-1] + _MARK_EVERY):
                        times.append(time)
                        places.append(packet.pos)
                    latest = time
            if name not in _BARE and packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        flush = av.Packet()  # an empty packet makes the decoder give up what it holds back
        flush.stream, flush.time_base = stream, stream.time_base
        runs = _runs(_decoded([*last, flush], []), rate, -origin, exact=False)
        if not runs:
            raise Unreadable("its end cannot be decoded")
        seconds = (runs[-1][0] + sum(frame.samples for frame in runs[-1][1])) / rate
        stated = float((stream.duration or 0) * stream.time_base)
        if (name, stream.codec_context.name) == ("ogg", "vorbis") and abs(stated - seconds) < _JITTER:
            seconds = stated  # the last page counts the samples, and the last timestamps may be a block short
        check_stated_length(container, stream, seconds, end)
    if name == "mp3":
        abrupt = check_mp3(recording, places[0], count, bytes(last[-1]), rate)
    else:
        abrupt = name == "ogg" and check_ogg(recording)
    return Scan(seconds, channels, abrupt, rate, origin, name, (times, places))


def _is_whole(recording: Recording, stream: Any) -> bool:
    """Whether the last packet that an index lists, if there is one, is in the file."""
    entries = stream.index_entries
    return not len(entries) or entries[len(entries) - 1].pos < (recording.size or recording.path.stat().st_size)


def read(recording: Recording, offset: float, duration: float | None) -> tuple[NDArray[np.float32], int, float]:
    """The samples as (frames, channels), their rate, and how many seconds of them could not be decoded."""
    found = scan(recording)
    start, length = round(offset * found.rate), round(found.seconds * found.rate)
    stop = length if duration is None else min(length, start + round(duration * found.rate))
    samples = np.zeros((max(stop - start, 0), found.channels), np.float32)
    if not len(samples):
        return samples, found.rate, 0.0
    lead_in = _LEAD_IN
    damage: list[tuple[float, float]] = []
    while (runs := _runs_from(recording, found, offset - lead_in, stop / found.rate, damage)) is None or (
        lead_in < offset and (not runs or runs[0][0] > start - found.rate * _LEAD_IN / 2)
    ):
        lead_in *= 4  # the seek failed, or landed late
    for at, frames in runs:
        piece = np.concatenate([_floats(frame, found.channels) for frame in frames])
        piece = piece[max(start - at, 0) : max(stop - at, 0)]
        samples[max(at - start, 0) :][: len(piece)] = piece
    if not runs or runs[-1][0] + sum(frame.samples for frame in runs[-1][1]) < stop - 2 * _JITTER * found.rate:
        raise Unreadable(f"it cannot be decoded as far as {stop / found.rate:.1f} s")
    lost = sum(seconds for time, seconds in damage if start <= time * found.rate < stop)
    return samples, found.rate, lost


def _runs_from(
    recording: Recording, found: Scan, start: float, stop: float, damage: list[tuple[float, float]]
) -> list[tuple[int, list[Any]]] | None:
    """Decode from `start` or before it, until `stop`. None if the file cannot be entered there.

    `damage` is filled with the time and the length of each packet that fails.
    """
    times, places = found.marks
    mark = bisect_right(times, start + found.origin) - 1 if start > 0 else 0
    skip, shift = (places[mark], times[mark] - found.origin) if mark > 0 else (0, -found.origin)
    with _opened(recording, skip, found.format if skip else None) as (container, stream):
        if sought := start > 0 and not times:
            try:
                container.seek(round((start + found.origin) / stream.time_base), stream=stream)
            except av.FFmpegError:
                return None
        frames = []
        failed: list[Any] = []
        for frame in _decoded(container.demux(stream), failed):
            frames.append(frame)
            if frame.pts is not None and frame.time + shift > stop + _JITTER:
                break
        unit = float(stream.time_base)
        damage[:] = [((packet.pts or 0) * unit + shift, (packet.duration or 0) * unit) for packet in failed]
        return _runs(frames, found.rate, shift, exact=not sought)


def _runs(frames: Iterable[Any], rate: int, shift: float, exact: bool) -> list[tuple[int, list[Any]]]:
    """Group frames that follow one another with no gap, each group after the number of its first sample.

    Timestamps are rounded, and some of Vorbis's are off. So a group's start is the median of what its frames say,
    unless the first frame's time is known to be `exact`.
    """
    runs: list[tuple[list[float], list[Any]]] = []
    count = 0
    for frame in frames:
        if frame.sample_rate != rate:
            raise Unreadable(f"its rate changes from {rate} to {frame.sample_rate} Hz")
        if frame.pts is not None:
            at = (frame.time + shift) * rate
            if not runs or abs(at - count - runs[-1][0][0]) > _JITTER * rate:
                if runs and at < runs[-1][0][0] + count - rate:
                    raise Unreadable("it is several recordings joined end to end")
                runs.append(([], []))
                count = 0
            runs[-1][0].append(at - count)
        if runs:
            runs[-1][1].append(frame)
            count += frame.samples
    return [
        (round(starts[0] if exact and not number else median_low(starts)), run)
        for number, (starts, run) in enumerate(runs)
    ]


def _decoded(packets: Iterable[Any], damaged: list[Any]) -> Iterator[Any]:
    """Packets that fail at either end are tags, or follow a seek. Those between them are added to `damaged`."""
    begun, failed = False, []
    for packet in packets:
        try:
            frames = packet.decode()
        except av.FFmpegError:
            failed.append(packet)
            continue
        if frames:
            damaged += failed if begun else []
            begun, failed = True, []
        yield from frames


def _floats(frame: Any, channels: int) -> NDArray[np.float32]:
    stored = frame.to_ndarray()
    values = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    if values.dtype.kind != "f":
        half = 2.0 ** (8 * values.itemsize - 1)
        values = values.astype(np.float32) / half - (values.dtype.kind == "u")
    if values.shape[1] != channels:  # a broadcast may go from stereo to surround and back
        values = values.mean(1, keepdims=True).repeat(channels, 1)
    return values


@contextmanager
def _opened(recording: Recording, skip: int = 0, format: str | None = None) -> Iterator[tuple[Any, Any]]:
    """No protocol is allowed, so a playlist cannot make FFmpeg open another file or an address."""
    options = {"protocol_whitelist": "none"}
    # Tags may be in any encoding. PyAV 19 accepts them all, and no longer takes the argument.
    tags: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    with (
        recording.open(skip) as file,
        av.open(file, "r", format, container_options=options, **tags) as container,
    ):
        stream: Any = container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise Unreadable("it has no sound that FFmpeg can decode")
        yield container, stream
