"""Refuse, by name, another project's arguments that we would otherwise ignore."""

from collections.abc import Mapping


def refuse(owner: str, arguments: Mapping[str, object]) -> None:
    """Each of `arguments` must be off: None, False or empty."""
    for name, value in arguments.items():
        if value is not None and value is not False and value != {}:
            raise ValueError(f"{owner} does not support {name}={value!r}. Leave {name} out.")
