"""Choose the column of sizes: the one that the user names, or else the only one that is plainly a size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from evenbatch._support.reading.headers import numbered, words
from evenbatch._support.reading.text import Fault, shown

# These match a name's `words`.
_UNIT = r"tokens|toks|frames|seconds|secs|words|chars|characters|patches|phonemes|pillars|residues"
_SIZE = re.compile(
    rf"""
    (.*\ )? (
        (seq|sequence|token|text|audio|input)?(len|lens|lengths?) | durations? | dur | sec | (n|num)?({_UNIT})
        | (token|frame|word|char|character|patch|point|pillar|sample|node|atom)\ ?counts?
        | (n|num|number\ of)\ ?(samples|points|nodes|atoms|token|frame)
        | dauer | länge | durée | longueur | duración | longitud | durata | 时长 | 长度
    ) (\ (of|in)\ .* | \ (s|ms|{_UNIT}|samples|minutes) | \ [(\[].*)?
    | ((sample|seq|sequence|input|text|audio|doc|document|token|example)\ )? sizes? (\ (of|in)\ .* | \ [(\[].*)?
    """,
    re.VERBOSE,
)
# A limit, a rate, a point in time, or the size of only one part of a sample.
_NOT_THE_SAMPLE = re.compile(
    r"\b(max|min|mean|avg|average|limit|per|start|end|offset|hop|window|focal"
    r"|prompt|completion|response|question|answer|output|target|tgt|label|title|summary)\b"
)
_COUNT = re.compile(r"counts?|freq|frequency|n|num|number|occurrences|(n |num )?(docs|documents|examples|rows|utts)")
_SEQUENCE = re.compile(r"((.* )?(input|token) )?ids|(.* )?(tokens|words|phonemes|points)|input (values|features)")
_CONVERSATION = re.compile(r"(.* )?(messages|conversations?|turns|dialog(ue)?|chat|prompt|completion|chosen|rejected)")
_HOLDS_SIZES = re.compile(r"(.* )?(shape|size|length|duration)s?")
_ADD_SIZES = "Add a column named length, with each sample's size, such as its count of tokens."
_MOST_LISTED = 12


class NoSizes(Fault):
    """No column holds sizes, so the file may hold the samples themselves. If `may_be_text`, it may be no table."""

    def __init__(self, problem: str, may_be_text: bool = False) -> None:
        super().__init__(problem)
        self.may_be_text = may_be_text


@dataclass(frozen=True)
class Choice:
    """The columns that the user named, if any."""

    column: str | None
    counts: str | None

    def among(
        self,
        names: Sequence[str],
        numeric: Sequence[int],
        usual: int | None = None,
        hint: str = "",
        beside_prose: bool = False,
    ) -> list[int]:
        """Return the positions of the sizes and the counts. `usual` is where this format keeps its sizes.

        A column with no name may be the sizes, unless it is `beside_prose`, where it is as often a class or a speaker.
        """
        counts = [] if self.counts is None else [_position(self.counts, names)]
        if self.column is not None:
            return [_position(self.column, names), *counts]
        if usual is not None:
            return [usual, *counts]
        numeric = numeric or [
            at for at, name in enumerate(names) if is_size_name(name)
        ]  # so that its bad cell is named
        others = [0] if len(names) == 1 else [at for at in numeric if at not in counts and names[at]]
        candidates = [at for at in others if is_size_name(names[at]) or (names[at].isdecimal() and not beside_prose)]
        frequencies = [] if counts else [at for at in others if _COUNT.fullmatch(words(names[at]))]
        if frequencies and len(others) > 1:
            hint = f" If the file is a histogram, pass --counts {shown(names[frequencies[0]])}."
        if len(listed := sorted(candidates + frequencies)) > 1 and candidates:
            choices = _listed([names[at] for at in listed])
            raise Fault(f"the sizes could be in column {choices}. Choose one with --column.{hint}")
        if not candidates or _NOT_THE_SAMPLE.search(words(names[candidates[0]])):
            raise no_sizes([shown(names[at]) for at in others], hint)
        return [*candidates, *counts]

    def with_lists(
        self,
        names: Sequence[str],
        numeric: Sequence[int],
        lists: Sequence[int],
        of_numbers: Sequence[int],
        usual: int | None = None,
    ) -> list[int]:
        """As `among`. A list gives its length if the user names it, or if its name says that it is the sample."""
        if self.column is None and usual is None and not any(_is_whole_size(names[at]) for at in numeric):
            sequences = [at for at in lists if _is_sequence(names[at])]
            if len(sequences) > 1:
                choices = _listed([names[at] for at in sequences])
                raise Fault(f"the sizes could be the lengths of {choices}. Choose one with --column.")
            if sequences:
                usual = sequences[0]
            elif not any(names[at].isdecimal() for at in numeric):
                places = [shown(names[at]) for at in numeric]
                raise no_sizes(places + [f"the lengths of {shown(names[at])}" for at in of_numbers])
        chosen = self.among(names, numeric, usual)
        name = names[chosen[0]]
        if chosen[0] in lists and _HOLDS_SIZES.fullmatch(words(name)):
            raise Fault(f"column {shown(name)} holds lists of sizes. Save one number for each sample.")
        if chosen[0] in lists and chosen[0] not in of_numbers and _CONVERSATION.fullmatch(words(name)):
            raise Fault(f"column {shown(name)} holds conversations, and a count of turns is no size. {_ADD_SIZES}")
        return chosen


def is_size_name(name: str) -> bool:
    return bool(_SIZE.fullmatch(words(name)))


def unit_of(column: str | None) -> str | None:
    """What a column's name says that its sizes count."""
    name = words(column or "")
    if re.search(r"tokens?\b|\b(ids|toks)$", name):
        return "tokens"
    return "seconds" if re.fullmatch(r"duration|(.* )?(seconds|secs?)", name) else None


def _is_whole_size(name: str) -> bool:
    return is_size_name(name) and not _NOT_THE_SAMPLE.search(words(name))


def _is_sequence(name: str) -> bool:
    return bool(_SEQUENCE.fullmatch(words(name)))


def no_sizes(places: Sequence[str] = (), hint: str = "", may_be_text: bool = False) -> NoSizes:
    remedy = f" Or, if the sizes are {_joined(list(places))}, say so with --column." if places else ""
    return NoSizes(f"no column looks like sizes. {_ADD_SIZES}{remedy}{hint}", may_be_text)


def _position(wanted: str, names: Sequence[str]) -> int:
    matches = [at for at, name in enumerate(names) if name == wanted]
    matches = matches or [at for at, name in enumerate(names) if words(name) == words(wanted)]
    matches = matches or [at for at, name in enumerate(numbered(len(names))) if name == wanted]
    if len(matches) > 1:
        raise Fault(f"{len(matches)} columns are named {shown(wanted)}. Pass a number, such as {matches[0] + 1}.")
    if not matches:
        raise Fault(f"there is no column {shown(wanted)}. Choose one of {_listed(names)}.")
    return matches[0]


def _listed(names: Sequence[str]) -> str:
    return _joined(list(map(shown, names)))


def _joined(choices: list[str]) -> str:
    listed = choices[:_MOST_LISTED]
    if len(choices) > _MOST_LISTED:
        listed.append(f"{len(choices) - _MOST_LISTED:,} more")
    return " or ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))
