"""mmdeploy's names for voxel detection on ONNX Runtime, over `evenbatch.tasks.lidar`. docs/migrating.md compares."""

import os
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

from evenbatch.tasks.lidar._internal import PointPillars  # isort: skip - first, so that an error names this extra

from torch import Tensor

from evenbatch._support.checks import one_of
from evenbatch._support.reading.text import named
from evenbatch.compat._lacking import lacking
from evenbatch.compat._mmdet3d import DeployTestRunner, Detector, packed
from evenbatch.compat._refuse import refuse
from evenbatch.tasks import lidar
from evenbatch.tasks.lidar._internal import (
    INPUTS,
    OUTPUTS,
    ExportedModule,
    Section,
    Session,
    check_same_model,
    config_beside,
    gpu_of,
    import_mmengine,
    load_weights,
    read_document,
    run_on_tensors,
)

__all__ = [
    "Base3DDetector",
    "Codebase",
    "ORTWrapper",
    "VoxelDetection",
    "VoxelDetectionModel",
    "build_task_processor",
    "import_codebase",
    "load_config",
]

__getattr__ = lacking(
    __name__,
    "mmdeploy",
    "For the rest, use mmdeploy.",
    {
        "torch2onnx": "Run evenbatch lidar export.",
        "inference_model visualize_model": "Run evenbatch lidar detect.",
        "Backend": 'Pass the string "onnxruntime".',
        "Task": 'Pass the string "VoxelDetection".',
    },
)

mmengine = import_mmengine()
_File = str | os.PathLike[str]


class Codebase(Enum):
    """The one codebase that is supported."""

    MMDET3D = "mmdet3d"


def import_codebase(codebase_type: Codebase | str, custom_module_list: Sequence[str] = ()) -> None:
    """There is nothing to register, so this only refuses what is not supported."""
    if getattr(codebase_type, "value", codebase_type) != Codebase.MMDET3D.value:
        raise ValueError(f"The codebase {codebase_type} is not supported. Pass Codebase.MMDET3D.")
    refuse("import_codebase", {"custom_module_list": list(custom_module_list) or None})


def load_config(*args: Any) -> list[Any]:
    """Return a list, with an `mmengine.Config` for each file. A config that is loaded already is passed on."""
    if not args or not all(isinstance(one, str | os.PathLike | dict | mmengine.Config) for one in args):
        raise TypeError(f"load_config was given {args!r}. Pass file names, dicts or mmengine Configs.")
    return [mmengine.Config(read_document(Path(one))[0]) if isinstance(one, str | os.PathLike) else one for one in args]


class ORTWrapper:
    """An ONNX file, called with a dict of tensors. An output's name matches with or without a final 0."""

    _config: lidar.Config | None = None  # the file's own

    def __init__(self, onnx_file: _File, device: str = "cpu", output_names: Sequence[str] | None = None) -> None:
        self._session = Session(Path(onnx_file), output_names, gpu_of(device))
        self._config = self._session.config

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.forward(inputs)

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run the file, and return its outputs by name."""
        return run_on_tensors(self._session, inputs)


class Base3DDetector(Detector, PointPillars):
    """The PyTorch model, with the names of mmdet3d's weights."""


class VoxelDetectionModel(Detector, ExportedModule):
    """An exported file with its pre- and postprocessing. `build_backend_model` makes it."""

    def __init__(
        self, backend: Any, backend_files: Sequence[_File], device: str, model_cfg: Any, deploy_cfg: Any
    ) -> None:
        one_of("backend", getattr(backend, "value", backend), ("onnxruntime",))
        if isinstance(backend_files, str) or len(backend_files) != 1:
            raise ValueError(f"The model's files are {backend_files!r}. Pass a list of one .onnx file.")
        model, deploy = map(_plain, load_config(model_cfg, deploy_cfg))
        inputs, outputs = _names_in(deploy)
        self._wrapper = ORTWrapper(backend_files[0], device, outputs)
        super().__init__(self._wrapper, lidar.read_config(model), inputs, outputs)
        self._sensor = (self._wrapper._config or self.config)._sensor

    @property
    def wrapper(self) -> Any:
        """The `ORTWrapper` that runs the file."""
        return self._wrapper

    def test_step(self, data: Mapping[str, Any]) -> list[Any]:
        """Return each scan's data sample, with its `pred_instances_3d`."""
        _check_fits(self.config, self.wrapper._config)
        return super().test_step(data)


class VoxelDetection:
    """The task processor. `build_task_processor` makes it."""

    def __init__(self, model_cfg: Any, deploy_cfg: Any, device: str) -> None:
        self.model_cfg, self.deploy_cfg = load_config(model_cfg, deploy_cfg)
        self.device = device
        _names_in(_plain(self.deploy_cfg))  # both are checked now, and read again when they are used
        self._config()

    def build_pytorch_model(
        self, model_checkpoint: _File | None = None, cfg_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> Base3DDetector:
        """With no checkpoint, the weights are random."""
        refuse("build_pytorch_model", {"cfg_options": cfg_options, **kwargs})
        model = Base3DDetector(self._config())
        if model_checkpoint is not None:
            _check_fits(model.config, own := config_beside(Path(model_checkpoint)))
            load_weights(model, Path(model_checkpoint), own)
        return model.to(self.device).eval()

    def build_backend_model(self, model_files: Sequence[_File], **kwargs: Any) -> VoxelDetectionModel:
        """`model_files` is a list of one `.onnx` file."""
        kwargs.pop("data_preprocessor_updater", None)  # mmdeploy ignores it too, for this task
        refuse("build_backend_model", kwargs)
        return VoxelDetectionModel("onnxruntime", model_files, self.device, self.model_cfg, self.deploy_cfg).eval()

    def create_input(
        self, pcd: Any, input_shape: Sequence[int] | None = None, data_preprocessor: Any = None
    ) -> tuple[dict[str, Any], Any]:
        """Return what `test_step` takes, and its inputs. With a model's `data_preprocessor`, those are the network's.

        `pcd` is a file or an array, or a list of them.
        """
        refuse("create_input", {"input_shape": input_shape})
        data = packed(pcd if isinstance(pcd, list | tuple) else [pcd], self._config(), self.device)
        if data_preprocessor is None:
            return data, data["inputs"]
        data = data_preprocessor(data, False)
        return data, [data["inputs"]["voxels"][name] for name in INPUTS]

    def build_test_runner(
        self,
        model: Any,
        work_dir: _File,
        log_file: _File | None = None,
        wait_time: int = 0,
        interval: int = 1,
        **kwargs: Any,
    ) -> DeployTestRunner:
        """`model` is anything with a `test_step`. No data is opened before `test()`."""
        refuse("build_test_runner", kwargs)  # wait_time and interval are for `show`, which is refused
        return DeployTestRunner(model, Path(work_dir), log_file, _plain(self.model_cfg), self.device)

    def update_data_preprocessor(self, data_preprocessor: Any) -> Any:
        """Return it unchanged, since scans are not normalised as pictures are."""
        return data_preprocessor

    def _config(self) -> lidar.Config:
        """Read anew each time, as callers edit `model_cfg` in place."""
        return lidar.read_config(_plain(self.model_cfg))


def build_task_processor(model_cfg: Any, deploy_cfg: Any, device: str) -> VoxelDetection:
    """Take an mmdet3d config and a deploy config for ONNX Runtime, as files or as loaded."""
    return VoxelDetection(model_cfg, deploy_cfg, device)


def _check_fits(config: lidar.Config, own: lidar.Config | None) -> None:
    """`create_input` reads scans by the config alone, so it must have the units that the model has kept."""
    check_same_model(config, own)
    units = config._reading.units
    if own is not None and (wanted := units.over(own._reading.units)) != units:
        raise ValueError(
            f"{own._name} was trained on scans that were read with {wanted.as_settings()}. Add that to model_cfg."
        )


def _plain(config: Any) -> dict[str, Any]:
    return config.to_dict() if isinstance(config, mmengine.Config | mmengine.ConfigDict) else config


def _names_in(deploy: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The file's inputs and outputs."""
    with named("The deploy config"):
        whole = Section("deploy_cfg", deploy)
        whole.part("backend_config").choice("type", "onnxruntime")
        whole.part("codebase_config").fixed(type="mmdet3d", task="VoxelDetection", model_type="end2end")
        onnx = whole.part("onnx_config", default=whole.take("ir_config", {}))
        inputs = onnx.listed("input_names", onnx.take("input_names", INPUTS), 3)
        return inputs, onnx.listed("output_names", onnx.take("output_names", OUTPUTS), 3)
