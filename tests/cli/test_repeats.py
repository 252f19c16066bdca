from pathlib import Path

import pytest
import typer

from evenbatch.cli import _PICKS_DATA, _app


def commands(command, words=()):
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, word))
    if not hasattr(command, "commands"):
        yield pytest.param(words, command, id=" ".join(words))


@pytest.mark.parametrize(("words", "command"), list(commands(typer.main.get_command(_app))))
def test_a_flag_that_picks_data_takes_one_value_and_refuses_a_second(cli, words, command):
    for flag in (flag for flag in command.params if flag.opts[0] in _PICKS_DATA):
        name = flag.opts[0]
        assert not flag.multiple and f"{name} is given 2 times" in cli(*words, name, "first", name, "last").status


def test_the_last_value_still_overrides_and_a_plain_switch_may_repeat(cli):
    Path("sizes").write_text("1\n2\n3\n")
    twice, once = (
        cli("plan", "sizes", "--budget=9", "--budget", 4, "--json", "--json"),
        cli("plan", "sizes", "--budget", 4, "--json"),
    )
    assert twice.result["budget"] == once.result["budget"] == 4


def test_a_second_validation_file_never_displaces_the_first(cli):
    done = cli("lm", "train", "all", "--model", "tiny", "--out", "run", "--validation", "a", "--validation=b")
    assert "--validation is given 2 times" in done.status and not Path("run").exists()
