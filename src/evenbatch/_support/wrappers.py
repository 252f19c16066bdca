"""Find a model inside its wrappers."""

from typing import Any

# A wrapper's class, and the attribute that leads inwards. Names, so that none of these libraries is imported.
_INWARDS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
}


def unwrapped(model: Any) -> Any:
    """The model inside `torch.compile`, DDP, FSDP, DeepSpeed and PEFT, in any order."""
    for kind in type(model).__mro__:
        if kind.__name__ in _INWARDS:
            return unwrapped(getattr(model, _INWARDS[kind.__name__]))
    return model
