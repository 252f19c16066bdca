from pathlib import Path

import numpy as np
import pytest

import evenbatch as eb
from evenbatch.cli import _show

SIZES = {"<web>.txt": np.arange(3000) % 90 + 1, "code.txt": np.arange(500) % 300 + 1}


@pytest.fixture(autouse=True)
def _files(tmp_path):
    for name, sizes in SIZES.items():
        np.savetxt(tmp_path / name, sizes, fmt="%d")


def test_each_sources_share_and_passes_are_those_of_the_sampler(cli, monkeypatch):
    flags = ["--weights", "7, 3", "--steps", 900, "--budget", 512, "--ranks", 2, "--layout", "packed"]
    weights = dict(zip(SIZES, (7, 3), strict=True))
    served = eb.MixtureSampler(SIZES, 512, weights=weights, steps=900, layout="packed", rank=0, ranks=2).served(900)
    result = cli("plan", *SIZES, *flags, "--json").result
    assert result["sources"] == {
        name: {"share": one.share, "passes": one.passes, "samples": one.samples} for name, one in served.items()
    }
    assert result["steps"] == 900

    assert f"{served['code.txt'].share:.2%}" in cli("plan", *SIZES, *flags, "--html", "page.html").out
    page = Path("page.html").read_text(encoding="utf-8")
    assert f"{served['code.txt'].passes:.4g}" in page and "&lt;web&gt;" in page and "<web>" not in page

    monkeypatch.setattr(_show, "_MOST_PLANNED", 1000)
    projected = cli("plan", *SIZES, *flags, "--json").result
    assert projected["measured_steps"] < projected["steps"] == 900
    assert projected["sources"]["code.txt"]["passes"] == pytest.approx(served["code.txt"].passes, rel=0.01)


def test_with_no_flags_the_run_is_about_one_pass_over_each(cli):
    sources = cli("plan", *SIZES, "--json").result["sources"]
    assert [one["passes"] for one in sources.values()] == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--weights", "7"], "for 2 files"),
        (["--weights", "7,-1"], "zero or more"),
        (["code.txt"], "named twice"),
        (["--budget", 100, "--steps", 5], "code.txt, line 101"),
    ],
)
def test_a_mistake_gets_one_message(cli, flags, message):
    assert message in cli("plan", *SIZES, *flags).status


def test_a_step_budget_is_divided_as_the_sampler_divides_it(cli):
    flags = ("--steps", 20, "--budget", 512, "--step-budget", 3000, "--ranks", 2, "--layout", "packed", "--json")
    result = cli("plan", *SIZES, *flags).result
    assert (result["accumulate"], result["measured_steps"]) == (3, 20) and result["fill"] > 0.98


def test_a_source_stops_at_max_passes_in_a_projection_too(cli, monkeypatch):
    flags = (
        "--weights",
        "1,1",
        "--steps",
        1500,
        "--budget",
        512,
        "--layout",
        "packed",
        "--max-passes",
        "inf,2",
        "--json",
    )
    result = cli("plan", *SIZES, *flags).result
    assert result["sources"]["code.txt"]["passes"] == 2 and '"code.txt": 2}' in result["code"]
    monkeypatch.setattr(_show, "_MOST_PLANNED", 1000)
    projected = cli("plan", *SIZES, *flags).result
    assert projected["measured_steps"] < 1500
    for name, source in result["sources"].items():
        assert projected["sources"][name] == pytest.approx(source, rel=0.01)
