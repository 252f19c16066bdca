import numpy as np
import pytest

from evenbatch.cli import _plan_inputs


@pytest.fixture(autouse=True)
def sizes(monkeypatch, tmp_path):
    monkeypatch.delenv("EVENBATCH_TRACEBACK", raising=False)
    (tmp_path / "sizes").write_text("1\nabc\n3\n")


@pytest.mark.parametrize(("file", "origin"), [("sizes", "numbers.py"), ("missing", "FileNotFoundError")])
def test_a_mistake_gets_one_message_and_a_traceback_only_when_asked(cli, monkeypatch, file, origin):
    plain, flagged = cli("plan", file), cli("--traceback", "plan", file)
    assert plain.status.startswith(f"Error: {file}") and not plain.err
    assert not cli("plan", file).err
    monkeypatch.setenv("EVENBATCH_TRACEBACK", "1")
    for shown in (flagged, cli("plan", file)):
        assert shown.status == plain.status
        assert "Traceback" in shown.err and origin in shown.err


@pytest.mark.parametrize(
    "accident",
    [
        pytest.param(lambda *_: np.split(np.arange(3), 2), id="a library's raise"),
        pytest.param(lambda *_: np.random.default_rng(0).choice(0), id="a library's compiled code"),
        pytest.param(int.from_bytes, id="another type of error"),
        pytest.param(lambda *_: __import__("no_such_module"), id="an import"),
    ],
)
def test_an_accident_keeps_its_traceback(cli, monkeypatch, accident):
    monkeypatch.setattr(_plan_inputs, "read_shards", accident)
    with pytest.raises((ValueError, TypeError, ModuleNotFoundError), match="Please report it"):
        cli("plan", "sizes")


def test_a_value_error_of_our_own_code_is_one_message(cli, monkeypatch):
    ours = {"__name__": "evenbatch._faulty"}
    exec("def refuses(*_): raise ValueError('No.')", ours)
    monkeypatch.setattr(_plan_inputs, "read_shards", ours["refuses"])
    assert cli("plan", "sizes").status == "Error: No."
