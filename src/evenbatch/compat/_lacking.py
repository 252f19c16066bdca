"""Say so, and what to use, when a name of the original project is asked for and we lack it."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn


def lacking(module: str, project: str, otherwise: str, instead: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """Return a module's `__getattr__`.

    Args:
        module: Its `__name__`.
        project: The original's name.
        otherwise: What to use for any name that `instead` does not have.
        instead: What to use, under the names that it stands for, with spaces between them.
    """

    def explain(name: str) -> NoReturn:
        advice = _advice(name, instead) or otherwise
        has = _listed(vars(sys.modules[module])["__all__"])
        raise AttributeError(f"{module} has no {name}. It has only these of {project}'s names: {has}. {advice}")

    return explain


class PartialType(type):
    """The type of a class that has only part of the original's attributes. Its `_instead` is as in `lacking`."""

    if not TYPE_CHECKING:  # which would otherwise take any name for an attribute

        def __getattr__(cls, name):
            return _inherited(super(), cls, name)


class Partial(metaclass=PartialType):
    """A base for such a class. It goes before a base that has a `__getattr__` of its own, such as `nn.Module`."""

    _instead: ClassVar[Mapping[str, str]] = {}

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return _inherited(super(), self, name)


def _inherited(parent: Any, owner: Any, name: str) -> Any:
    with suppress(AttributeError):
        return parent.__getattr__(name)
    kind = owner if isinstance(owner, type) else type(owner)
    if name.startswith("_"):
        raise AttributeError(f"{kind.__name__} has no attribute {name!r}")
    ours = [base for base in kind.__mro__ if base.__module__.startswith("evenbatch.")]
    names = {key for base in ours for key in (*vars(base), *vars(base).get("_member_names_", ()))}
    advice = _advice(name, getattr(kind, "_instead", {})) or "For the rest, use the original class."
    has = _listed(key for key in {*names, *vars(owner)} if not key.startswith("_"))
    raise AttributeError(f"evenbatch's {kind.__name__} has no {name}. It has only: {has}. {advice}")


def _advice(name: str, instead: Mapping[str, str]) -> str | None:
    return next((advice for names, advice in instead.items() if name in names.split()), None)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
