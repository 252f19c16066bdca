"""Read JSON Lines, such as a NeMo manifest, or one JSON list. A field that is a list gives its length."""

import json
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from evenbatch._support.reading.records import json_records
from evenbatch._support.reading.sizes._numbers import Numbers, is_number, not_a_size
from evenbatch._support.reading.sizes._table import Choice, Table, words
from evenbatch._support.reading.text import Fault

_HEAD = 200
_CHUNK = 1 << 14


def read_json(blocks: Iterator[str], choice: Choice) -> Table:
    records, unit = json_records(blocks)
    head = list(islice(records, _HEAD))
    keys = _keys([record for _, record in head if isinstance(record, dict)], choice)
    columns, places = [Numbers(unit, typed=True) for _ in keys], array("q")
    rows = ((place, [_cell(record, key, unit, place) for key in keys]) for place, record in chain(head, records))
    while chunk := list(islice(rows, _CHUNK)):
        numbers = [place for place, _ in chunk]
        for at, column in enumerate(columns):
            column.extend([cells[at] for _, cells in chunk], numbers)
        places.fromlist(numbers)
    return Table(keys[0], [column.finished() for column in columns], unit, places)


def _keys(objects: list[dict[str, Any]], choice: Choice) -> list[str | None]:
    """The keys to read, or None where each record is itself a size."""
    if not objects:
        choice.among(["1"], [0])
        return [None]
    fields: dict[str, tuple[str, list[Any]]] = {}
    for record in objects:
        for key, value in record.items():
            fields.setdefault(words(key), (key, []))[1].extend([] if value is None else [value])
    names, seen = [key for key, _ in fields.values()], [values for _, values in fields.values()]
    numeric = [at for at, values in enumerate(seen) if values and 2 * sum(map(_is_size, values)) >= len(values)]
    lists = [at for at, values in enumerate(seen) if values and isinstance(values[0], list)]
    nemo = list(fields).index("duration") if {"audio filepath", "duration"} <= fields.keys() else None
    return [names[at] for at in choice.among(names, numeric or lists, nemo)]


def _is_size(value: object) -> bool:
    return type(value) in (int, float) or (isinstance(value, str) and is_number(value))


def _cell(record: Any, key: str | None, unit: str, place: int) -> str:
    if key is None:
        value = record
    elif not isinstance(record, dict):
        raise Fault("this is not an object, as the others are. Correct it, or remove it.", f"{unit} {place}")
    elif (value := record.get(key)) is None:
        value = next((value for name, value in record.items() if words(name) == words(key)), None)
    if isinstance(value, list) and key is not None:
        return str(len(value))
    if type(value) not in (int, float, str):
        raise not_a_size(value if value is None else json.dumps(value), f"{unit} {place}")
    return str(value)
