"""Measure the tables of docs/benchmarks*.md: `run.py [--quick | --write] [TABLE...]`."""

import argparse
import os
import platform
import re
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import corpora
import quick

PAGES = sorted((Path(__file__).parents[1] / "docs").glob("benchmarks*.md"))
# On a page, a comment such as <!-- quality.padded --> names the function that yields the table under it.
_TABLE = re.compile(r"<!-- (\w+\.\w+) -->\n\n((?:\|.*\n)*)")
TABLES = {name: page for page in PAGES for name, _ in _TABLE.findall(page.read_text(encoding="utf-8"))}


def lines_of(name):
    module, function = name.split(".")
    for number, row in enumerate(getattr(import_module(module), function)()):
        yield f"| {' | '.join(map(str, row))} |"
        if number == 0:
            yield "|" + " --- |" * len(row)


def write(name, lines):
    def replaced(table):
        return "\n".join([f"<!-- {name} -->", "", *lines, ""]) if table[1] == name else table[0]

    TABLES[name].write_text(_TABLE.sub(replaced, TABLES[name].read_text(encoding="utf-8")), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="use so little data that the figures mean nothing")
    mode.add_argument("--write", action="store_true", help="put each table into its page")
    parser.add_argument("tables", nargs="*", help=", ".join(TABLES))
    given = parser.parse_args()
    if corpora.folder() is None:
        parser.error("Set EVENBATCH_TEST_DATA to a folder that holds sizes/. docs/benchmarks.md lists its files.")
    if unknown := set(given.tables) - set(TABLES):
        parser.error(f"There is no table {', '.join(unknown)}. Choose from {', '.join(TABLES)}.")
    if given.quick:
        os.environ[quick.VARIABLE] = "1"
    packages = (f"{name} {version(name)}" for name in ("numpy", "numba", "torch", "transformers", "trl"))
    print(f"{os.cpu_count()} cores", platform.machine(), f"Python {platform.python_version()}", *packages, sep=", ")
    for name in given.tables or TABLES:
        print(f"\n## {name}\n")
        lines = []
        for line in lines_of(name):
            print(line, flush=True)
            lines.append(line)
        if given.write and len(lines) > 2:  # a table has no rows if its peer is not installed
            write(name, lines)


if __name__ == "__main__":
    main()
