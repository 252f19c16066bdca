"""Take an encoder's nested output apart into one record an item, and put other items' records together the same way.

A column is a place in the output that has something for each item: a tensor with a row for each, or a sequence with an
entry for each. Which it is, is decided from all ranks' outlines together.

torch's pytree and optree open only the exact types registered with them. A user's dataclass, a subclass of dict or
list, or a UserDict such as transformers' `BatchFeature` would be one leaf, and registering it changes it for the
whole process. So the walk is written here.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from evenbatch.distributed._exchange import Spec

Path = tuple[Any, ...]
_DEEPEST = 32


def children_of(node: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, Spec | type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def leaves_of(node: Any) -> list[Any]:
    children = children_of(node)
    return [node] if children is None else [leaf for child in children.values() for leaf in leaves_of(child)]


def outline_of(node: Any, depth: int = 0) -> Any:
    """The same nesting in plain containers, with a spec for each tensor."""
    if depth > _DEEPEST:
        raise ValueError(f"The encoder's output is nested over {_DEEPEST} deep. Return a flatter one.")
    if (children := children_of(node)) is None:
        if not isinstance(node, Tensor | str | float | int | None):
            raise ValueError(f"The encoder returned a {type(node).__name__}. Return tensors in lists, tuples or dicts.")
        return Spec.of(node) if isinstance(node, Tensor) else node
    inner = {key: outline_of(child, depth + 1) for key, child in children.items()}
    return (
        list(inner.values()) if isinstance(node, list) else tuple(inner.values()) if isinstance(node, tuple) else inner
    )


def columns_of(outlines: Sequence[Any], counts: Sequence[int], listed: bool, path: Path = ()) -> Iterator[Path]:
    """If the items came as a list, or `listed`, a list that could be of layers or of items is of items."""
    first, pairs = outlines[0], list(zip(outlines, counts, strict=True))
    place = "output" + "".join(f"[{key!r}]" for key in path)
    by_rows = all(
        leaf.shape[:1] == (count,) for node, count in pairs for leaf in leaves_of(node) if isinstance(leaf, Spec)
    )
    an_entry_each = all(isinstance(node, list | tuple) and len(node) == count for node, count in pairs)
    counts_differ = len(set(counts)) > 1
    entries = [entry for node in outlines for entry in node] if an_entry_each else []
    are_alike = len(set(map(_form, entries))) <= 1
    holds_lists = any(isinstance(entry, list) for entry in entries)
    # A pair of fields has an entry for each item, too, whenever every rank has two items.
    are_fields = not counts_differ and holds_lists and (isinstance(first, tuple) or not are_alike)
    if an_entry_each and not are_fields and (not by_rows or counts_differ or (listed and isinstance(first, list))):
        if not are_alike:
            raise ValueError(f"The entries of the encoder's {place} are nested in different ways. Make them alike.")
        if holds_lists and isinstance(first, tuple):
            raise ValueError(f"The encoder's {place} is a tuple with a list for each item. Return a list of them.")
        yield path
    elif all(isinstance(node, Spec) for node in outlines):
        if not by_rows or len({(node.shape[1:], node.dtype) for node in outlines}) > 1:
            raise ValueError(
                f"The encoder's {place} has shapes {[node.shape for node in outlines][:8]} for {list(counts)[:8]} "
                "items, so it cannot be split by item. Return a row of one shape and type for each, or a list."
            )
        yield path
    elif len({_form(node, deep=False) for node in outlines}) > 1:
        raise ValueError(f"The encoder's {place} differs in form between ranks. Call it alike on all.")
    else:
        for key in children_of(first) or {}:
            yield from columns_of([node[key] for node in outlines], counts, listed, (*path, key))


def records_of(output: Any, columns: list[Path], count: int) -> list[list[Any]]:
    """For each item, the leaves of all its columns. It serves an output or its outline."""
    records: list[list[Any]] = [[] for _ in range(count)]
    for column in (at(output, path) for path in columns):
        for record, entry in zip(
            records, column.unbind() if isinstance(column, Tensor | Spec) else column, strict=True
        ):
            record += leaves_of(entry)
    return records


def at(node: Any, path: Path) -> Any:
    for key in path:
        node = (children_of(node) or {})[key]
    return node


def replaced(node: Any, change: Callable[[Path, Any], Any], stop: Callable[[Path], bool], path: Path = ()) -> Any:
    """A copy in the same types, with `change` applied at each leaf, and wherever `stop` says."""
    if stop(path) or (children := children_of(node)) is None:
        return change(path, node)
    children = {key: replaced(child, change, stop, (*path, key)) for key, child in children.items()}
    kind: Any = type(node)
    if isinstance(node, list | tuple):
        return kind(*children.values()) if hasattr(node, "_fields") else kind(children.values())
    return kind(**children) if dataclasses.is_dataclass(node) else kind(children)


def _form(node: Any, deep: bool = True) -> Any:
    if (children := children_of(node)) is None:
        return isinstance(node, Spec)
    return tuple((key, deep and _form(child)) for key, child in children.items())
