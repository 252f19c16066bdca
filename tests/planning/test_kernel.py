"""Compiled kernels in the processes that training really starts."""

import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.extending import overload

import evenbatch as eb
from evenbatch._support.private_numba import NO_ALLOCATION, NO_EXTRAS, NO_PYTHON_CALLER

from support.launch import python

SCRIPT = """
import evenbatch as eb
from evenbatch.planning.padded._cut import _cut
print(eb.plan(range(40), 100, ranks=2).indices.tolist(), eb.__file__, len(_cut.stats.cache_hits), sep="|")
"""
EXPECTED = str(eb.plan(range(40), 100, ranks=2).indices.tolist())


def large_plan():
    return eb.plan(np.arange(600_000) % 500, 4096, layout="packed", ranks=8).indices[:100].tolist()


def test_a_forked_child_plans_after_its_parent_used_threads():
    expected = large_plan()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(large_plan).get(timeout=120) == expected


@pytest.mark.parametrize("ranks", [2, pytest.param(8, marks=pytest.mark.long)])
def test_ranks_compile_at_once_and_leave_a_cache_that_works(tmp_path, ranks):
    def start(_):
        return python("-c", SCRIPT, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}).stdout.strip().split("|")

    with ThreadPoolExecutor(ranks) as pool:
        assert [plan for plan, _, _ in pool.map(start, range(ranks))] == [EXPECTED] * ranks
    assert start(8) == [EXPECTED, eb.__file__, "1"]


def test_planning_needs_nowhere_to_write(tmp_path):
    copy = tmp_path / "evenbatch"
    shutil.copytree(Path(eb.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops root too, which permissions do not.
    blocked = copy / "planning" / "padded" / "__pycache__"
    blocked.touch()
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "below"))
    printed = python("-c", SCRIPT, cwd=tmp_path, env=os.environ | places).stdout.strip().split("|")
    assert printed == [EXPECTED, str(copy / "__init__.py"), "0"]


def test_an_edited_helper_is_compiled_again(tmp_path):
    (library := tmp_path / "library").mkdir()
    (library / "outer.py").write_text(
        "from evenbatch._support.kernels import kernel\nfrom library.inner import step\n"
        "@kernel\ndef run(x):\n    return step(x)\n"
    )

    def printed(added):
        inner = f"from evenbatch._support.kernels import helper\n@helper\ndef step(x):\n    return x + {added}\n"
        (library / "inner.py").write_text(inner)
        script = "from library.outer import run; print(run(1), len(run.stats.cache_hits))"
        return python("-B", "-c", script, cwd=tmp_path).stdout.strip()

    assert [printed(1), printed(1), printed(2)] == ["2 0", "2 1", "3 0"]


def test_a_cache_that_was_cut_short_is_replaced(tmp_path):
    def start():
        return python("-c", SCRIPT, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}).stdout.strip().split("|")

    start()
    for number, path in enumerate(sorted(path for path in tmp_path.rglob("*") if path.is_file())):
        stored = path.read_bytes()
        path.write_bytes([stored[:100], stored[:-9], b""][number % 3])
    assert [start(), start()] == [[EXPECTED, eb.__file__, "0"], [EXPECTED, eb.__file__, "1"]]


def test_a_full_disk_does_not_stop_a_plan(tmp_path):
    full = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
    done = python("-B", "-c", full + SCRIPT, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert done.stdout.startswith(EXPECTED)
    assert python("-c", SCRIPT, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}).stdout.startswith(EXPECTED)


def test_numbas_private_options_still_take_effect():
    levels = []

    @numba.njit(**NO_ALLOCATION)
    def allocates():
        return np.empty(3)[0]

    def probed():
        pass

    @overload(probed)
    def _():
        levels.append(int(numba.config.OPT))
        return lambda: None

    before = int(numba.config.OPT)
    numba.njit(**NO_ALLOCATION, **NO_EXTRAS, **NO_PYTHON_CALLER)(lambda: probed()).compile(())
    assert (levels, int(numba.config.OPT)) == ([min(before, 1)], before)
    with pytest.raises(numba.TypingError, match="empty"):
        allocates()
