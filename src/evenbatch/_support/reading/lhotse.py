"""Parse the records of Lhotse's manifests. A mixed or padded cut is a list of tracks, each a cut at an offset."""

from typing import Any

Cut = dict[str, Any]


def is_lhotse(record: dict[str, Any]) -> bool:
    """Whether it is a cut, a recording or a supervision."""
    return "id" in record and not {"supervisions", "tracks", "sources", "recording_id", "feat_value"}.isdisjoint(record)


def is_mixed(record: dict[str, Any]) -> bool:
    tracks = record.get("tracks")
    return isinstance(tracks, list) and bool(tracks) and isinstance(tracks[0], dict) and "cut" in tracks[0]


def heard_tracks(cut: Cut) -> list[dict[str, Any]]:
    """The tracks of a mixed cut that are neither muted nor padding."""
    return [track for track in _unmuted_tracks(cut) if "feat_value" not in track["cut"]]


def duration_of(cut: Cut) -> float:
    """A mixed cut stores none. It lasts until its last track ends."""
    if "tracks" not in cut:
        return cut["duration"]
    tracks = _unmuted_tracks(cut) or cut["tracks"]
    return round(max(track.get("offset", 0) + duration_of(track["cut"]) for track in tracks), 8)


def _unmuted_tracks(cut: Cut) -> list[dict[str, Any]]:
    return [track for track in cut["tracks"] if not track.get("mute")]
