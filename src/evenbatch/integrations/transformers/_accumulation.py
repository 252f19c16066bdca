"""Give a trainer the accumulation that its plan has, and remember the one that the user gave."""

from typing import Any

_REMEMBERED = "evenbatch_accumulation"  # on the arguments, since several trainers may share them


def users_accumulation(args: Any) -> int:
    given, planned = getattr(args, _REMEMBERED, (0, 0))
    return given if args.gradient_accumulation_steps == planned else args.gradient_accumulation_steps


def set_accumulation(trainer: Any, accumulate: int) -> None:
    args = trainer.args
    if accumulate == args.gradient_accumulation_steps:
        return
    setattr(args, _REMEMBERED, (users_accumulation(args), accumulate))
    args.gradient_accumulation_steps = accumulate
    if trainer.is_deepspeed_enabled:
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        config["gradient_accumulation_steps"] = accumulate
        if "train_batch_size" in config:  # DeepSpeed checks that it is this product
            config["train_batch_size"] = args.world_size * args.per_device_train_batch_size * accumulate
