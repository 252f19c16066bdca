import json
import os
from functools import partial

import pytest

from evenbatch.check import _planner, _training

from support.haystack_pipeline import OPTIONS
from support.launch import python
from support.synthetic_qa import READER

WITHOUT_PYTORCH = "import sys; sys.modules['torch'] = None; from evenbatch.cli import main; main()"
USUAL_PLANS = """
import numpy as np, evenbatch as eb
sizes = np.random.default_rng(1).integers(1, 300, 50_000)
for own in (sizes, sizes.astype(np.int32), sizes * 0.37, sizes.astype(np.float32)):
    for layout in ("padded", "packed"):
        for ranks in (1, 2, 64):
            list(eb.BatchSampler(own, 4096, layout=layout, rank=0, ranks=ranks))
"""


def test_it_passes_here_and_gives_what_a_bug_report_needs(cli, monkeypatch, device):
    monkeypatch.setattr(_training, "_STEPS", 4)
    ran = cli("check", "--json")
    assert (ran.status, ran.result["passed"], ran.result["machine"]["device"]) == (0, True, str(device))
    details = {one["name"]: one["detail"] for one in ran.result["checks"]}
    assert {"planner", "attention", "flat", "shared prefixes", "padded", "unpad", "resume", "bf16", "speed"} < set(
        details
    )
    assert "times as fast" in details["speed"] and "torch" in ran.result["versions"] and "All checks passed" in ran.err


def test_a_failure_is_named_and_the_status_is_not_zero(cli, monkeypatch):
    monkeypatch.setattr("evenbatch.check._run.find_spec", lambda _: None)
    monkeypatch.setattr(_planner, "plans", lambda: 1 / 0)
    ran = cli("check")
    assert ran.status == 1 and "FAILED planner" in ran.out and "ok     samplers" in ran.out


def test_a_device_or_folder_that_is_not_there_is_refused(cli):
    assert "PyTorch sees" in cli("check", "--device", "cuda:99").status
    assert "not a folder" in cli("check", "--folder", "absent").status


def test_without_pytorch_it_checks_the_planner_and_says_so():
    report = json.loads(python("-c", WITHOUT_PYTORCH, "check", "--json").stdout)
    assert report["passed"] and [one["name"] for one in report["checks"]] == ["planner", "samplers"]
    assert "evenbatch[train]" in report["left_out"]
    assert "evenbatch[train]" in python("-c", WITHOUT_PYTORCH, "check", "--device", "cuda", check=False).stderr


def with_transformers_4(folder):
    """An environment in which transformers is listed as that version."""
    (folder / "transformers-4.57.0.dist-info").mkdir()
    (folder / "transformers-4.57.0.dist-info/METADATA").write_text("Name: transformers\nVersion: 4.57.0\n")
    return os.environ | {"PYTHONPATH": str(folder)}


def test_haystacks_reader_is_not_refused_on_transformers_4(tmp_path):
    reader = f"FARMReader({str(READER)!r}, **{OPTIONS})"
    answers = f'{reader}.predict_on_texts("Who?", ["It was her."], top_k=1)["answers"]'
    program = f"from evenbatch.compat.haystack import FARMReader; print(len({answers}))"
    assert python("-c", program, env=with_transformers_4(tmp_path)).stdout.split() == ["1"]


@pytest.mark.parametrize("has_haystack", [False, True])
def test_transformers_4_is_refused_with_a_remedy_that_breaks_nothing(tmp_path, has_haystack):
    if has_haystack:
        (tmp_path / "haystack.py").touch()
    run = partial(python, env=with_transformers_4(tmp_path), check=False)
    remedy = "make another environment" if has_haystack else "needs transformers 5"
    for module in ("integrations.transformers", "tasks.lm", "tasks.speech"):
        assert remedy in run("-c", f"import evenbatch.{module}").stderr
    report = json.loads(run("-m", "evenbatch", "check", "--json").stdout)
    assert report["passed"] == has_haystack == (remedy in (report["left_out"] or ""))


@pytest.mark.long
def test_afterwards_the_usual_plans_compile_nothing(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    python("-c", WITHOUT_PYTORCH, "check", env=environment)
    cached = set(tmp_path.rglob("*.nbc"))
    python("-c", USUAL_PLANS, env=environment)
    assert cached and set(tmp_path.rglob("*.nbc")) == cached
