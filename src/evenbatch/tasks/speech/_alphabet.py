"""Fit transcripts to the characters that a model has."""

import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

_log = logging.getLogger("evenbatch")
_APOSTROPHES = str.maketrans("\u2019\u02bc", "''")


class Alphabet:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._shouts = self._has("A") and not self._has("a")

    def labels(self, texts: Sequence[str]) -> list[list[int]]:
        """Letters take the model's case. Characters that it lacks are left out, and reported."""
        return [self._ids(text) for text in self._fitted(texts, keep_words=False)]

    def comparable(self, texts: Sequence[str]) -> list[str]:
        """References to score against. Case and punctuation that the model lacks are not held against it."""
        return [text.lower() for text in self._fitted(texts, keep_words=True)]

    def text(self, frames: list[int]) -> str:
        """Collapse each frame's best token. A model that has only capitals gives lower case."""
        text = " ".join(self._tokenizer.decode(frames, clean_up_tokenization_spaces=False).split())
        return text.lower() if self._shouts else text

    def _fitted(self, texts: Sequence[str], keep_words: bool) -> list[str]:
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        table, lacking = {}, Counter[str]()
        for letter, count in Counter("".join(texts)).items():
            forms = [letter, letter.translate(_APOSTROPHES), letter.upper(), letter.lower()]
            fitted = " " if letter.isspace() else next(filter(self._has, forms), None)
            if fitted is None:
                lacking[letter] = count
                kind = unicodedata.category(letter)
                fitted = " " if kind == "Pd" or letter == "/" else letter * (keep_words and kind[0] != "P")
            table[ord(letter)] = fitted
        if lacking:
            listed = ", ".join(f"{letter!r} ({count:,})" for letter, count in lacking.most_common(30))
            fate = "All but punctuation count as errors" if keep_words else "They are left out of the transcripts"
            _log.warning("The model lacks %d characters: %s. %s.", len(lacking), listed, fate)
        return [" ".join(text.translate(table).split()) for text in texts]

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _has(self, letters: str) -> bool:
        return bool(ids := self._ids(letters)) and self._tokenizer.unk_token_id not in ids


def tokenizer_for(texts: Iterable[str]) -> Any:
    """A vocabulary of the texts' characters in lower case, with no punctuation but the apostrophe."""
    found = set(unicodedata.normalize("NFC", "".join(texts)).lower().translate(_APOSTROPHES)) - {"|"}
    letters = sorted(letter for letter in found if letter == "'" or unicodedata.category(letter)[0] not in "PZC")
    with TemporaryDirectory() as folder:
        path = Path(folder, "vocab.json")
        path.write_text(json.dumps({token: number for number, token in enumerate(["<pad>", "<unk>", "|", *letters])}))
        return transformers.Wav2Vec2CTCTokenizer(str(path), bos_token=None, eos_token=None)
