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
def test_no_flag_of_any_command_drops_a_value_in_silence(cli, words, command):
    flags = [one for one in command.params if one.param_type_name == "option" and not one.is_flag]
    for name in _PICKS_DATA.intersection(flag.opts[0] for flag in flags if not flag.multiple):
        assert f"{name} is given 2 times" in cli(*words, name, "first", name, "last").status
    flags = [flag for flag in flags if flag.opts[0] not in _PICKS_DATA]
    twice = [word for one in flags for value in ("first", "last") for word in (one.opts[0], value)]
    warnings = cli(*words, *twice, "--help").err.splitlines()
    assert [line.split()[0] for line in warnings] == ["/".join(one.opts) for one in flags if not one.multiple]
    assert all(line.endswith("Only the last is used: last") for line in warnings)


def test_the_last_value_still_overrides_and_a_plain_switch_may_repeat(cli):
    Path("sizes").write_text("1\n2\n3\n")
    twice, once = (
        cli("plan", "sizes", "--budget=9", "--budget", 4, "--json", "--json"),
        cli("plan", "sizes", "--budget", 4, "--json"),
    )
    assert twice.result["budget"] == once.result["budget"] == 4
    assert (twice.err, once.err) == ("--budget is given 2 times, and takes one value. Only the last is used: 4\n", "")
    assert "used: --no-unanswerable" in cli("qa", "evaluate", "--unanswerable", "--no-unanswerable", "--help").err


def test_a_second_validation_file_never_displaces_the_first(cli):
    done = cli("lm", "train", "all", "--model", "tiny", "--out", "run", "--validation", "a", "--validation=b")
    assert "--validation is given 2 times" in done.status and not Path("run").exists()
