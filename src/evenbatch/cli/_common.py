"""What the commands of all tasks share: quiet libraries, and one rank printing the result."""

import json
import os
import sys
import unicodedata
from collections.abc import Mapping
from typing import Any

OVERSIZE = "Raise --budget, or pass --oversize drop or --oversize alone."


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def quieten() -> None:
    """Keep transformers' advice and loading bars off the terminal. Call it after the task has been imported."""
    from transformers.utils import logging

    logs: Any = logging
    logs.set_verbosity_error()
    if not sys.stderr.isatty():
        logs.disable_progress_bar()


def printable(text: str) -> str:
    """The text as it was typed, but for what would steer a terminal, break a line, or fail to encode."""
    return "".join("?" if _is_control(letter) else letter for letter in text)


def _is_control(letter: str) -> bool:
    is_override = unicodedata.bidirectional(letter) in ("LRO", "RLO")  # it would show what follows in another order
    return is_override or unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp")


def report(result: Mapping[str, Any], as_json: bool, text: str | None = None) -> None:
    """Print `result` as JSON. Otherwise print `text`, or else a line for each entry."""
    if is_first_rank():
        print(json.dumps(result) if as_json else "\n".join(_lines(result)) if text is None else text)


def _lines(result: Mapping[str, Any], above: str = "") -> list[str]:
    lines = []
    for name, value in result.items():
        label = above + name.replace("_", " ")
        if isinstance(value, Mapping):
            lines += _lines(value, label + " ")
        elif value is not None:
            style = {float: ",.4f", int: ","}.get(type(value), "")
            lines.append(f"{label}: {value:{style}}")
    return lines
