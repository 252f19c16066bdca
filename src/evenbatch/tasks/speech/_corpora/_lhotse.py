"""Read Lhotse's cuts. Each supervision is an utterance, as it is in Lhotse's own dataset for recognition."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from evenbatch._support.reading.lhotse import heard_tracks
from evenbatch._support.reading.text import Fault, shown
from evenbatch.tasks.speech._audio import Recording
from evenbatch.tasks.speech._corpora._entry import Entry, located, seconds, transcript

_ROUNDING = 0.001  # seconds
_NOTES = ("id", "speaker", "language", "gender")


def cut_entries(cut: dict[str, Any], where: str, folder: Path, channel: int | None, need_texts: bool) -> list[Entry]:
    """A supervision that reaches past its cut is read whole. `channel` picks among those of a cut that has several."""
    if "sources" in cut or "recording_id" in cut:
        raise Fault("these are Lhotse's recordings or supervisions. Join them into cuts with `lhotse cut simple`.")
    try:
        return list(_entries(cut, where, folder, channel, need_texts))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise Fault(f"this is not a whole cut ({type(error).__name__}: {error}). Save it again with Lhotse.") from None


def _entries(cut: dict[str, Any], where: str, folder: Path, channel: int | None, need_texts: bool) -> Iterator[Entry]:
    if "tracks" in cut:
        tracks = heard_tracks(cut)
        spans = sorted((track.get("offset", 0), track["cut"].get("duration", float("inf"))) for track in tracks)
        if cut.get("transforms") or any(sum(one) > other[0] + _ROUNDING for one, other in pairwise(spans)):
            raise Fault(
                "the cut mixes recordings. Write them out with CutSet.save_audios, and use the cuts it returns."
            )
        for track in tracks:
            yield from _entries(track["cut"], where, folder, channel, need_texts)
        return
    supervisions = cut.get("supervisions") or []
    if not (supervisions or need_texts or "feat_value" in cut):  # what is to be transcribed is then the whole cut
        supervisions = [{"id": cut["id"], "start": 0, "duration": cut["duration"], "channel": cut["channel"]}]
    for supervision in supervisions:
        heard = _listed(supervision.get("channel", 0))
        recording, own_channel = _source(
            cut, [one for one in heard if one in _listed(cut["channel"])] or heard, channel, folder
        )
        start, duration = supervision["start"], seconds(supervision, "duration")
        offset = round(seconds(cut, "start") + start, 8)
        if offset < -_ROUNDING or not duration:
            raise Fault(f"supervision {shown(supervision.get('id'))} starts before its recording, or is empty. Fix it.")
        text = transcript(supervision.get("text") if need_texts else supervision.get("text") or "")
        notes = {name: supervision[name] for name in _NOTES if name in supervision}
        yield Entry(where, recording, text, max(offset, 0.0), duration, own_channel, notes=notes)


def _source(cut: dict[str, Any], channels: list[int], picked: int | None, folder: Path) -> tuple[Recording, int | None]:
    """The file that holds these channels of a recording, and the one to read in it, or None for all."""
    if not (recording := cut.get("recording")):
        raise Fault("the cut has no recording, and features cannot stand in for one. Use cuts that have their audio.")
    if changes := [one["name"] for one in recording.get("transforms") or () if one["name"] != "Resample"]:
        raise Fault(
            f"the cut's audio is changed by {shown(changes[0])}. Leave such cuts out, or write them out with "
            "CutSet.save_audios and use the cuts that it returns."
        )
    if picked is not None and len(channels) > 1:
        if picked not in channels:
            raise Fault(f"the cut has no channel {picked}. Pick one of {channels}.")
        channels = [picked]
    for source in recording["sources"]:
        if sorted(source["channels"]) == sorted(channels) or (len(channels) == 1 and channels[0] in source["channels"]):
            if source["type"] != "file":
                raise Fault(
                    f"the audio's source is of type {shown(source['type'])}, and only files are read: no command is "
                    "run, and nothing is fetched. Write the audio out with CutSet.save_audios."
                )
            own = source["channels"].index(channels[0]) if len(channels) == 1 else None
            return Recording(located(source["source"], "source", folder)), own
    raise Fault(f"the cut's channels, {channels}, are not those of one file. Pick one with --channel.")


def _listed(channels: int | list[int]) -> list[int]:
    return channels if isinstance(channels, list) else [channels]
