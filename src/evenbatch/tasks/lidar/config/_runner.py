"""The settings that mmengine's runner takes from a config, and which the command's flags replace here."""

from collections.abc import Mapping
from typing import Any

_WHOLE = (
    *("optim_wrapper", "param_scheduler", "auto_scale_lr", "train_cfg", "val_cfg", "test_cfg", "resume", "randomness"),
    *("default_hooks", "custom_hooks", "val_dataloader", "val_evaluator", "test_evaluator", "data_preprocessor"),
    *("model_wrapper_cfg", "sync_bn", "find_unused_parameters", "compile", "activation_checkpointing", "runner_type"),
    *("env_cfg", "launcher", "work_dir", "experiment_name", "visualizer", "log_processor", "log_level"),
    *("optimizer", "optimizer_config", "lr_config", "momentum_config", "runner", "resume_from", "data"),  # before 1.1
)
_FOLLOWED = {"dataset", "pipeline", "metainfo", "box_type_3d", "test_mode", "type"}


def unfollowed_in(document: Mapping[str, Any]) -> tuple[str, ...]:
    """Their names. A config's other names are its own variables, which mmdet3d does not read either."""
    names = [name for name in _WHOLE if document.get(name)]
    for loader in ("train_dataloader", "test_dataloader"):
        part, keys = document.get(loader), []
        while isinstance(part, Mapping):
            keys += [str(key) for key, value in part.items() if key not in _FOLLOWED and value is not None]
            keys += [str(part["type"])] if "type" in part and "dataset" in part else []  # it repeats or weighs frames
            part = part.get("dataset")
        if keys := [key for key in dict.fromkeys(keys) if key != "data_prefix" or len(keys) > 1]:
            names.append(f"{loader} ({', '.join(keys)})")
    return tuple(names)
