"""Normalise transcripts, and spell them in a plain list of labels. `_alphabet.py` does so for a model's tokenizer."""

import logging
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

_log = logging.getLogger("evenbatch")


def normalised(text: str, labels: Sequence[str], english: bool) -> str:
    if not english:
        return text.strip().lower()
    table = {mark: " " for mark in string.punctuation + "\u2013\u2014\u201c\u201d" if mark not in labels}
    table |= {"+": " plus ", "&": " and ", "%": " percent "}
    bare = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return " ".join(bare.casefold().replace("\u2019", "'").translate(str.maketrans(table)).split())


def tokenized(texts: list[str], labels: Sequence[str], unknown: int, blank: int) -> list[list[int]]:
    """A label of several characters stands for a whole word."""
    ids = {label: at for at, label in enumerate(labels)}
    pieces = [
        [part for word in text.split(" ") for part in [" ", *([word] if word in ids else word)]][1:] for text in texts
    ]
    if lacking := Counter(part for parts in pieces for part in parts if part not in ids):
        _log.warning("Characters with no label, and their counts: %s", dict(lacking.most_common(30)))
    return [[token for part in parts if (token := ids.get(part, unknown)) != blank] for parts in pieces]
