"""Tell what in a transcript is spoken, from its punctuation and its tags."""

import re
import unicodedata
from collections.abc import Container

UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")  # kana and ideographs
NUMBER_MARK = re.compile(r"((?<=\d)[.,:/]\d|(?<![^\s(])[-.]\d)")  # as in 3.5, 10:30 and -4, with the digit after it
APOSTROPHES = str.maketrans("\u2019\u02bc", "''")

_READ_ALOUD = "%&@#\u2030\u00a7\u066a"  # which Unicode counts as punctuation
_ENDS_A_WORD = re.compile(r"[,.;:!?\u2026\u00a1\u00bf\u00ab\u00bb\u201c\u201d\u201e\u060c\u061b\u061f\u0964]")
_BRACKETED = re.compile(r"\[[^][]{1,80}\]|<[^<>]{1,80}>|\{[^{}]{1,80}\}|\([^()]{1,80}\)|\+\+\w{1,80}\+\+")
# 'em and boys' might pass for a pair, so straight marks count only where the second follows punctuation.
_QUOTED = re.compile(r"(?<!\w)(?:\u2018(.{1,500}?)\u2019|'(\w.{0,500}?[,.;!?])')(?!\w)")
_EVENT = re.compile(
    r"\b(?:nois[ey]s?|laugh(?:s|ter|ing)?|cough(?:s|ing)?|sighs?|breath(?:s|ing)?|music|applause|silence|pause"
    r"|inaudible|unintelligible|indistinct|crosstalk|clears throat|lip ?smack)\b",
    re.IGNORECASE,
)


def is_silent(letter: str) -> bool:
    """Punctuation, spaces and invisible marks, such as Persian's non-joiner."""
    kind = unicodedata.category(letter)
    return (kind[0] in "PZ" or kind in ("Cc", "Cf")) and letter not in _READ_ALOUD


def is_separator(letter: str) -> bool:
    return unicodedata.category(letter) == "Pd" or letter in "/|"


def splits_words(text: str, at: int) -> bool:
    """Whether the character at `at` leaves a space when it is dropped, as the comma of "cats,dogs" does."""
    ends_a_word = _ENDS_A_WORD.match(text, at) and not UNSPACED.search(text, max(at - 1, 0), at + 2)
    return is_separator(text[at]) or bool(ends_a_word and not text.startswith(("'", "\u2019"), at + 1))


def plain(text: str) -> str:
    """In lower case, with one kind of apostrophe. Turkish's İ would otherwise become two characters."""
    lower = unicodedata.normalize("NFC", text).replace("İ", "i").lower()
    return unicodedata.normalize("NFC", lower).translate(APOSTROPHES)


def tags_in(text: str) -> list[str]:
    """Notes such as [noise], <unk> and (laughs), which stand for no words."""
    return list(filter(_is_tag, _BRACKETED.findall(text)))


def without_tags(text: str, kept: Container[str] = ()) -> str:
    """`kept` has the tags that stay, in lower case."""
    return _BRACKETED.sub(lambda match: " " if _is_tag(match[0]) and match[0].lower() not in kept else match[0], text)


def without_quotes(text: str) -> str:
    """Single quotation marks, which would otherwise be learnt as apostrophes."""
    return _QUOTED.sub(lambda match: match[1] or match[2], text)


def _is_tag(bracketed: str) -> bool:
    """A phrase in brackets is read aloud, as is a word in parentheses, unless it names a sound."""
    words = bracketed[1:-1].split()
    if bracketed.startswith("("):
        return bool(_EVENT.fullmatch(" ".join(words)))
    return len(words) == 1 or (len(words) <= 4 and bool(_EVENT.search(bracketed)))


def spoken(text: str) -> str:
    """In lower case, with no tags, and no punctuation but apostrophes and the marks in numbers."""
    text = plain(without_quotes(without_tags(text)))
    marks = {match.start() for match in NUMBER_MARK.finditer(text)}

    def written(at: int, letter: str) -> str:
        if letter == "'" or at in marks:
            return letter
        return " " if letter.isspace() or splits_words(text, at) else "" if is_silent(letter) else letter

    return " ".join("".join(map(written, range(len(text)), text)).split())


def spoken_with_tags(text: str) -> str:
    """What `StoredRunTask`'s vocabulary was made of: tags are spelt out, and punctuation leaves no space or mark."""

    def written(letter: str) -> str:
        if letter.isspace() or is_separator(letter):
            return " "
        return "" if letter != "'" and (is_silent(letter) or letter in _READ_ALOUD) else letter

    return " ".join("".join(map(written, plain(text))).split())
