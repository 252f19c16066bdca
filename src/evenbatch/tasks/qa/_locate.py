"""Find an answer in its context, when its offset is missing or wrong."""

import re
import unicodedata
from collections.abc import Iterator

from evenbatch.tasks.qa._scripts import UNSPACED

_UNSPACED = re.compile(f"[{UNSPACED}]")
Place = tuple[int, int]


def places_of(text: str, context: str, start: int | None) -> list[Place]:
    """The likeliest places of `text`, the nearest to `start` first.

    An offset that is right is kept. Otherwise whole words go before parts of words, so "ten" is not found in
    "patented", and the same letter case goes before another.
    """
    if start is not None and context.startswith(text, start):
        return [(start, start + len(text))]
    exact = list(_occurrences(text, context, re.NOFLAG))
    places = [place for place in exact if _is_whole(context, place)]
    if not places:
        any_case = _occurrences(text, context, re.IGNORECASE)
        places = [place for place in any_case if _is_whole(context, place)] or exact
    return sorted(places, key=lambda place: abs(place[0] - (start or 0)))


def nearest_characters(text: str, context: str, start: int | None) -> list[Place]:
    """As `places_of`, by the rule of stored runs whose identity lacks "whole words". They resume only with it."""
    start = start or 0
    if starts := [at for at in (context.find(text, start), context.rfind(text, 0, start + len(text))) if at >= 0]:
        places = [(at, at + len(text)) for at in starts]
    else:
        places = list(_occurrences(text, context, re.NOFLAG))
    return sorted(places, key=lambda place: abs(place[0] - start))[:1]


def _occurrences(text: str, context: str, flags: int) -> Iterator[Place]:
    """Any white space matches any other, as line ends may have been changed."""
    pattern = r"\s+".join(map(re.escape, text.split()))
    return (match.span(1) for match in re.finditer(f"(?=({pattern}))", context, flags))


def _is_whole(context: str, place: Place) -> bool:
    return not any(0 < at < len(context) and _is_letter(context[at - 1]) and _is_letter(context[at]) for at in place)


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)
