"""Refuse a field that may say what is to be learnt, where its reader has not followed it."""

import re
from collections.abc import Mapping
from typing import Any

from evenbatch._support.reading.text import Fault, shown

_LIKE_A_MARK = re.compile(
    r"(.*[_ -])?(is|do|no|use|should)?(loss(es)?|weights?|masks?|masked|train|trained|trainable|training|learn"
    r"|learnable|supervised?)([_ -]?(mask|weights?|scale|details?|flag|on([_ -].*)?))?|(is_)?(skip|ignore|exclude)d?"
)


def is_blank(value: Any) -> bool:
    return value in (None, [], {}) or (isinstance(value, str) and value.strip() in ("", "[]", "{}"))


def refuse_unread_marks(fields: Mapping[str, Any], how: str = "pass") -> None:
    """The names are in lower case. `how` leads up to the flag that passes over one."""
    for name, value in fields.items():
        if _LIKE_A_MARK.fullmatch(name) and not is_blank(value):
            raise Fault(
                f"{shown(name)} may say what is to be learnt, and is not understood. Mark an answer that is not with "
                f'"weight": 0, or tokens with "labels" of -100. If it does not, {how} --ignore {shown(name)}.'
            )
