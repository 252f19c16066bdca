import json
import os
import subprocess
import sys

from support import synthetic_lidar

PROGRAM = """
import sys
from evenbatch.tasks.lidar import read_config

read_config(), read_config("plain.json")
assert not {"mmengine", "torch"} & sys.modules.keys()
assert read_config("a.py").classes == ("Car", "Cyclist")
"""


def test_it_is_imported_only_when_needed_and_survives_another_process_half_written_cache(tmp_path):
    (tmp_path / "plain.json").write_text(json.dumps(synthetic_lidar.document()))
    (tmp_path / "a.py").write_text("_base_ = 'plain.json'")
    cache = tmp_path / "cache"
    options = {"env": os.environ | {"XDG_CACHE_HOME": str(cache), "HOME": str(cache)}, "cwd": tmp_path}
    subprocess.run([sys.executable, "-c", "import yapf"], check=True, **options)
    for grammar in (grammars := list(cache.rglob("*.pickle"))):
        grammar.write_bytes(b"")
    assert grammars or sys.platform == "win32"
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, **options)
