"""Exact match and F1, which compare the words of two answers.

By SQuAD's rule, words are in lower case, with no ASCII punctuation or English articles. With a language the rule is
MLQA's: no punctuation of any script, that language's articles, and each Chinese character as a word. Other scripts
that are written without spaces, which MLQA lacks, are split into characters in the same way.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from evenbatch.tasks.qa._scripts import HAN, KANA, THAI, UNSPACED_BY_LANGUAGE
from evenbatch.tasks.qa._squad import Question

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = {
    "en": r"\b(?:an?|the)\b",
    "es": r"\b(?:un|una|unos|unas|el|la|los|las)\b",
    "de": r"\b(?:ein(?:e[nmsr]?)?|de[rnms]|die|das)\b",
    "vi": r"\b(?:của|là|cái|chiếc|những)\b",
    "ar": "\u0627\u0644",  # wherever it stands, as in MLQA
}
_SQUAD = "squad"  # stands for SQuAD's rule, where a language is expected
_LANGUAGES = (*sorted([*_ARTICLES, *UNSPACED_BY_LANGUAGE, "hi"]), "other", _SQUAD)
_SCRIPTS = {"ja": KANA, "zh": HAN, "th": THAI, "ar": "\u0621-\u064a", "hi": "\u0900-\u097f"}
_PLAINLY = 0.2  # the share of gold answers at which they need a rule of their own


def scores(questions: Sequence[Question], answers: Sequence[str], *, language: str | None = None) -> dict[str, Any]:
    """Exact match and F1, from 0 to 100: over all the questions, and over the answerable and the unanswerable ones.

    Args:
        questions: Those that are not labelled are only counted, under `unlabelled`.
        answers: A text for each question, empty for no answer.
        language: Of the answers, for MLQA's rule: ar, de, en, es, hi, ja, th, vi, zh or other. Or "squad" for
            SQuAD's rule. By default their script decides, and the result names its `rule`.
    """
    language = language_of(language) or language_in(questions)
    if len(questions) != len(answers):
        raise ValueError(f"There are {len(questions)} questions and {len(answers)} answers. Give each question one.")
    if kinds := [type(answer).__name__ for answer in answers if not isinstance(answer, str)]:
        raise TypeError(f"answers holds a {kinds[0]}. Pass texts, such as [one.answer for one in predict(...)].")
    pairs = zip(questions, answers, strict=True)
    scored = [(bool(one.answers), *matched(one.answers, answer, language)) for one, answer in pairs if one.labelled]
    parts = {
        name: [row for row in scored if row[0] is wanted]
        for name, wanted in (("answerable", True), ("unanswerable", False))
    }
    facts: dict[str, Any] = {"unlabelled": len(questions) - len(scored)}
    if scored:
        facts |= {"rule": "SQuAD"} if language == _SQUAD else {"rule": "MLQA", "language": language}
    result = _means(scored) if scored else {"questions": 0}
    result |= {name: _means(rows) for name, rows in parts.items() if rows}
    return result | {name: fact for name, fact in facts.items() if fact}


def language_of(given: str | None) -> str | None:
    """The code, without a region such as that of zh-CN."""
    code = given if given is None else re.split("[-_]", str(given).strip().lower())[0]
    if code is not None and code not in _LANGUAGES:
        known = ", ".join(_LANGUAGES[:-2])
        raise ValueError(
            f"The language is {given!r}. Pass one of {known}, other for any with spaces between words, or squad for "
            "SQuAD's rule."
        )
    return code


def language_in(questions: Sequence[Question]) -> str:
    """The rule that the gold answers need, which is SQuAD's unless their script or their punctuation defeats it."""
    gold = [question.answers[0].strip() for question in questions if question.answers]

    def is_common(script: str, texts: list[str]) -> bool:
        return sum(bool(re.search(f"[{script}]", text)) for text in texts) > _PLAINLY * len(texts)

    language = next((code for code, script in _SCRIPTS.items() if is_common(script, gold)), None)
    if language == "zh" and is_common(KANA, [question.question for question in questions]):
        return "ja"  # whose short answers are often all ideographs
    quoted = sum(any(_is_punctuation(end) and not end.isascii() for end in text[:1] + text[-1:]) for text in gold)
    return language or ("other" if quoted > _PLAINLY * len(gold) else _SQUAD)


def matched(gold: Sequence[str], answer: str, language: str) -> tuple[float, float]:
    """Exact match and F1, from 0 to 1, each against the gold answer that suits it best."""
    given, wanted = _words(answer, language), [_words(text, language) for text in gold]
    if language == _SQUAD or not gold:  # SQuAD 2.0 takes an answer with no words for no answer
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


def _words(text: str, language: str) -> list[str]:
    text = text.lower().translate(_NO_PUNCTUATION)
    if language != _SQUAD:
        text = "".join(letter for letter in text if not _is_punctuation(letter))
    if articles := _ARTICLES.get("en" if language == _SQUAD else language):
        text = re.sub(articles, " ", text)
    if script := UNSPACED_BY_LANGUAGE.get(language):
        text = re.sub(f"[{script}]", r" \g<0> ", text)
    return text.split()


def _is_punctuation(letter: str) -> bool:
    return unicodedata.category(letter).startswith("P")
