"""Every table of the benchmarks' pages comes from a function that still runs."""

import re
from pathlib import Path

import pytest
import run

from support.launch import python

ROOT = Path(__file__).parents[1]
NEED_AN_ENVIRONMENT = ("farm_reader.haystack", "pillars.detection")


@pytest.mark.parametrize("page", sorted(set(run.TABLES.values())), ids=lambda page: page.name)
def test_each_table_names_its_function(page):
    text = page.read_text(encoding="utf-8")
    assert len(re.findall(r"-->\n\n\|.*\n\| --- ", text)) == text.count("\n| --- ") == text.count("<!--")


def test_the_readme_has_the_headline_figures_and_each_is_in_a_table():
    overview, readme = (ROOT.joinpath(name).read_text(encoding="utf-8") for name in ("docs/benchmarks.md", "README.md"))
    headline = re.search(r"(?:\|.*\n)+", overview)[0]
    tables = "".join(page.read_text(encoding="utf-8") for page in set(run.TABLES.values()))
    assert headline in readme
    assert [figure for figure in re.findall(r"[\d.]+ \(.*?\)", headline) if figure not in tables] == []


@pytest.mark.long
@pytest.mark.parametrize("name", run.TABLES)
def test_a_table_runs_and_has_its_pages_heading(name, data):
    printed = python(run.__file__, "--quick", name).stdout
    heading, _, *rows = (line for line in printed.splitlines() if line.startswith("| "))
    assert f"<!-- {name} -->\n\n{heading}\n" in run.TABLES[name].read_text(encoding="utf-8")
    assert rows or name in NEED_AN_ENVIRONMENT
