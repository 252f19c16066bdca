"""Exact match and F1, which compare the words of two answers.

By SQuAD's rule, words are in lower case, with no ASCII punctuation or English articles. With a language the rule is
MLQA's: no punctuation of any script, that language's articles, and each Chinese character as a word. Other scripts
that are written without spaces, which MLQA lacks, are split into characters in the same way.
"""

import logging
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from evenbatch.tasks.qa._squad import Question

_log = logging.getLogger("evenbatch")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = {
    "en": r"\b(?:an?|the)\b",
    "es": r"\b(?:un|una|unos|unas|el|la|los|las)\b",
    "de": r"\b(?:ein(?:e[nmsr]?)?|de[rnms]|die|das)\b",
    "vi": r"\b(?:của|là|cái|chiếc|những)\b",
    "ar": "\u0627\u0644",  # wherever it stands, as in MLQA
}
_HAN, _KANA = "\u4e00-\u9fa5", "\u3041-\u30ff\uff66-\uff9f"
_UNSPACED = {"zh": _HAN, "ja": f"{_HAN}{_KANA}\u3005", "th": "\u0e00-\u0e7f"}
UNSPACED = "".join(_UNSPACED.values())  # as ranges of a regular expression
_LANGUAGES = (*sorted([*_ARTICLES, *_UNSPACED, "hi"]), "other")
_PLAINLY = 0.2  # the share of gold answers at which a rule is plainly the wrong one


def scores(questions: Sequence[Question], answers: Sequence[str], *, language: str | None = None) -> dict[str, Any]:
    """Exact match and F1, from 0 to 100: over all the questions, and over the answerable and the unanswerable ones.

    Args:
        questions: Those that are not labelled are only counted, under `unlabelled`.
        answers: A text for each question, empty for no answer.
        language: Of the answers, for MLQA's rule: ar, de, en, es, hi, ja, th, vi, zh or other. By default SQuAD's rule.
    """
    language = language_of(language)
    if len(questions) != len(answers):
        raise ValueError(f"There are {len(questions)} questions and {len(answers)} answers. Give each question one.")
    if kinds := [type(answer).__name__ for answer in answers if not isinstance(answer, str)]:
        raise TypeError(f"answers holds a {kinds[0]}. Pass texts, such as [one.answer for one in predict(...)].")
    _warn_of_wrong_rule([one.answers[0] for one in questions if one.answers], language)
    pairs = zip(questions, answers, strict=True)
    scored = [(bool(one.answers), *matched(one.answers, answer, language)) for one, answer in pairs if one.labelled]
    parts = {
        name: [row for row in scored if row[0] is wanted]
        for name, wanted in (("answerable", True), ("unanswerable", False))
    }
    facts = {"unlabelled": len(questions) - len(scored), "language": language}
    result = _means(scored) if scored else {"questions": 0}
    result |= {name: _means(rows) for name, rows in parts.items() if rows}
    return result | {name: fact for name, fact in facts.items() if fact}


def language_of(given: str | None) -> str | None:
    """The code, without a region such as that of zh-CN."""
    code = given if given is None else re.split("[-_]", str(given).strip().lower())[0]
    if code is not None and code not in _LANGUAGES:
        known = ", ".join(_LANGUAGES[:-1])
        raise ValueError(f"The language is {given!r}. Pass one of {known}, or other for any with spaces between words.")
    return code


def matched(gold: Sequence[str], answer: str, language: str | None = None) -> tuple[float, float]:
    """Exact match and F1, from 0 to 1, each against the gold answer that suits it best."""
    given, wanted = _words(answer, language), [_words(text, language) for text in gold]
    if language is None or not gold:  # SQuAD 2.0 takes an answer with no words for no answer
        wanted = [words for words in wanted if words]
        if not wanted:
            return float(not given), float(not given)
    return float(given in wanted), max(_f1(given, words) for words in wanted)


def _means(rows: list[tuple[bool, float, float]]) -> dict[str, Any]:
    _, exact, f1 = zip(*rows, strict=True)
    return {"exact_match": 100 * fmean(exact), "f1": 100 * fmean(f1), "questions": len(rows)}


def _f1(given: list[str], wanted: list[str]) -> float:
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0


def _words(text: str, language: str | None) -> list[str]:
    text = text.lower().translate(_NO_PUNCTUATION)
    if language:
        text = "".join(letter for letter in text if not _is_punctuation(letter))
    if articles := _ARTICLES.get(language or "en"):
        text = re.sub(articles, " ", text)
    return (re.sub(f"[{_UNSPACED[language]}]", r" \g<0> ", text) if language in _UNSPACED else text).split()


def _is_punctuation(letter: str) -> bool:
    return unicodedata.category(letter).startswith("P")


def _warn_of_wrong_rule(gold: list[str], language: str | None) -> None:
    def common(letters: str) -> bool:
        return sum(bool(re.search(f"[{letters}]", text)) for text in gold) > _PLAINLY * len(gold)

    needed = next((code for code, own in (("ja", _KANA), ("zh", _HAN), ("th", _UNSPACED["th"])) if common(own)), None)
    if needed and language not in (needed, "ja" if needed == "zh" else needed):
        _log.warning(
            "The answers are in a script without spaces, so each is scored as one word. Pass --language %s.", needed
        )
    elif language is None:
        marks = "".join(letter for letter in set().union(*gold) if not letter.isascii() and _is_punctuation(letter))
        if marks and common(marks):
            _log.warning("Many answers have punctuation that SQuAD's rule counts as letters. Pass --language.")
