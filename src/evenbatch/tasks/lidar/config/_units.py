"""How the user's scans differ from those that the model takes. mmdet3d has no such settings, so the keys are ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from evenbatch.tasks.lidar.config._section import Section

_PREFIX = "evenbatch_"
_LIMITS = {"intensity_scale": (0, 1e12), "length_scale": (1e-12, 1e12), "z_shift": (-1e6, 1e6)}


@dataclass(frozen=True)
class Units:
    """`stated` names those that the user gave just now, as against a default or what a run has kept."""

    intensity_scale: float = 1
    length_scale: float = 1
    z_shift: float = 0  # metres, added to the points after scaling. Labels and boxes stay in the user's frame
    stated: frozenset[str] = field(default=frozenset(), compare=False)

    def stating(self, values: Mapping[str, float | None]) -> "Units":
        """With each value that is not None in place of its own."""
        given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            least, most = _LIMITS[name]
            if not least <= value <= most:
                wanted = "in metres" if least < 0 else "over 0"
                raise ValueError(f"{name} is {value}. Pass a finite number {wanted}.")
        return replace(self, **given, stated=self.stated.union(given))

    def over(self, kept: "Units") -> "Units":
        """The stated ones, and `kept` for the rest."""
        return kept.stating({name: getattr(self, name) for name in self.stated})

    def as_settings(self) -> dict[str, float]:
        """Those that change a scan, as a config holds them."""
        return {_PREFIX + name: getattr(self, name) for name in _LIMITS if getattr(self, name) != getattr(Units, name)}


def units_of(document: Mapping[str, Any], stated: bool) -> Units:
    settings = Section("the config", document)
    given = [name for name in _LIMITS if document.get(_PREFIX + name) is not None]
    values = {name: settings.number(_PREFIX + name, None, *_LIMITS[name]) for name in given}
    units = Units().stating(values)
    return units if stated else replace(units, stated=frozenset())
