"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.onnx._export import export
from evenbatch.tasks.lidar.onnx._module import ExportedModule, gpu_of, run_on_tensors
