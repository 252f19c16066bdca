"""What is installed."""

import platform
from importlib import metadata

import evenbatch
from evenbatch.check._outcome import expect

TRAINING = ("torch", "transformers", "accelerate")
_PACKAGES = ("numpy", "numba", *TRAINING, "peft", "trl", "lightning", "flash-attn", "onnxruntime", "onnxruntime-gpu")


def versions() -> dict[str, str]:
    installed = {name: package.version for name in _PACKAGES for package in list(metadata.distributions(name=name))[:1]}
    return {"evenbatch": evenbatch.__version__, "python": platform.python_version(), **installed}


def supported() -> str:
    """An install without the `train` extra leaves whatever PyTorch was there."""
    from packaging.requirements import Requirement  # it comes with transformers

    of_any_extra = [need for need in map(Requirement, metadata.requires("evenbatch") or ()) if need.name in TRAINING]
    needs = [need for need in of_any_extra if not need.marker or need.marker.evaluate({"extra": "train"})]
    unmet = [
        f"{need.name} is {metadata.version(need.name)}, and evenbatch needs {need.specifier}"
        for need in needs
        if not need.specifier.contains(metadata.version(need.name), prereleases=True)
    ]
    expect(not unmet, "; ".join(unmet) + '. Run: pip install "evenbatch[train]"')
    return "PyTorch, transformers and Accelerate are supported"
