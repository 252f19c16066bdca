"""Refuse an option that belongs to another sampler or entry point, with a remedy in place of Python's bare error."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


@dataclass(frozen=True)
class ForeignOptions:
    """`neutral` has each option with the value that asks for nothing. `refusal` follows the option's name."""

    neutral: Mapping[str, Any]
    refusal: str

    def check(self, options: Mapping[str, Any]) -> None:
        for name, neutral in self.neutral.items():
            value = options.get(name)
            if value is not None and (neutral is None or value != neutral):
                raise ValueError(f"{name} {self.refusal}")

    def removed_from(self, options: Mapping[str, Any]) -> dict[str, Any]:
        self.check(options)
        return {name: value for name, value in options.items() if name not in self.neutral}

    def refused_by(self, kind: _Class) -> _Class:
        """A class decorator. The constructor's signature stays as it is."""
        plain = vars(kind)["__init__"]

        @wraps(plain)
        def checked(instance: Any, *arguments: Any, **options: Any) -> None:
            plain(instance, *arguments, **self.removed_from(options))

        kind.__init__ = checked  # type: ignore[misc]
        return kind
