"""What is installed."""

import platform
from importlib import metadata

import evenbatch
from evenbatch.check._outcome import expect

TRAINING = ("torch", "transformers", "accelerate")
_PACKAGES = ("numpy", "numba", *TRAINING, "peft", "trl", "lightning", "flash-attn", "onnxruntime", "onnxruntime-gpu")


def versions() -> dict[str, str]:
    found = {name: one.version for name in _PACKAGES for one in list(metadata.distributions(name=name))[:1]}
    return {"evenbatch": evenbatch.__version__, "python": platform.python_version(), **found}


def supported() -> str:
    """An install without the `train` extra leaves whatever PyTorch was there."""
    from packaging.requirements import Requirement  # it comes with transformers

    needs = [one for one in map(Requirement, metadata.requires("evenbatch") or ()) if one.name in TRAINING]
    unmet = [
        f"{one.name} is {metadata.version(one.name)}, and evenbatch needs {one.specifier}"
        for one in needs
        if not one.specifier.contains(metadata.version(one.name), prereleases=True)
    ]
    expect(not unmet, "; ".join(dict.fromkeys(unmet)) + '. Run: pip install "evenbatch[train]"')
    return "PyTorch, transformers and Accelerate are supported"
