import json
import os
import zipfile
from pathlib import Path

from support.launch import python

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import evenbatch as eb, evenbatch.cli
assert "wheel" in eb.__file__
sampler = eb.BatchSampler([1, 2, 3], 4)
assert len(list(sampler.steps(sampler))) == 2
evenbatch.cli.main()
"""


def test_the_wheel_plans_and_reports_away_from_the_checkout_without_torch(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=Path(__file__).parents[1])
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "wheel")
    assert (tmp_path / "wheel/evenbatch/py.typed").exists()
    (tmp_path / "sizes.txt").write_text("1\n2\n3\n")
    arguments = ("plan", "sizes.txt", "--json", "--html", "page.html")
    done = python("-c", WITHOUT_TORCH, *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "wheel"})
    assert json.loads(done.stdout)["samples"] == 3
    assert "<svg" in (tmp_path / "page.html").read_text(encoding="utf-8")
