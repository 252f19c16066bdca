"""Import mmengine safely, and have it read a config. All that depends on its insides is here."""

import importlib
import io
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any
from unittest import mock

from evenbatch.tasks.lidar._extra import require_package


def import_mmengine(module: str = "mmengine") -> Any:
    """Import it while other processes may be doing the same.

    It imports yapf, which names its cache of grammars before writing it, so another process can read an empty file.
    Here yapf gets a cache of its own, and makes the grammars anew.
    """
    require_package("mmengine")
    if "yapf" not in sys.modules:
        with tempfile.TemporaryDirectory() as cache, mock.patch("platformdirs.user_cache_dir", return_value=cache):
            importlib.import_module("yapf.yapflib.yapf_api")
    return importlib.import_module(module)


def merged_config(path: Path, lazy: bool, read_text: Callable[[Path], str]) -> dict[str, Any]:
    """The config with its bases. mmengine gets each file's text from `read_text`, and not from the disk."""

    def open_text(name: str, mode: str = "r", **options: Any) -> IO[str]:
        return io.StringIO(read_text(Path(name))) if mode == "r" else Path(name).open(mode, **options)

    module = import_mmengine("mmengine.config.config")
    with mock.patch.object(module, "open", open_text, create=True), mock.patch.object(module, "check_file_exist"):
        return module.Config.fromfile(path, import_custom_modules=False, lazy_import=lazy).to_dict()
