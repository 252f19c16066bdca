"""Make a transformers `Trainer` follow a plan."""

from typing import Any, Literal, TypeVar

from transformers import Trainer

from evenbatch._support.types import Budget
from evenbatch.integrations._loader import Sizes
from evenbatch.integrations._targets import Targets
from evenbatch.integrations.transformers._options import AttachOptions
from evenbatch.integrations.transformers._overrides import Overrides

_Trainer = TypeVar("_Trainer")
_OFF_IF_NONE = ("step_budget", "buckets", "context_parallel")


def attach(
    trainer: _Trainer,
    budget: Budget | Literal["auto"] = None,
    *,
    step_budget: Budget = None,
    memory: float | str | None = None,
    context: int | None = None,
    sizes: Sizes = None,
    sources: str | None = None,
    targets: Targets = None,
    **options: Any,
) -> _Trainer:
    """Make a `Trainer`, or any subclass, train on a plan, and return it. Every process must call it.

    Every target of the run counts the same, and checkpoints carry the position. Evaluation keeps its own batches. A
    loss that depends on which samples share a batch, such as CLIP's, KTO's or GRPO's, is refused: use `tensors.unpad`.

    Args:
        trainer: Its ranks and `gradient_accumulation_steps` hold. The plan replaces its batch size and its order.
        budget: The most that one batch may occupy. For an encoder-decoder, one number limits inputs and labels each.
            With `"auto"`, it is found from the memory when training begins.
        step_budget: What a whole step may occupy, over all ranks. It sets the trainer's `gradient_accumulation_steps`.
            Without it, a resumed run keeps the size of step that it began with, on any ranks.
        memory: For `"auto"`, the most that the process's tensors may take on the device, in bytes or as `"20GiB"`. By
            default it is what the device can give, less a margin. A CPU needs it given.
        context: Cut documents with more tokens than this into `evenbatch.Chunks`. TRL needs `max_length=None` for it.
        sizes: One for each sample, or a function of a sample. By default the length of its `input_ids` or its audio,
            with that of its `labels` for an encoder-decoder, or each pair's tokens. A dict makes a mixture, which takes
            `weights`. An iterable training set becomes a stream, which takes `sharded`.
        sources: The column that names each sample's source. It makes a mixture, which takes `weights`.
        targets: What the loss is a mean over: `"tokens"`, which are the labels that are not −100, `"samples"`, `"sum"`
            for none, or a function that gives a batch's count. By default a few samples are tried to find out, before
            the first update.
        options: The plan's. With `layout="packed"`, the collator's output is flattened into one row. By default `seed`
            is the trainer's, `cost` comes from the model's config, and `multiple_of` from the collator.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}. Pass a transformers Trainer.")
    options["step_budget"] = step_budget
    plan = {name: value for name, value in options.items() if value is not None or name not in _OFF_IF_NONE}
    given = AttachOptions(budget, sizes, sources, targets, memory, context, plan)
    if given.is_mixture and "steps" in plan and trainer.args.max_steps <= 0:
        trainer.args.max_steps = plan["steps"]
    Overrides(trainer, given)
    return trainer
