"""Find a record's gold answers, in the columns that SQuAD, `datasets` and spreadsheets put them in.

A CSV cell holds a list as Python or NumPy prints it. Its literals are picked out and it is never evaluated, both for
safety and because NumPy puts no commas between strings, which Python would then join.
"""

import ast
import json
import re
import warnings
from typing import Any

from evenbatch._support.reading.text import Fault, shown

_TEXTS = ("answers", "answer", "answers.text", "answer_text", "answer text")
_STARTS = ("answer_start", "answers.answer_start", "answer start")
_PRINTED = re.compile(r"""\s*(?:\{\s*['"]|\[\s*(?:['"{]|\]\s*$))""")
_PIECE = re.compile(
    r"""dtype=[^)]*+|('(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")(\s*:)?|(?<![\w.])(-?\d+)|(\.\.\.|['"])"""
)


def is_impossible(fields: dict[str, Any]) -> bool:
    return str(fields.get("is_impossible")).strip().lower() in ("true", "1", "1.0", "yes")


def is_possible(fields: dict[str, Any]) -> bool:
    """Whether the record says outright that there is an answer."""
    return str(fields.get("is_impossible")).strip().lower() in ("false", "0", "0.0", "no")


def gold_in(fields: dict[str, Any], context: str) -> list[tuple[str, int | None]] | None:
    """Each answer's text and offset. None if the record does not say what its answers are."""
    if is_impossible(fields):
        return []
    if not (names := [name for name in _TEXTS if fields.get(name) is not None]):
        return [] if "answer" in fields else None  # an empty cell of a table is null in Parquet
    name, answers = names[0], fields[names[0]]
    starts = next((fields[column] for column in _STARTS if column in fields), None)
    # Under a singular heading, a cell that only looks like a list may be quoted from the context.
    if isinstance(answers, str) and _PRINTED.match(answers) and (name.startswith("answers") or answers not in context):
        answers = _cell(answers, name)
    if isinstance(answers, dict):
        columns = {key.casefold(): value for key, value in answers.items()}
        answers, starts = columns.get("text"), columns.get("answer_start")
    if isinstance(answers, str) or type(answers) is int:
        answers = [str(answers)]
    if not isinstance(answers, list):
        raise Fault(f'"{name}" is {shown(fields[name])}. Make it a list, and an empty one if there is no answer.')

    if isinstance(starts, str) and starts.lstrip().startswith("["):
        starts = _cell(starts, "answer_start")
    starts = [None] * len(answers) if starts in (None, "") else starts if isinstance(starts, list) else [starts]
    if len(starts) != len(answers):
        raise Fault(f"there are {len(answers)} answers and {len(starts)} offsets. Give each answer one.")
    return [_answer(answer, start) for answer, start in zip(answers, starts, strict=True)]


def _answer(answer: Any, start: Any) -> tuple[str, int | None]:
    if isinstance(answer, dict):
        fields = {key.casefold(): value for key, value in answer.items()}
        answer, start = fields.get("text"), fields.get("answer_start")
    if not isinstance(answer, str):
        raise Fault(f'an answer\'s "text" is {shown(answer)}. Make it a string.')
    try:
        # pandas writes 6.0 in a column that has an empty cell.
        given = re.sub(r"[.,]0$", "", start.strip()) if isinstance(start, str) else start
        return answer, None if given in (None, "") else min(max(int(given), 0), 1 << 40)
    except (ValueError, TypeError, OverflowError):
        raise Fault(f'"answer_start" is {shown(start)}. Make it a count of characters, or leave it out.') from None


def _cell(cell: str, name: str) -> Any:
    """A list, or a dict of lists."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    columns: dict[str | None, list[Any]] = {None: []}
    key = None
    try:
        if not cell.rstrip().endswith(("]", "}")):
            raise ValueError("it is cut short")
        with warnings.catch_warnings(action="error"):  # an escape that Python does not know
            for text, colon, digits, stray in _PIECE.findall(cell):
                if stray:
                    raise ValueError("it is cut short")
                if colon:
                    columns.setdefault(key := ast.literal_eval(text), [])
                elif text or digits:
                    columns[key].append(ast.literal_eval(text) if text else int(digits))
    except (ValueError, SyntaxError):
        raise Fault(f'"{name}" is {shown(cell)}, which is not a whole list. Correct it, or save as Parquet.') from None
    return columns[None] if key is None else {key: values for key, values in columns.items() if key}
