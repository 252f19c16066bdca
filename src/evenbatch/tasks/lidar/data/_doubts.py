"""A sign that a scan is not what the model takes, and when such signs stop a command."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

NO_INTENSITY = "no intensity"


class Doubt(NamedTuple):
    kind: str
    finding: str
    remedy: str
    tolerated: float = 0  # the share of a folder's scans that may look so by chance, as on a slope or in a tunnel
    overruled: bool = False  # the user has said how these scans are to be read


def refuse_or_warn(doubts: Sequence[Sequence[Doubt]], names: Sequence[object]) -> None:
    """Refuse each scan's doubts, unless they are rare or overruled. Those get one warning of each kind."""
    by_kind: dict[str, list[tuple[object, Doubt]]] = {}
    for name, scan_doubts in zip(names, doubts, strict=True):
        for doubt in scan_doubts:
            by_kind.setdefault(doubt.kind, []).append((name, doubt))
    warnings = []
    for (name, doubt), *others in by_kind.values():
        more = f" and {len(others):,} more of the {len(names):,} scans" if others else ""
        finding = doubt.finding if name is None else f"{name}{more}: {doubt.finding}"
        if not doubt.overruled and 1 + len(others) > doubt.tolerated * len(names):
            raise ValueError(f"{finding} {doubt.remedy}")
        warnings.append(finding)
    for finding in warnings:
        logging.getLogger("evenbatch").warning("%s", finding)
