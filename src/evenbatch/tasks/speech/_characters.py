"""Normalise transcripts, and spell them in a plain list of labels. `_alphabet.py` does so for a model's tokenizer."""

import logging
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

from evenbatch._support.reading.text import shown
from evenbatch.tasks.speech._spoken import without_tags

_log = logging.getLogger("evenbatch")


def normalised(text: str, labels: Sequence[str], english: bool) -> str:
    if not english:
        return text.strip().lower()
    table = {mark: " " for mark in string.punctuation + "\u2013\u2014\u201c\u201d" if mark not in labels}
    table |= {"+": " plus ", "&": " and ", "%": " percent "}
    bare = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    pieces = re.split(r"(\[\S+\]|<\S+>)", without_tags(bare.casefold().replace("\u2019", "'"), labels))
    said = " ".join(piece if piece in labels else piece.translate(str.maketrans(table)) for piece in pieces)
    if digits := [letter for letter in said if letter.isdigit() and letter not in labels]:
        raise ValueError(
            f"The transcript {shown(text)} has the digit {digits[0]}, which is not a label, so its number would be "
            "lost. Spell the numbers out, add the digits to labels, or pass a function as parser."
        )
    return " ".join(said.split())


def tokenized(texts: list[str], labels: Sequence[str], unknown: int, blank: int) -> list[list[int]]:
    """A label of several characters stands for a whole word."""
    ids = {label: at for at, label in enumerate(labels)}
    pieces = [
        [part for word in text.split(" ") for part in [" ", *([word] if word in ids else word)]][1:] for text in texts
    ]
    if lacking := Counter(part for parts in pieces for part in parts if part not in ids):
        if unknown == blank and (spoken := [part for part, _ in lacking.most_common() if part.isalnum()]):
            raise ValueError(
                f"The transcripts have letters or digits that are not labels, such as {' '.join(spoken[:12])}, so "
                "their words would be learnt without them. Add them to labels, pass normalize=True if only their case "
                "differs (normalize_transcripts in a config), or pass an unk_index."
            )
        _log.warning("Characters with no label, and their counts: %s", dict(lacking.most_common(30)))
    return [[token for part in parts if (token := ids.get(part, unknown)) != blank] for parts in pieces]
