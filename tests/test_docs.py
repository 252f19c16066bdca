import doctest
import re
from pathlib import Path

import pytest

from evenbatch.planning import _cost, _one_step, _planner
from evenbatch.sampler import _batch_sampler, _map, _mixture, _stream
from evenbatch.tensors import _collate

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert [link for link in re.findall(r"]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("module", [_batch_sampler, _collate, _cost, _map, _mixture, _one_step, _planner, _stream])
def test_docstring_examples_give_what_they_show(module):
    failed, tried = doctest.testmod(module)
    assert failed == 0 < tried
