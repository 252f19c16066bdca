"""The task has two extras. `lidar-onnx` runs an exported file, and `lidar` adds PyTorch for all the rest."""

from evenbatch._support.extras import require


def require_pytorch() -> None:
    require("lidar", "torch", "accelerate", "onnx")


def require_package(module: str) -> None:
    """For a package of both extras. Each is imported only for a file that needs it."""
    require("lidar-onnx", module)
