import pytest

from support.import_rules import OneWayIn

RULE = OneWayIn("rule", {}, {"groups": ["top", "top.tasks"], "open": "top._support"})


@pytest.mark.parametrize(
    ("importer", "imported", "allowed"),
    [
        ("top.cli._plan", "top.planning", True),
        ("top.cli._plan", "top.planning._internal", True),
        ("top.cli._plan", "top.planning._steps", False),
        ("top.cli._plan", "top.planning.packed._internal", False),
        ("top.cli._plan", "top._support.reading.text", True),
        ("top.cli._lm", "top.tasks.lm._internal", True),
        ("top.cli._lm", "top.tasks._pretrained", False),
        ("top.planning._planner", "top.planning.packed._partition", False),
        ("top.planning.packed._partition", "top.planning._items", True),
    ],
)
def test_the_import_rule_allows_only_a_packages_two_ways_in(importer, imported, allowed):
    assert RULE.allows(importer, imported) == allowed
