"""Say what to install when an optional dependency is missing."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(f'This needs {module}. Run: pip install "evenbatch[{extra}]"', name=module)
