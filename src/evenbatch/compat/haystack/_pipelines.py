"""Fit a reader into Haystack's own pipelines, in a program that uses them.

A pipeline takes only subclasses of Haystack's nodes, and its later nodes expect Haystack's own answers. Haystack is
never imported here, as that takes seconds, and fails under transformers 5. Its classes are used if they are loaded.
"""

import sys
from functools import cache
from types import ModuleType
from typing import Any

from evenbatch.compat.haystack import _schema


def schema_in_use() -> ModuleType:
    """The module whose `Answer` and `Span` a reader returns."""
    return sys.modules.get("haystack.schema", _schema)


def as_node(reader_class: type) -> type:
    """The class itself or, where Haystack is in use, one that is its `BaseReader` too."""
    base = getattr(sys.modules.get("haystack.nodes.reader.base"), "BaseReader", None)
    return reader_class if base is None or issubclass(reader_class, base) else _joined(reader_class, base)


@cache
def _joined(reader_class: type, base: type) -> type:
    def reduce(reader: object) -> tuple[Any, ...]:
        """pickle cannot find this class by its name."""
        return _blank, (reader_class,), vars(reader)

    members = {"__module__": reader_class.__module__, "__doc__": reader_class.__doc__, "__reduce__": reduce}
    return type(reader_class.__name__, (reader_class, base), members)


def _blank(reader_class: type) -> object:
    return object.__new__(as_node(reader_class))
