"""Every use of a name that Numba does not document. tests/planning/test_kernel.py fails when one of them goes."""

import gc
import hashlib
import inspect
import pickle
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import config
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler import Compiler


class _QuickCompiler(Compiler):  # type: ignore[misc]
    """Numba optimises a helper again for each of its callers. Loops that gather and branch gain nothing from the slow
    passes, so they are off while such a kernel and its helpers compile. Numba's lock keeps other functions out.
    """

    def compile_extra(self, function: Any) -> Any:
        before, collecting = (config.OPT, config.LOOP_VECTORIZE), gc.isenabled()
        config.OPT, config.LOOP_VECTORIZE = type(config.OPT)(min(config.OPT, 1)), 0
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            config.OPT, config.LOOP_VECTORIZE = before
            if collecting:
                gc.enable()


# Options of `njit` that shorten the first plan, which waits for the compiler.
NO_EXTRAS = {"no_cfunc_wrapper": True, "no_rewrites": True}
NO_PYTHON_CALLER = {"no_cpython_wrapper": True}
NO_ALLOCATION = {"_nrt": False, "pipeline_class": _QuickCompiler}


def with_cache(compiled: Any) -> Any:
    """What `cache=True` does, except that a kernel is compiled again where that would raise or load stale code."""
    if hasattr(compiled, "py_func"):  # under NUMBA_DISABLE_JIT it is the plain function
        with suppress(RuntimeError):  # neither the package's folder nor the user's cache folder is writable
            compiled._cache = _Cache(compiled.py_func)
    return compiled


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, which watches only the kernel's own file, under a name that changes with its helpers' too."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        version = _hash_with_helpers(function.__module__)
        self._cache_file = IndexDataCacheFile(self.cache_path, f"{self._impl.filename_base}.{version}", version)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except (OSError, EOFError, pickle.UnpicklingError):  # a file that a crash cut short
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


@cache
def _hash_with_helpers(module_name: str) -> str:
    """Of a module's source, and that of each module in its library from which it imports a function, and so on."""
    library, names = module_name.partition(".")[0], [module_name]
    for name in names:
        functions = (inspect.unwrap(value) for value in vars(sys.modules[name]).values() if callable(value))
        homes = {function.__module__ for function in functions if inspect.isfunction(function)}
        names += sorted(home for home in homes - set(names) if home.partition(".")[0] == library)
    sources = (Path(inspect.getfile(sys.modules[name])).read_bytes() for name in sorted(names))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]
