"""The pages' Python runs. `make docs` checks their links."""

import doctest
import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from support.launch import on_ranks, python, script

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = sorted(page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if page != TUTORIAL)
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in ROOT.glob("src/**/*.py")
    if b"    >>> " in path.read_bytes()
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_runs(page):
    exec("\n".join(blocks(page, "python")), {})


@pytest.mark.long
def test_the_speech_pages_example_runs_with_a_real_model(data, capsys):
    """The page marks it `py`, since the test of all pages must not download."""
    shutil.copy(min((data / "speech/audio").iterdir()), "interview.flac")
    exec("\n".join(blocks(ROOT / "docs/speech.md", "py")), {})
    assert " --> " in capsys.readouterr().out


def printed_by(command):
    """What a command of the tutorial prints, on all its ranks."""
    match shlex.split(command):
        case ["evenbatch", *arguments]:
            return python("-m", "evenbatch", *arguments).stdout
        case ["python", name]:
            return on_ranks(1, script, Path(name).resolve())[0]
        case ["torchrun", "--nproc-per-node", ranks, name, *arguments]:
            return "".join(on_ranks(int(ranks), script, Path(name).resolve(), *arguments))
    raise AssertionError(f"{command} is not a command that this test can run")


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern.replace("N", r"([\d.]+)"), text)]


def test_the_tutorial_does_what_it_says():
    for code in blocks(TUTORIAL, "python"):
        Path(code.split()[1]).write_text(code, encoding="utf-8")  # its first line is "# NAME.py"
    commands = "".join(blocks(TUTORIAL, "sh")).splitlines()
    _, table, padded, compared, stopped, resumed = map(printed_by, commands)

    for row in blocks(TUTORIAL, "text")[0].splitlines():
        assert row.split() in [line.split() for line in table.splitlines()]
    assert numbers("N samples", padded) == [1000, 1000]
    assert numbers("loss N", padded)[-1] < 1
    (with_padding, without), (loss, same_loss) = numbers("N tokens", compared), numbers("loss N", compared)
    assert without < with_padding
    assert loss == same_loss == pytest.approx(5.5, abs=0.1)
    first, second, rest = numbers("N samples", stopped + resumed)
    assert min(first, second, rest) > 100
    assert first + second + rest == 1000


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples_give_what_they_show(module):
    failed, tried = doctest.testmod(importlib.import_module(module))
    assert failed == 0 < tried
