"""Read JSON Lines, such as a manifest of NeMo or Lhotse, or one JSON list."""

import io
import json
from array import array
from itertools import chain, islice
from typing import Any

from evenbatch._support.reading import lhotse
from evenbatch._support.reading.headers import words
from evenbatch._support.reading.numbers import Numbers, is_number, not_a_size
from evenbatch._support.reading.records import json_records
from evenbatch._support.reading.sizes._choice import Choice, no_sizes
from evenbatch._support.reading.sizes._table import Table
from evenbatch._support.reading.text import Fault

_HEAD = 200
_CHUNK = 1 << 14


def read_json(text: io.TextIOWrapper, choice: Choice) -> Table:
    records, unit = json_records(text)
    head = list(islice(records, _HEAD))
    if head and isinstance(first := head[0][1], list) and first and isinstance(first[0], dict):  # a bare conversation
        raise no_sizes()
    keys, lists = _keys([record for _, record in head if isinstance(record, dict)], choice)
    columns, places = [Numbers(unit, typed=True) for _ in keys], array("q")
    rows = (
        (place, [_cell(record, key, key in lists, unit, place) for key in keys])
        for place, record in chain(head, records)
    )
    while chunk := list(islice(rows, _CHUNK)):
        numbers = [place for place, _ in chunk]
        for at, column in enumerate(columns):
            column.extend([cells[at] for _, cells in chunk], numbers)
        places.fromlist(numbers)
    return Table(keys[0], [column.finished() for column in columns], unit, places)


def _keys(objects: list[dict[str, Any]], choice: Choice) -> tuple[list[str | None], set[str]]:
    """The keys to read, or None where each record is itself a size, and the keys that hold lists."""
    if not objects:
        choice.among(["1"], [0])
        return [None], set()
    fields: dict[str, tuple[str, list[Any]]] = {}
    for record in objects:
        for key, value in (record | ({"duration": 0} if lhotse.is_mixed(record) else {})).items():
            fields.setdefault(words(key), (key, []))[1].extend([] if value is None else [value])
    names, seen = [key for key, _ in fields.values()], [values for _, values in fields.values()]
    numeric = [at for at, values in enumerate(seen) if values and 2 * sum(map(_is_size, values)) >= len(values)]
    lists = [at for at, values in enumerate(seen) if values and isinstance(values[0], list)]
    of_numbers = [at for at in lists if all(type(item) in (int, float) for item in seen[at][0])]
    timed = "duration" in fields and ("audio filepath" in fields or any(map(lhotse.is_lhotse, objects)))
    chosen = choice.with_lists(names, numeric, lists, of_numbers, list(fields).index("duration") if timed else None)
    return [names[at] for at in chosen], {names[at] for at in lists if at not in numeric}


def _is_size(value: object) -> bool:
    return type(value) in (int, float) or (isinstance(value, str) and is_number(value))


def _cell(record: Any, key: str | None, listed: bool, unit: str, place: int) -> str:
    if key is None:
        value = record
    elif not isinstance(record, dict):
        raise Fault("this is not an object, as the others are. Correct it, or remove it.", f"{unit} {place}")
    elif key == "duration" and lhotse.is_mixed(record):
        try:
            value = lhotse.duration_of(record)
        except (LookupError, TypeError, AttributeError, ValueError):
            value = None
    elif (value := record.get(key)) is None:
        value = next((value for name, value in record.items() if words(name) == words(key)), None)
    if isinstance(value, list) and listed:
        return str(len(value))
    if type(value) not in (int, float, str):
        raise not_a_size(value if value is None else json.dumps(value), f"{unit} {place}")
    return str(value)
