"""Follow or refuse the fields of a manifest's line that would change its audio or its text.

A channel or a start may be an instruction, or a note of where a clip was cut from. The audio file tells which.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from evenbatch._support.reading.text import Fault, shown

ROUNDING = 0.011  # seconds. A time this close to the end of its file means the end.
OVERRUN = 1.0  # seconds. Decoders disagree a little on the length of compressed audio.

_CHANNEL = re.compile(r"(?:audio_|ref_|reference_)?channel(?:_(?:selector|id|idx|index|no|num|number))?")
_CHANNEL_NAMES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_ALL_CHANNELS = ("average", "mean", "mix", "mixed", "both", "all", "mono", "stereo")
_TIME = re.compile(
    r"(?:audio_|seg_|segment_)?(?P<edge>start|begin|offset|end|stop|duration)(?:_?time)?"
    r"(?:_(?P<unit>s|secs?|seconds|ms|samples?|frames?))?"
)
_EDGES = {"begin": "start", "offset": "start", "stop": "end"}
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d\d(?:[.,]\d+)?)")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d")
_NEUTRAL = {"speed": 1, "speed_factor": 1, "speed_perturb": 1, "tempo": 1, "gain_db": 0, "pitch_shift": 0}
_EFFECTS = ("augmentations", "transforms", "sox_effects", "noise_filepath", "rir_filepath")


def check_followed(fields: Mapping[str, Any]) -> None:
    """Refuse an effect that is asked for, and a text that is a translation."""
    changed = [name for name, neutral in _NEUTRAL.items() if _number(fields.get(name)) not in (None, neutral)]
    changed += [name for name in _EFFECTS if fields.get(name) and fields[name] != "[]"]
    if changed:
        raise Fault(
            f'"{changed[0]}" is {shown(fields[changed[0]])}, and no effect is applied to audio. Write the changed '
            "audio to a file or, if the field only describes it, rename the field."
        )
    spoken, written = (
        re.split("[-_]", str(fields.get(name, "")).lower())[0] for name in ("source_lang", "target_lang")
    )
    if spoken and written and spoken != written:
        raise Fault(
            f"the text is a translation from {shown(spoken)} to {shown(written)}, and a CTC model writes what it "
            'hears. Remove the line, or give it "_skipme": true.'
        )


def needs_audio(fields: Mapping[str, Any]) -> bool:
    """Whether `channel_in` or `segment_in` could find anything in them."""
    names = fields.keys() - {"offset", "duration"}
    return any(name == "channels" or _CHANNEL.fullmatch(name) or _TIME.fullmatch(name) for name in names)


def channel_in(fields: Mapping[str, Any], channels: int) -> int | None:
    """The channel that a line names, of a file that has so many. None if it names none, or all."""
    if channels == 1:  # the field is a note of the channel that the file was made from
        return None
    named = {
        name: _channel(name, value, channels)
        for name, value in fields.items()
        if _CHANNEL.fullmatch(name) or (name == "channels" and str(value).startswith("["))
    }
    if len(picked := set(named.values()) - {None}) > 1:
        raise Fault(f"{' and '.join(map(shown, named))} name different channels. Keep one of these fields.")
    return picked.pop() if picked else None


def _channel(name: str, value: Any, channels: int) -> int | None:
    parts = re.findall(r"[^][\s,'\"]+", str(value).casefold())  # a table holds a list as its text
    numbers = [_CHANNEL_NAMES.get(part, _number(part)) for part in parts]
    if not parts or " ".join(parts) in _ALL_CHANNELS or (len(parts) == channels and {*numbers} == {*range(channels)}):
        return None
    if len(numbers) == 1 and (number := numbers[0]) is not None and number >= 0 and number % 1 == 0:
        return int(number)
    if name == "channel_id" and re.fullmatch(r"UC[\w-]{22}", str(value)):  # a publisher on YouTube
        return None
    raise Fault(
        f'"{name}" is {shown(value)}, and the audio has {channels} channels. Give the number of one, from 0, or rename '
        "the field if it means something else."
    )


def segment_in(fields: Mapping[str, Any], duration: float, length: float) -> tuple[float, float] | None:
    """The offset and the duration that fields such as "start" and "end" give, in a file of `length` seconds.

    `duration` is the line's own, or 0. Return None if there are no such fields, or the file has been cut to them.
    """
    times, names = {}, []
    for name, value in fields.items():
        match = _TIME.fullmatch(name)
        if match and name != "duration" and not isinstance(value, list | dict) and not _DATE.match(str(value)):
            times[_EDGES.get(match["edge"], match["edge"])] = _seconds(value, match["unit"])
            names.append(name)
    if not times.keys() & {"start", "end"}:
        return None
    start = times.get("start", 0.0)
    span = times["end"] - start if "end" in times else duration or times.get("duration", math.nan)
    if start == 0 and math.isnan(span) and "end" not in times:
        return None
    fits = start >= 0 and span > 0 and start + span <= length + ROUNDING
    if not fits and (abs(span - length) <= OVERRUN or abs(span / 1000 - length) <= ROUNDING):
        return None
    agrees = not duration or min(abs(duration - span), abs(duration - length)) <= OVERRUN
    if 0 <= start < length and span > 0 and start + span <= length + OVERRUN and agrees:
        return start, span
    given = ", ".join(f'"{name}" is {shown(fields[name])}' for name in names)
    raise Fault(
        f'{given}, which does not plainly give a part of the audio\'s {length:g} s. Give "offset" and "duration" in '
        'seconds. If the file has already been cut, give "offset": 0.'
    )


def _seconds(value: Any, unit: str | None) -> float:
    """NaN if it cannot be told."""
    if clock := _CLOCK.fullmatch(str(value).strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    number = _number(value)
    if number is None or (number and (unit or "").startswith(("sample", "frame"))):
        return math.nan
    return number / 1000 if unit == "ms" else number


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) or not math.isfinite(number := float(value)) else number
    except (ValueError, TypeError, OverflowError):
        return None
