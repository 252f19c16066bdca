import re
from dataclasses import asdict
from html.parser import HTMLParser
from pathlib import Path

import corpora
import numpy as np
import pytest
from measures import step_efficiency

import evenbatch as eb

from support.launch import python

SIZES = np.random.default_rng(0).lognormal(4, 0.7, 20_000).astype(int) + 1


@pytest.fixture(autouse=True)
def _sizes(tmp_path):
    np.savetxt(tmp_path / "sizes.txt", SIZES, fmt="%d")


def test_json_holds_the_stats_of_the_same_plan_as_the_library(cli):
    flags = "--layout PACKED --ranks 2 --accumulate 3 --seed 4 --max-samples 9 --multiple-of 8 --quadratic 0.01"
    result = cli("plan", "sizes.txt", "--budget", 500, "--oversize", "drop", "--json", *flags.split()).result
    options = {"ranks": 2, "accumulate": 3, "seed": 4, "max_samples": 9, "multiple_of": 8, "oversize": "drop"}
    stats = eb.plan(SIZES, 500, layout="packed", cost=eb.Cost(quadratic=0.01), **options).stats()
    assert stats.dropped
    assert asdict(stats).items() <= result.items()


def test_the_comparison_agrees_with_batches_made_by_hand(cli):
    result = cli("plan", "sizes.txt", "--budget", 2048, "--ranks", 4, "--json").result
    count, order = result["fixed_batch_size"], np.random.default_rng(1).permutation(len(SIZES))
    assert count == round(len(SIZES) / (4 * result["steps"]))
    groups = np.split(order, range(50 * count, len(order), 50 * count))
    grouped = np.concatenate([sorted(group, key=lambda sample: -SIZES[sample]) for group in groups])
    for name, line in (("shuffled", order), ("length-grouped", grouped)):
        batches, row = np.split(line, range(count, len(line), count)), result["comparison"][name]
        steps = [batches[start : start + 4] for start in range(0, len(batches), 4)]
        assert (row["steps"], row["largest_batch"]) == (len(steps), count * SIZES.max())
        assert row["step_efficiency"] == pytest.approx(step_efficiency(steps, SIZES, "padded"), rel=0.05)
    shuffled, planned = result["comparison"]["shuffled"], result["comparison"]["evenbatch"]
    assert planned["speed_up"] == pytest.approx(planned["step_efficiency"] / shuffled["step_efficiency"])


def test_the_table_has_a_row_for_each_method(cli):
    stats, printed = eb.plan(SIZES, 2048).stats(), cli("plan", "sizes.txt", "--budget", 2048).out
    assert re.search(r"batches +steps +padding +step efficiency +unfairness +largest batch +speed-up", printed)
    assert re.search(rf"shuffled.*\nlength-grouped.*\nevenbatch +{stats.steps} +{stats.padding:.1%}", printed)


def test_the_page_is_self_contained_and_keeps_names_as_text(cli):
    Path("odd.csv").write_text("<script>alert(1)</script>[red]\n" + "5\n9\n7\n" * 50)
    done = cli("plan", "odd.csv", "--column", "<script>alert(1)</script>[red]", "--ranks", 2, "--html", "page.html")
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, found: tags.append((tag, dict(found))), text.append
    parser.feed(Path("page.html").read_text(encoding="utf-8"))
    assert all(tag != "script" and not {"src", "href"} & found.keys() for tag, found in tags)
    assert {found["class"] for tag, found in tags if tag == "rect"} == {"useful", "padding", "waiting"}
    assert all("<script>alert(1)</script>[red]" in shown for shown in ("".join(text), done.out))


@pytest.mark.parametrize("text", ["0\n0\n", "5\n", "0.001\n0.002\n", "1e15\n1\n"])
@pytest.mark.parametrize("flags", ["", "--layout packed --ranks 64", "--budget 1e-4 --oversize drop"])
def test_odd_sizes_still_give_a_report(cli, text, flags):
    Path("odd.txt").write_text(text)
    result = cli("plan", "odd.txt", "--json", "--html", "page.html", *flags.split()).result
    assert result["samples"] + result["dropped"] == text.count("\n")
    assert not re.search(r"\b(nan|inf)\b", Path("page.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.txt", "missing.txt: No such file"),
        ("sizes.txt --budget 0", "--budget is 0"),
        ("sizes.txt --budget nan", "--budget is nan"),
        ("sizes.txt --ranks 0", "ranks is 0"),
        ("sizes.txt --column tokens", "no column 'tokens'"),
        ("sizes.txt --html sizes.txt", "sizes.txt"),
        ("sizes.txt --html missing/page.html", "cannot be written"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(cli, arguments, message):
    done = cli("plan", *arguments.split())
    assert message in done.status
    assert (done.out, [path.name for path in Path().iterdir()]) == ("", ["sizes.txt"])
    assert np.array_equal(np.loadtxt("sizes.txt"), SIZES)


def test_a_sample_over_the_budget_is_named_by_its_line(tmp_path):
    (tmp_path / "long.csv").write_text("size,count\n5,10\n\n300,2\n")
    done = python("-m", "evenbatch", "plan", "long.csv", "--counts=count", "--budget=100", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"Error: long.csv, line 4: the size 300 is over .* Raise --budget.*\n", done.stderr)


@pytest.mark.parametrize("name", [*corpora.DURATIONS, "openchat"])
def test_real_lists_are_read_whole(cli, real, name):
    result = cli("plan", corpora.folder() / f"{name}.txt.gz", "--ranks", 8, "--json").result
    assert asdict(eb.plan(real(name), result["budget"], ranks=8).stats()).items() <= result.items()


def test_the_json_names_the_column_and_a_page_replaces_only_a_page(cli):
    Path("a.csv").write_text("stars,length\n5,30\n1,70\n")
    Path("b.txt").write_text("4\n9\n")
    assert cli("plan", "a.csv", "--json", "--html", "page.html").result["column"] == "length"
    mixed = cli("plan", "a.csv", "b.txt", "--json", "--html", "page.html").result
    assert mixed["columns"] == {"a.csv": "length", "b.txt": None}
    assert "--overwrite" in cli("plan", "a.csv", "--html", "b.txt").status
    assert cli("plan", "a.csv", "--html", "a.csv", "--overwrite").status != 0
    assert cli("plan", "a.csv", "--html", "b.txt", "--overwrite").status == 0


def test_a_step_budget_decides_the_batches_in_a_step(cli):
    flags = ("--budget", 2048, "--step-budget", 2**15, "--layout", "packed", "--ranks", 2, "--json")
    result = cli("plan", "sizes.txt", *flags).result
    assert result["accumulate"] == 8 and result["steps"] == pytest.approx(SIZES.sum() / 2**15, abs=1.5)


def test_context_parallel_is_shown_beside_whole_samples(cli):
    sizes = np.minimum(np.random.default_rng(0).lognormal(6, 1.5, 3000).astype(int) + 1, 16_384)
    np.savetxt("long.txt", sizes, fmt="%d")
    flags = ("plan", "long.txt", "--budget", 4096, "--ranks", 8, "--layout", "packed", "--quadratic", 0.001)
    assert "--context-parallel" in cli(*flags).status
    result = cli(*flags, "--context-parallel", "all", "--json").result
    options = {"layout": "packed", "ranks": 8, "cost": eb.Cost(quadratic=0.001)}
    split, whole = (
        eb.plan(sizes, 4096, context_parallel="all", **options).stats(),
        eb.plan(sizes, 16_384, **options).stats(),
    )
    assert result["keys_sent"] == split.keys_sent > 0 and 'context_parallel="all"' in result["code"]
    rows = [result["comparison"][name]["step_efficiency"] for name in ("evenbatch", "whole samples")]
    assert rows == pytest.approx([split.step_efficiency, whole.step_efficiency])
    assert "whole samples" in cli(*flags, "--context-parallel", 4, "--html", "page.html").out
    assert "--layout packed" in cli("plan", "long.txt", "--context-parallel", "all").status
    assert "not a mixture" in cli(*flags, "--context-parallel", 8, "--steps", 5).status
