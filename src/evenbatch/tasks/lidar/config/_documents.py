"""Read a config file and its bases with mmengine. A `.py` config is a program, and is run.

mmengine reads only plain UTF-8, follows a loop of bases for ever, and lets YAML call any function. So it is given
checked copies, laid out as the originals are.
"""

import ast
import os
import re
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeGuard

import mmengine
import yaml

from evenbatch._support.reading.records import document_of
from evenbatch._support.reading.text import Fault, checked_text, opened, text_of

_MOST_FILES, _MOST_CHARACTERS, _MOST_VALUES = 100, 1 << 22, 1 << 20
_IMPORTED = re.compile(r"(?:mmdet3d|mmdet|mmengine|mmcv|torch)\..+\.(\w+)")


def read_document(path: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        copy = _copied(Path(os.path.abspath(path)), Path(folder), [])  # noqa: PTH100 - mmengine follows no links
        lazy = copy.suffix == ".py" and _is_lazy(ast.parse(copy.read_text(encoding="utf-8")))
        try:
            document = mmengine.Config.fromfile(copy, import_custom_modules=False, lazy_import=lazy).to_dict()
            return _with_plain_types(document) if lazy else document
        except Exception as error:  # a program may raise anything
            reason = f"{type(error).__name__}: {str(error).replace(folder, '')}"
            raise ValueError(f"{path} cannot be read as a config ({reason}). Correct it.") from None


def _copied(path: Path, root: Path, seen: list[Path]) -> Path:
    suffix = path.suffix.lower()
    with opened(path) as stream:
        if suffix not in (".py", ".json", ".yaml", ".yml"):
            raise Fault("a config ends in .py, .json, .yaml or .yml. Name one of those.")
        if len(seen) >= _MOST_FILES:
            raise Fault(f"its bases lead in a loop, or to over {_MOST_FILES} files. Remove a base.")
        if len(text := text_of(stream).read(_MOST_CHARACTERS)) == _MOST_CHARACTERS:
            raise Fault(f"a config may have {_MOST_CHARACTERS:,} characters. Check that this is one.")
        bases = _bases(checked_text(text, 1, "lines"), suffix)
    copy = root / path.relative_to(path.anchor).with_suffix(suffix)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(text, encoding="utf-8")
    seen.append(path)
    for base in bases:
        if "::" in base:
            raise ValueError(
                f"{path}: the base {base} is inside another package. Give its path in a copy of that package's source."
            )
        _copied(Path(os.path.normpath(path.parent / base)), root, seen)
    return copy


def _bases(text: str, suffix: str) -> list[str]:
    if suffix == ".py":
        bases = _python_bases(text)
    else:
        document = document_of(iter([text]), "one object") if suffix == ".json" else _yaml(text)
        if not isinstance(document, dict):
            raise Fault("this is not a mapping of settings. Name an mmdet3d config.")
        bases = document.get("_base_", [])
    bases = bases if isinstance(bases, list) else [bases]
    if not all(isinstance(base, str) for base in bases):
        raise Fault("_base_ is not a path or a list of paths. Correct it.")
    return bases


def _python_bases(text: str) -> Any:
    try:
        for line in ast.parse(text).body:
            if isinstance(line, ast.Assign) and getattr(line.targets[0], "id", "") == "_base_":
                return ast.literal_eval(line.value)
            if _reads_bases(line):
                return [base for one in line.body if isinstance(one, ast.ImportFrom) for base in _imported(one)]
    except SyntaxError as error:
        raise Fault(f"this is not valid Python ({error.msg}). Correct it.", f"line {error.lineno or 1}") from None
    except (ValueError, RecursionError):
        return None
    return []


def _reads_bases(line: ast.stmt) -> TypeGuard[ast.With]:
    return isinstance(line, ast.With) and ast.unparse(line.items[0].context_expr) == "read_base()"


def _imported(line: ast.ImportFrom) -> list[str]:
    """The path of a base under `with read_base()`. mmengine itself finds one that is in an installed package."""
    module = (line.module or "").split(".")
    if line.level:
        return ["../" * (line.level - 1) + "/".join(module) + ".py"]
    if find_spec(module[0]) is None:
        raise Fault(
            f"the base {line.module} is in a package that is not installed. Copy the folder {module[0]} from its "
            f"source to beside this file, and write: from .{line.module} import",
            f"line {line.lineno}",
        )
    return []


def _is_lazy(program: ast.Module) -> bool:
    """Whether it is in mmengine's newer style, where a `type` is a class. The imports of those are never run."""
    modules = {str(line.module).split(".")[0] for line in program.body if isinstance(line, ast.ImportFrom)}
    return any(map(_reads_bases, program.body)) or "mmdet3d" in modules


def _with_plain_types(value: Any) -> Any:
    """mmengine gives an imported class as its whole path, and the older style has only its name."""
    if isinstance(value, dict):
        known = _IMPORTED.fullmatch(str(value.get("type")))
        return {key: known[1] if known and key == "type" else _with_plain_types(one) for key, one in value.items()}
    return type(value)(map(_with_plain_types, value)) if isinstance(value, list | tuple) else value


def _yaml(text: str) -> Any:
    try:
        document = yaml.full_load(text)  # it knows the tuples that mmengine writes, and calls nothing
    except (yaml.YAMLError, RecursionError) as error:
        raise Fault(f"this is not plain, valid YAML ({' '.join(str(error).split())}). Correct it.") from None
    values = [document]
    for value in values:  # aliases let a small file stand for a vast one
        values += value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        if len(values) > _MOST_VALUES:
            raise Fault(f"a config may have {_MOST_VALUES:,} values. Use fewer aliases.")
    return document
