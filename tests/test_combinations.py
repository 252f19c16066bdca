"""Every cell of the tables in docs/combinations.md trains as it should, or is refused at the call."""

import re
from itertools import combinations
from pathlib import Path

import pytest

from support import combination_jobs as jobs
from support.launch import on_ranks

PAGE = (Path(__file__).parents[1] / "docs/combinations.md").read_text(encoding="utf-8")
NEEDS_RANKS = "context_parallel"
# A refusal names one of the options that it refuses, in these words or by the option's own name.
IN_MESSAGES = {"Padded": "layout", "Mixture": "mixture", "Stream": "stream", "Multimodal": "images|pixel_values"}


def table_under(heading):
    """Each cell by its row and its column, with no links or backticks."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    plain = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", section).replace("`", "")
    lines = [line.strip("|").split("|") for line in plain.splitlines() if line.startswith("|")]
    (_, *columns), _, *rows = ([cell.strip() for cell in line] for line in lines)
    return {(row, column): cell for row, *cells in rows for column, cell in zip(columns, cells, strict=True)}


BETWEEN, AT = table_under("Option against option"), table_under("Option against entry point")
OPTIONS = list(dict.fromkeys(option for option, _ in AT))
PAIRS = [pair for pair in combinations(OPTIONS, 2) if BETWEEN[pair] != "-"]


def is_taken(entry_point, options):
    return all(AT[option, entry_point] == "Yes" for option in options)


def works(entry_point, options):
    return is_taken(entry_point, options) and all(BETWEEN[pair] == "Yes" for pair in combinations(options, 2))


# Each cell once: a pair is tried at the first entry point that takes both. The sweep tries it at all the others.
CELLS = [(entry_point, (option,)) for option, entry_point in AT]
CELLS += [(next(place for place in jobs.ENTRY_POINTS if is_taken(place, pair)), pair) for pair in PAIRS]
SWEEP = [(place, pair) for place in jobs.ENTRY_POINTS for pair in PAIRS if (place, pair) not in CELLS]
ON_RANKS = [cell for cell in CELLS + SWEEP if NEEDS_RANKS in cell[1]]


def cases(cells, *marks):
    return [pytest.param(*cell, id="-".join([cell[0], *cell[1]]), marks=marks) for cell in cells]


def in_one_process(cells):
    return [cell for cell in cells if cell not in ON_RANKS]


def check(entry_point, options, refusal):
    if works(entry_point, options):
        assert refusal is None
        return
    assert refusal is not None, "it trains, and the table says that it is refused"
    assert re.search("|".join(IN_MESSAGES.get(option, option).strip('"') for option in options), refusal)
    assert re.search(r"\. (Pass|Leave|Load|Build|Give) ", refusal), "it gives no remedy"


def test_the_tables_are_whole_and_each_refusal_has_its_reason():
    assert set(OPTIONS) == set(jobs.OPTIONS)
    assert set(AT) == {(option, entry_point) for option in OPTIONS for entry_point in jobs.ENTRY_POINTS}
    assert all(BETWEEN[first, second] == BETWEEN[second, first] for first in OPTIONS for second in OPTIONS)
    assert set(combinations(OPTIONS, 2)) - set(PAIRS) == {("Padded", "Packed")}
    reasons = {f"No ({number})" for number in re.findall(r"^(\d+)\. ", PAGE, re.MULTILINE)}
    assert {*AT.values(), *(BETWEEN[pair] for pair in PAIRS)} == {"Yes", *reasons}


@pytest.mark.parametrize(
    ("entry_point", "options"), cases(in_one_process(CELLS)) + cases(in_one_process(SWEEP), pytest.mark.long)
)
def test_a_cell_is_true(entry_point, options, tmp_path):
    check(entry_point, options, jobs.refusal_of(entry_point, options, tmp_path))


@pytest.mark.long
@pytest.mark.parametrize("entry_point", jobs.ENTRY_POINTS)
def test_the_cells_that_need_two_ranks_are_true(entry_point, tmp_path):
    cells = [cell for cell in ON_RANKS if cell[0] == entry_point]
    for refusals in on_ranks(2, jobs.refusals_of, cells, str(tmp_path)):
        assert isinstance(refusals, list), refusals
        for cell, refusal in zip(cells, refusals, strict=True):
            check(*cell, refusal)
