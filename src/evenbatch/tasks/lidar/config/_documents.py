"""Read a config file and its bases. A `.py` config is a program, and is run.

Only such a program, or a file with bases or templates, needs mmengine. It reads only plain UTF-8, follows a loop of
bases for ever, and lets YAML call any function. So it gets each file's text from us, decoded and checked.
"""

import ast
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeGuard

from evenbatch._support.reading.records import document_of
from evenbatch._support.reading.text import Fault, checked_text, opened, text_of
from evenbatch.tasks.lidar._extra import require_package
from evenbatch.tasks.lidar.config._mmengine import merged_config

_MOST_FILES, _MOST_CHARACTERS, _MOST_VALUES = 100, 1 << 22, 1 << 20
_READS_OF_A_FILE = 6  # by mmengine, at most, with those of its temporary copy
_IMPORTED = re.compile(r"(?:mmdet3d|mmdet|mmengine|mmcv|torch)\..+\.(\w+)")


class _BadFile(ValueError):
    """Its message names the file already."""


def read_document(path: Path) -> tuple[dict[str, Any], tuple[Path, ...]]:
    """The settings, and the files that they came from."""
    text, parsed = _read_file(path)
    if isinstance(parsed, dict) and "_base_" not in parsed and "{{" not in text:
        return parsed, (path.absolute(),)
    require_package("mmengine")
    files: list[Path] = []
    lowered = path.with_suffix(path.suffix.lower())  # mmengine knows the endings only in lower case

    def read_text(file: Path) -> str:
        file = path if file.resolve() == lowered.resolve() else file
        files.append(file.absolute())
        if len(files) > _READS_OF_A_FILE * _MOST_FILES:
            raise _BadFile(f"{path}: its bases lead in a loop, or to over {_MOST_FILES} files. Remove a base.")
        return _read_file(file)[0]

    lazy = isinstance(parsed, ast.Module) and _is_lazy(parsed)
    try:
        document = merged_config(lowered, lazy, read_text)
    except _BadFile:
        raise
    except Exception as error:  # a program may raise anything
        raise ValueError(f"{path} cannot be read as a config ({type(error).__name__}: {error}). Correct it.") from None
    return _with_plain_types(document) if lazy else document, tuple(filter(Path.exists, dict.fromkeys(files)))


def _read_file(path: Path) -> tuple[str, ast.Module | dict[str, Any]]:
    """One file's text, and its program or its settings."""
    suffix = path.suffix.lower()
    try:
        with opened(path) as stream:
            if suffix not in (".py", ".json", ".yaml", ".yml"):
                raise Fault("a config ends in .py, .json, .yaml or .yml. Name one of those.")
            if len(text := text_of(stream).read(_MOST_CHARACTERS)) == _MOST_CHARACTERS:
                raise Fault(f"a config may have {_MOST_CHARACTERS:,} characters. Check that this is one.")
            checked_text(text, 1, "lines")
            parsed = _program(text) if suffix == ".py" else _settings(text, suffix)
            _check_bases(_python_bases(parsed) if isinstance(parsed, ast.Module) else parsed.get("_base_", []))
    except ValueError as error:
        raise _BadFile(error) from None
    return text, parsed


def _program(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError as error:
        raise Fault(f"this is not valid Python ({error.msg}). Correct it.", f"line {error.lineno or 1}") from None
    except (ValueError, RecursionError, MemoryError):
        raise Fault("this is not valid Python, or is nested too deeply. Correct it.") from None


def _settings(text: str, suffix: str) -> dict[str, Any]:
    document = document_of(iter([text]), "one object") if suffix == ".json" else _yaml(text)
    if not isinstance(document, dict):
        raise Fault("this is not a mapping of settings. Name an mmdet3d config.")
    return document


def _check_bases(bases: object) -> None:
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise Fault("_base_ is not a path or a list of paths. Correct it.")
        if "::" in base:
            raise Fault(f"the base {base} is inside another package. Give its path in a copy of that package's source.")


def _python_bases(program: ast.Module) -> object:
    """The value of `_base_`. Bases under `with read_base()` are only checked."""
    for line in program.body:
        if isinstance(line, ast.Assign) and getattr(line.targets[0], "id", "") == "_base_":
            try:
                return ast.literal_eval(line.value)
            except ValueError:
                return None
        if _reads_bases(line):
            for statement in line.body:
                if isinstance(statement, ast.ImportFrom) and not statement.level:
                    _check_installed(statement)
    return []


def _reads_bases(line: ast.stmt) -> TypeGuard[ast.With]:
    return isinstance(line, ast.With) and ast.unparse(line.items[0].context_expr) == "read_base()"


def _check_installed(line: ast.ImportFrom) -> None:
    if find_spec(package := str(line.module).split(".")[0]) is None:
        raise Fault(
            f"the base {line.module} is in a package that is not installed. Copy the folder {package} from its "
            f"source to beside this file, and write: from .{line.module} import",
            f"line {line.lineno}",
        )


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
    require_package("yaml")
    import yaml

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
