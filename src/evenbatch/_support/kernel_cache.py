"""Keep compiled kernels on disk, in the folder that Numba chooses.

Numba's own files notice an edit only in the kernel's file, not in a helper's, and raise for ever once they are damaged.
Here each compiled variant is one file, which starts with a hash of its content and of all the sources behind it. A file
that does not match, or cannot be read or written, only means that the kernel is compiled again.
"""

import hashlib
import inspect
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from evenbatch._support.files import write_whole

_HASH = hashlib.sha256().digest_size


def with_cache(compiled: Any) -> Any:
    if hasattr(compiled, "py_func"):  # under NUMBA_DISABLE_JIT it is the plain function
        with suppress(RuntimeError):  # neither the package's folder nor the user's cache folder is writable
            compiled._cache = _Cache(compiled.py_func)
    return compiled


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with suppress(OSError):
            stored = self._path(signature, context.codegen()).read_bytes()
            if stored[:_HASH] == self._hash(stored[_HASH:]):
                return self._impl.rebuild(context, pickle.loads(stored[_HASH:]))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._impl.check_cachable(result):
            content = dumps(self._impl.reduce(result))
            with suppress(OSError, ValueError):
                write_whole(self._path(signature, result.codegen), self._hash(content) + content)

    def _path(self, signature: Any, codegen: Any) -> Path:
        variant = hashlib.sha256(repr((signature, codegen.magic_tuple(), numba.__version__)).encode()).hexdigest()
        return Path(self.cache_path, f"{self._impl.filename_base}.{variant[:16]}.kernel")

    def _hash(self, content: bytes) -> bytes:
        sources = _sources(inspect.getmodule(self._function), {})
        return hashlib.sha256(b"".join(sources[name] for name in sorted(sources)) + content).digest()


def _sources(module: Any, found: dict[str, bytes]) -> dict[str, bytes]:
    """The source of a module, and of each in its library from which it takes a function or a class, and so on."""
    found[module.__name__] = Path(module.__file__).read_bytes()
    for value in list(vars(module).values()):
        home = inspect.getmodule(getattr(value, "py_func", value)) if callable(value) else None
        if home and home.__name__ not in found and home.__name__.split(".")[0] == module.__name__.split(".")[0]:
            _sources(home, found)
    return found
