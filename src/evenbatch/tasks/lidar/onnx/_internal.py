"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.onnx._export import export
from evenbatch.tasks.lidar.onnx._runtime import INPUTS, OUTPUTS, Exported, Model, Session, gpu_of
