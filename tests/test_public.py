from pathlib import Path

from support import public


def test_the_public_names_signatures_and_flags_are_those_pinned():
    pinned = (Path(__file__).parent / "fixtures/public.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(public.lines()) == sorted(pinned)
