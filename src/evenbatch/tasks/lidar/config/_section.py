"""Take values out of one part of a config, and refuse by name whatever is wrong or is left over."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from evenbatch._support.reading.text import Fault, shown

Row = tuple[float, ...]
NEEDED: Any = object()
# Weights are trained for their model's parts, so for these it is no use to be told of a value that is supported.
_INSTEAD = {
    "FPN": "Use the config of the same data set that has secfpn in its name, with its own checkpoint",
    "DCNSeparateHead": "Use the config that has no dcn in its name, with its own checkpoint",
}


def kind_of(name: object) -> str:
    """A `type`, without the package that may come before it."""
    return str(name).removeprefix("mmdet3d.").removeprefix("mmdet.")


class Section:
    """As a context manager, it refuses on exit any setting that was not taken."""

    def __init__(self, name: str, values: object) -> None:
        if not isinstance(values, Mapping):
            raise Fault(f"{name} is {shown(values)}. Give a mapping of settings.")
        self.name, self._left = name, {key: value for key, value in values.items() if key != "_scope_"}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and (left := [key for key, value in self._left.items() if value is not None]):
            raise Fault(f"{self.name}.{left[0]} is not supported. Leave it out.")

    def take(self, key: str, default: Any = NEEDED) -> Any:
        value = self._left.pop(key, None)
        if value is None and default is NEEDED:
            raise Fault(f"{self.name}.{key} is missing. Add it.")
        return default if value is None else value

    def left(self) -> list[Any]:
        """The keys that have not been taken."""
        return list(self._left)

    def unused(self, *keys: str) -> None:
        """These settings change no result in mmdet3d either."""
        for key in keys:
            self.take(key, None)

    def wrong(self, key: str, value: object, wanted: str) -> Fault:
        return Fault(f"{self.name}.{key} is {shown(value)}, which is not supported. Give {wanted}.")

    def choice(self, key: str, *choices: Any, default: Any = NEEDED) -> Any:
        value = self.take(key, default)
        value = kind_of(value) if key == "type" else value
        value = list(value) if isinstance(value, tuple) else value
        if key == "type" and value not in choices:
            instead = _INSTEAD.get(str(value), f"Use a config that has {' or '.join(map(repr, choices))} there")
            raise Fault(f"{self.name}.type is {shown(value)}, which is not supported. {instead}.")
        if value not in choices:
            raise self.wrong(key, value, " or ".join(map(repr, choices)))
        return value

    def fixed(self, **values: Any) -> None:
        """These settings may be left out, or have these values."""
        for key, value in values.items():
            self.choice(key, value, default=value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, True, False, default=default))

    def part(self, key: str, kind: str | None = None, default: Any = NEEDED) -> "Section":
        part = Section(f"{self.name}.{key}", self.take(key, default))
        if kind is not None:
            part.choice("type", kind, default=kind)
        return part

    def number(self, key: str, default: Any = NEEDED, least: float = -math.inf, most: float = math.inf) -> float:
        return self.checked(key, self.take(key, default), least, most)

    def whole(self, key: str, default: Any = NEEDED, least: int = 1, most: int = 1 << 24) -> int:
        return int(self.checked(key, self.take(key, default), least, most, whole=True))

    def numbers(self, key: str, count: int | range, default: Any = NEEDED, least: float = -1e6) -> tuple[float, ...]:
        return self.row(key, self.take(key, default), count, least)

    def wholes(self, key: str, count: int | range, least: int, most: int, default: Any = NEEDED) -> tuple[int, ...]:
        values = self.listed(key, self.take(key, default), count)
        return tuple(int(self.checked(key, value, least, most, whole=True)) for value in values)

    def row(self, key: str, values: object, count: int | range, least: float = -1e6) -> tuple[float, ...]:
        return tuple(self.checked(key, value, least, 1e6) for value in self.listed(key, values, count))

    def listed(self, key: str, values: object, count: int | range) -> list[Any]:
        counts = range(count, count + 1) if isinstance(count, int) else count
        if not isinstance(values, list | tuple) or len(values) not in counts:
            raise self.wrong(key, values, f"a list of {counts[0]}" + f" to {counts[-1]}" * (len(counts) > 1))
        return list(values)

    def checked(self, key: str, value: Any, least: float, most: float, whole: bool = False) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            number = float(value)  # YAML reads 1e-3 as text
            if least <= number <= most and math.isfinite(number) and (number.is_integer() or not whole):
                return number
        raise self.wrong(key, value, f"a {'whole ' * whole}number from {least:,.10g} to {most:,.10g}")
