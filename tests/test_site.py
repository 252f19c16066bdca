"""The site's checks can fail. `make docs` runs them on the real pages, and these tests on a tiny project."""

import shutil
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

ROOT = Path(__file__).parents[1]
PROJECT = {
    "README.md": "# Home\n\n## Docs\n\n| A | topic |\n| --- | --- |\n| [Page](docs/page.md) | all |\n",
    "docs/page.md": "# Page\n\nSee [the example](../examples/loop.py) and [the list](../README.md#docs).\n",
    "examples/loop.py": "",
    "src/evenbatch/__init__.py": '"""Top."""\nfrom evenbatch._hidden import Thing\n__all__ = ["Thing"]\n',
    "src/evenbatch/_hidden.py": (
        'class _Base:\n    def run(self):\n        """Runs it."""\n'
        'class Thing(_Base):\n    """A thing."""\n    def run(self, base: _Base): ...\n    def _own(self): ...\n'
    ),
}


def built(folder, additions):
    shutil.copytree(ROOT / "docs/site", folder / "docs/site")
    shutil.copy(ROOT / "mkdocs.yml", folder)
    for name in PROJECT | additions:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(PROJECT.get(name, "") + additions.get(name, ""))
    config = load_config(str(folder / "mkdocs.yml"))
    config.plugins["docs/site/hook.py"].ROOT = folder  # MkDocs imports a hook once in a process
    build(config)
    return folder / "site"


def test_a_new_module_is_in_the_reference_and_names_have_their_public_paths(tmp_path):
    module = '"""New."""\n__all__ = ["go"]\ndef go():\n    """Goes far.\n\n    >>> go()\n    """\n'
    site = built(tmp_path, {"src/evenbatch/new.py": module})
    page = (site / "reference/evenbatch.new.html").read_text(encoding="utf-8")
    assert "Goes far." in page
    assert "&gt;&gt;&gt; " in page  # as code, and not as a quotation
    page = (site / "reference/evenbatch.html").read_text(encoding="utf-8")
    assert 'id="evenbatch.Thing.run"' in page
    assert "Runs it." in page
    assert "_hidden" not in page


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("docs/page.md", "[x](gone.md)", "gone.md"),
        ("docs/page.md", "[x](../examples/gone.py)", "gone.py"),
        ("docs/page.md", "[x](../README.md#gone)", "#gone"),
        ("README.md", "\n[x](#gone)", "#gone"),
        ("docs/unlisted.md", "# Unlisted", "unlisted.md"),
        ("src/evenbatch/__init__.py", 'def go(): ...\n__all__ += ["go"]', "evenbatch.go has no docstring"),
        ("src/evenbatch/_hidden.py", "    def stop(self): ...", "evenbatch.Thing.stop has no docstring"),
        ("src/evenbatch/_hidden.py", "    @property\n    def size(self): ...", "Thing.size has no docstring"),
        ("src/evenbatch/new.py", '"""New."""\ndef go(): ...', "evenbatch.new: list its public names in __all__"),
    ],
)
def test_a_broken_link_or_an_undocumented_name_fails_the_build(name, text, complaint, tmp_path, caplog):
    with pytest.raises(Abort):
        built(tmp_path, {name: text})
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert complaint in warning
