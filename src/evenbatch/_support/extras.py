"""Say what to install when an optional dependency is missing."""

from importlib import metadata
from importlib.util import find_spec

BESIDE_HAYSTACK = (
    "Haystack 1 holds this environment at transformers 4, where evenbatch has only FARMReader. "
    'For the rest, make another environment, and there run: pip install "evenbatch[{extra}]"'
)
_UPGRADE = 'This needs transformers 5, not 4. Run: pip install "evenbatch[{extra}]"'


def require(extra: str, *modules: str, takes_transformers_4: bool = False) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(f'This needs {module}. Run: pip install "evenbatch[{extra}]"', name=module)
    if "transformers" in modules and not takes_transformers_4 and _has_transformers_4():
        advice = BESIDE_HAYSTACK if is_beside_haystack() else _UPGRADE
        raise ModuleNotFoundError(advice.format(extra=extra), name="transformers")


def is_beside_haystack() -> bool:
    return _has_transformers_4() and find_spec("haystack") is not None


def _has_transformers_4() -> bool:
    return find_spec("transformers") is not None and metadata.version("transformers").startswith("4.")
