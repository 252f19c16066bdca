"""Turn transcripts into a model's labels, and its frames into words.

Labels and references share one normaliser, and a reference is what its labels decode to. So a model that gives exactly
its labels makes no error, in any script.
"""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenbatch.tasks.speech._spoken import (
    APOSTROPHES,
    NUMBER_MARK,
    UNSPACED,
    is_silent,
    plain,
    splits_words,
    tags_in,
    without_quotes,
    without_tags,
)

_log = logging.getLogger("evenbatch")
_TAG = re.compile(r"<.+>|\[.+\]|\{.+\}|\(.+\)")


class Spelling(NamedTuple):
    """A word in the model's characters."""

    known: str  # without those that the model lacks
    whole: str  # with them, unless they are silent
    lacking: tuple[str, ...]  # what is spoken and is not in `known`


class Span(NamedTuple):
    """A word of a transcript, and which of the tokens make it up."""

    word: str
    first: int
    last: int
    spaced: bool  # from the word before it


class Alphabet:
    def __init__(self, tokenizer: Any, size: int | None = None) -> None:
        """`size` is that of the model's head. A tokenizer may have more tokens, which the model cannot give."""
        self._tokenizer, self._size, self._subwords = tokenizer, size, tokenizer.is_fast
        self._phonemes = hasattr(tokenizer, "phone_delimiter_token")  # whose tokens are written apart
        self._ids = {token: at for token, at in tokenizer.get_vocab().items() if size is None or at < size}
        self._tokens = {at: token for token, at in self._ids.items()}
        delimiter = getattr(tokenizer, "word_delimiter_token", None) if not self._subwords else None
        self._space = self._ids.get(delimiter, None if self._subwords or self._phonemes else self._ids.get(" "))
        special = {*tokenizer.all_special_tokens, delimiter} - {tokenizer.unk_token}
        self._spelling, self._letter, self._encoded = cache(self._spell), cache(self._fit), cache(self._encode)
        self._piece = cache(self._text_of)

        named = [token for token in self._ids if token not in special]
        letters = {letter for token in named if not _TAG.fullmatch(token) for letter in token}
        capitals, small = any(map(str.isupper, letters)), any(one.islower() for one in letters - {"ß"})
        self.has_only_capitals = capitals and (not small or ("A" in letters and "a" not in letters))
        self._lowered = not self._phonemes and (self.has_only_capitals or getattr(tokenizer, "do_lower_case", False))
        # A token such as tʃ or [noise] is kept whole, as its characters need not be tokens.
        whole = [token for token in named if len(token) > 1 and (_TAG.fullmatch(token) or not self._subwords)]
        self._whole: dict[str, str] = {token.lower(): token for token in whole} | {token: token for token in whole}
        names = "|".join(map(re.escape, sorted(whole, key=len, reverse=True))) or "(?!)"
        self._pieces = re.compile(f"({names})", 0 if capitals and small else re.IGNORECASE)

    def __reduce__(self) -> tuple[Any, ...]:
        """The caches cannot be pickled, and a task may be sent to another process."""
        return Alphabet, (self._tokenizer, self._size)

    def labels(self, text: str) -> list[int]:
        """Letters take the model's case. Characters that it lacks are left out."""
        return self._labels(" ".join(word.known for word in self._spelt(text)))

    def reference(self, text: str) -> str:
        """What to score against. Case, and punctuation that the model lacks, are not held against it."""
        words = " ".join(word.whole for word in self._spelt(text)).split()
        said = (self.text(self._labels(word)) if self._spelling(word).known == word else word for word in words)
        apart = self._subwords or self._phonemes or self._space is not None
        return plain((" " if apart else "").join(filter(None, said)))

    def lacking(self, text: str) -> list[str]:
        """What is spoken, and its labels leave out: characters, and the marks in numbers with the digit after each."""
        return [piece for word in self._spelt(text) for piece in word.lacking]

    def report_tags(self, texts: Sequence[str]) -> None:
        if tags := Counter(tag for text in texts for tag in tags_in(text) if tag.lower() not in self._whole):
            listed = ", ".join(f"{tag!r} ({count:,})" for tag, count in tags.most_common(30))
            _log.warning("Tags that the model has no token for, which stand for no words: %s.", listed)

    def runs(self, frames: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """CTC's collapse of each frame's best token: where each token's frames start, and where they stop."""
        starts = np.flatnonzero(np.diff(frames, prepend=-1))
        kept = frames[starts] != self._tokenizer.pad_token_id
        return starts[kept], np.append(starts[1:], len(frames))[: len(starts)][kept]

    def text(self, tokens: Sequence[int]) -> str:
        """A model that has only capitals gives lower case."""
        return "".join(" " * span.spaced + span.word for span in self.words(tokens)).strip()

    def words(self, tokens: Sequence[int]) -> Iterator[Span]:
        """In a script or a vocabulary with no spaces, each token counts as a word."""
        groups: list[tuple[list[int], bool]] = []
        spaced = alone = False
        for at, token in enumerate(tokens):
            piece = self._piece(token)
            spaced = spaced or self._phonemes or piece[:1].isspace()
            if piece.strip():
                unspaced = not (self._subwords or self._space is not None) or bool(UNSPACED.match(piece.strip()))
                if spaced or unspaced or alone or not groups:
                    groups.append(([], spaced))
                groups[-1][0].append(at)
                spaced, alone = piece[-1].isspace(), unspaced
        for places, spaced in groups:
            names = [self._tokens.get(tokens[at], self._tokenizer.unk_token or "") for at in places]
            word = (self._tokenizer.convert_tokens_to_string(names) if self._subwords else "".join(names)).strip()
            yield Span(word.lower() if self._lowered else word, places[0], places[-1], spaced)

    def _text_of(self, token: int) -> str:
        """What a token adds to a text. A subword says whether it starts a word only when it follows another."""
        name = self._tokens.get(token, self._tokenizer.unk_token or "")
        if self._subwords:
            return self._tokenizer.convert_tokens_to_string(["a", name])[1:]
        return " " if token == self._space else name

    def _spelt(self, text: str) -> list[Spelling]:
        text = without_tags(unicodedata.normalize("NFC", text), self._whole)
        if not self._has(","):  # a model that writes punctuation may write quotation marks too
            text = without_quotes(text)
        if self._phonemes and self._tokenizer.do_phonemize:
            text = self._tokenizer.phonemize(text.lower())
        return [self._spelling(word) for word in text.split()]

    def _spell(self, word: str) -> Spelling:
        known = whole = ""
        lacking = []
        if "Σ" in word and not self._has("Σ"):
            word = re.sub(r"(?<=\w)Σ\b", "ς", word)
        marks, start = {match.start(): match[0] for match in NUMBER_MARK.finditer(word)}, 0
        for number, piece in enumerate(self._pieces.split(word)):
            if number % 2:
                token = self._whole.get(piece if piece in self._whole else piece.lower(), str(piece))
                known, whole = known + token, whole + token
            else:
                for at, letter in enumerate(piece, start):
                    if (fitted := self._letter(letter)) is not None:
                        known, whole = known + fitted, whole + fitted
                    elif at in marks or not (is_silent(letter) or splits_words(word, at)):
                        whole += letter
                        lacking.append(marks.get(at, letter))
                    elif splits_words(word, at):
                        known, whole = known + " ", whole + " "
            start += len(piece)
        return Spelling(known, whole, tuple(lacking))

    def _fit(self, letter: str) -> str | None:
        if not self._phonemes and self._space is not None and letter == self._tokens[self._space]:
            return " "
        cases = [letter, letter.translate(APOSTROPHES), letter.upper(), plain(letter), plain(letter).upper()]
        cases.append(letter.casefold())
        if unicodedata.east_asian_width(letter) == "F" and letter.isalnum():  # as typed among Chinese or Japanese
            narrow = unicodedata.normalize("NFKC", letter)
            cases += [narrow, narrow.upper(), narrow.lower()]
        decomposed = (unicodedata.normalize("NFD", form) for form in cases)  # a vocabulary may be of Hangul's parts
        return next(filter(self._has, [*cases, *decomposed]), None)

    def _has(self, letters: str) -> bool:
        ids = self._encoded(letters)
        unknown = self._tokenizer.unk_token_id in ids and self._tokenizer.unk_token not in letters
        return bool(ids) and not unknown and all(one in self._tokens for one in ids)

    def _labels(self, text: str) -> list[int]:
        if self._subwords:
            ids = self._encode(" ".join(text.split()))
        else:  # a word at a time, as the tokenizer would swallow a space beside a token of several characters
            gap = [] if self._space is None or self._phonemes else [self._space]
            ids = [one for word in text.split() for one in (*gap, *self._encoded(word))][len(gap) :]
        return [one for one in ids if one != self._tokenizer.pad_token_id]

    def _encode(self, text: str) -> list[int]:
        if not self._phonemes:
            return self._tokenizer.encode(text, add_special_tokens=False)
        pieces = self._pieces.split(text)  # `encode` would take the phonemes for spelling
        tokens = [token for at, piece in enumerate(pieces) for token in ([piece] if at % 2 else piece)]
        return self._tokenizer.convert_tokens_to_ids(tokens)
