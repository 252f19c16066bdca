"""Make a transformers `Trainer` follow a plan: check its setup, and take the plan's options from it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from transformers import Trainer

from evenbatch._support.types import Budget
from evenbatch._support.wrappers import unwrapped
from evenbatch.integrations._examples import Flattened, lengths_in
from evenbatch.integrations._loader import Sizes, check_dataset, check_sampler, is_iterable, sampler_for, with_fixed
from evenbatch.integrations._pairs import check_order_is_free, on_pairs, pair_sizes, unpad_models
from evenbatch.integrations._streamed import Streamed, stream_options
from evenbatch.integrations._trainer_overrides import Loader, Overrides, TrainerLoader, TrainerStream
from evenbatch.planning import Cost
from evenbatch.tensors import padding_free
from evenbatch.tensors._internal import is_installed
from evenbatch.training._internal import default_cost

_Trainer = TypeVar("_Trainer")


def attach(trainer: _Trainer, budget: Budget = None, *, sizes: Sizes = None, **options: Any) -> _Trainer:
    """Make a `Trainer`, or any subclass, train on a plan, and return it. Every process must call it.

    The loss is weighed by the step's targets, and checkpoints carry the position. Evaluation is left as it was.
    A trainer whose loss depends on the batch, such as TRL's KTO, GRPO and RLOO, is refused: use `tensors.unpad`.

    Args:
        trainer: Its ranks and `gradient_accumulation_steps` hold. The plan replaces its batch size and its order.
        budget: The most that one batch may occupy.
        sizes: By default the lengths of the training set's `input_ids`, or each pair's tokens. A dict makes a
            mixture, which takes `weights`. An iterable training set becomes a stream, which takes `size` and `sharded`.
        options: The plan's. With `layout="packed"`, the collator's output is flattened into one row. By default `seed`
            is the trainer's, `cost` comes from the model's config, and `multiple_of` from the collator.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}. Pass a transformers Trainer.")
    layout = options.get("layout", "padded")
    packed = (layout if isinstance(layout, str) else layout[0]) == "packed"
    measured: tuple[Any, Any] = (None, sizes)  # a dataset, and its sizes

    def planned(plain_loader: Callable[[], Any]) -> Loader:
        nonlocal measured
        _check(trainer, packed)
        plain = plain_loader()
        if sizes is None and measured[0] is not trainer.train_dataset and not is_iterable(trainer.train_dataset):
            found = pair_sizes(trainer, plain, packed) if on_pairs(trainer) else lengths_in(trainer.train_dataset)
            measured = trainer.train_dataset, found
        return _loader(trainer, plain, measured[1], budget, options, packed)

    if isinstance(sizes, Mapping) and "steps" in options and trainer.args.max_steps <= 0:
        trainer.args.max_steps = options["steps"]
    Overrides(trainer, planned)
    return trainer


def _loader(trainer: Any, plain: Any, sizes: Any, budget: Budget, options: dict[str, Any], packed: bool) -> Loader:
    args, model, pairs = trainer.args, unwrapped(trainer.model), on_pairs(trainer)
    streaming = is_iterable(trainer.train_dataset)
    if (streaming or isinstance(sizes, Mapping)) and args.max_steps <= 0:
        raise ValueError("A mixture or a stream has no length of its own. Set max_steps in the trainer's arguments.")
    rows, cost = (
        2 if pairs and not packed else 1,
        default_cost(model, _like_sizes(sizes, budget, streaming)),
    )  # a padded pair is two rows of half its size
    multiple = None if packed else getattr(trainer.data_collator, "pad_to_multiple_of", None)
    options = {
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "cost": cost and Cost(quadratic=cost.quadratic / rows),
        "multiple_of": rows * multiple if multiple else 1,
        "empty": "filler",
        **options,
    }
    place = {"rank": args.process_index, "ranks": args.world_size, "accumulate": args.gradient_accumulation_steps}
    collate = Flattened(plain.collate_fn, model) if packed and not pairs else plain.collate_fn
    loader: Loader
    if streaming:
        options = stream_options(sizes, options | {"collate": collate})
        loader = TrainerStream(trainer, Streamed(plain, trainer.train_dataset, budget, options, "trainer", **place))
    else:
        if isinstance(sizes, Mapping):
            options = with_fixed(options, "trainer", {"steps": args.max_steps})
        loader = TrainerLoader(
            trainer, plain, sampler_for(sizes, budget, options, "trainer", epoch=0, **place), collate
        )
    if packed and pairs:
        unpad_models(trainer)
    elif packed and not is_installed(model):
        padding_free(model)
    return loader


def _like_sizes(sizes: Any, budget: Budget, streaming: bool) -> Any:
    """Something with as many dimensions as the sizes."""
    return [budget] if streaming else next(iter(sizes.values()), []) if isinstance(sizes, Mapping) else sizes


def _check(trainer: Any, packed: bool) -> None:
    args = trainer.args
    check_order_is_free(trainer)
    if packed and getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError('Virtual tokens would join only the first sample of a row. Pass layout="padded".')
    if getattr(args, "packing", False):
        raise ValueError(
            'packing=True has joined or cut the samples already. Set it to False, and pass layout="packed" to attach.'
        )
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size cannot change a plan. Set it to False, and lower the budget.")
    if args.n_gpu > 1:
        raise ValueError("DataParallel would split each batch again. Start a process for each GPU, with torchrun.")
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ValueError(
            "attach does not support tensor, context or sequence parallelism. Use data parallelism alone, or "
            "evenbatch.BatchSampler with group=."
        )
    if trainer.train_dataset is None:
        raise ValueError("The trainer has no train_dataset. Give it one before attach.")
    if is_iterable(trainer.train_dataset):
        if on_pairs(trainer):
            raise TypeError("A trainer of pairs needs a train_dataset that can be indexed. Load it without streaming.")
        return
    check_dataset(trainer.train_dataset)
    if getattr(trainer._get_train_sampler, "__func__", None) is not Trainer._get_train_sampler:
        check_sampler(trainer._get_train_sampler(), trainer.train_dataset)
