import re
from pathlib import Path

import pytest

from support import architectures

PAGE = (Path(__file__).parents[2] / "docs" / "padding-free.md").read_text(encoding="utf-8")
LISTED = {
    name: verdict
    for verdict, section in zip(("exact", "refused", "not built"), PAGE.split("\n### ")[1:], strict=True)
    for name in re.findall(r"`([^`]+)`", section.split("\n\n")[2])
}


@pytest.mark.long
@pytest.mark.parametrize("name", architectures.NAMES)
def test_every_causal_architecture_is_exact_or_refused_as_the_docs_say(name):
    found = architectures.verdict(name)
    assert found == LISTED.get(name, found)  # another version of transformers may have more


def test_a_scale_by_absolute_position_is_not_taken_for_rotation():
    if "beam" not in architectures.NAMES:
        pytest.skip("this version of transformers has no Beam")
    assert architectures.verdict("beam") == "exact"
