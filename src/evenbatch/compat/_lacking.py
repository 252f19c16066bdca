"""Say so, and what to use, when a name of the original project is asked for and we lack it."""

import sys
from collections.abc import Callable, Mapping
from typing import NoReturn


def lacking(module: str, project: str, otherwise: str, instead: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """Return a module's `__getattr__`.

    Args:
        module: Its `__name__`.
        project: The original's name.
        otherwise: What to use for any name that `instead` does not have.
        instead: What to use, under the names that it stands for, with spaces between them.
    """

    def explain(name: str) -> NoReturn:
        advice = next((advice for names, advice in instead.items() if name in names.split()), otherwise)
        has = ", ".join(sorted(vars(sys.modules[module])["__all__"]))
        raise AttributeError(f"{module} has no {name}. It has only these of {project}'s names: {has}. {advice}")

    return explain
