"""Say what to install when an optional dependency is missing."""

from importlib import metadata
from importlib.util import find_spec

BESIDE_HAYSTACK = (
    "Haystack 1 holds this environment at transformers 4, where evenbatch has only FARMReader. "
    'For the rest, make another environment, and there run: pip install "evenbatch[{extra}]"'
)


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(f'This needs {module}. Run: pip install "evenbatch[{extra}]"', name=module)


def require_transformers_5(extra: str) -> None:
    if is_beside_haystack():
        raise ModuleNotFoundError(BESIDE_HAYSTACK.format(extra=extra), name="transformers")
    if _has_transformers_4():
        raise ModuleNotFoundError(f'This needs transformers 5, not 4. Run: pip install "evenbatch[{extra}]"')


def is_beside_haystack() -> bool:
    return _has_transformers_4() and find_spec("haystack") is not None


def _has_transformers_4() -> bool:
    return find_spec("transformers") is not None and metadata.version("transformers").startswith("4.")
