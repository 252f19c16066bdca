"""What a trainer needs for samples with images or audio: their sizes, their towers' cost, and a tower on every rank."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from evenbatch._support.types import Ints
from evenbatch._support.wrappers import unwrapped
from evenbatch.integrations._loader_checks import is_iterable
from evenbatch.integrations.transformers._isolation import trying_collator
from evenbatch.integrations.transformers._measure import Count, count_records, media_tokens_in
from evenbatch.integrations.transformers._pairs import check_can_unpad, on_pairs, unpad_models
from evenbatch.integrations.transformers._ranks import DataParallel
from evenbatch.integrations.transformers._records import (
    ANSWERS,
    OneAnswer,
    conversation_of,
    has_file_columns,
    has_files,
    is_conversation,
    undecoded,
)
from evenbatch.integrations.transformers._sizes import Measure, measured
from evenbatch.integrations.transformers._vision import is_balanced
from evenbatch.planning import Cost
from evenbatch.tensors._internal import IGNORED, is_per_token, media_in, takes_media, tower_weights_per_token

_Collate = Callable[[list[Any]], Any]


def has_media(trainer: Any) -> bool:
    """Whether the model takes images or audio, and the collator is to make the tokens of a set that can be indexed."""
    dataset = trainer.train_dataset
    if not has_towers(trainer.model) or is_iterable(dataset) or not len(dataset):
        return False
    if on_pairs(trainer):
        return has_file_columns(dataset[0])
    return not (isinstance(sample := dataset[0], Mapping) and "input_ids" in sample)


def needs_every_tower(trainer: Any) -> bool:
    """Whether ranks would hang, or miss a gradient, if one skipped a tower. DDP that seeks unused weights does not."""
    args = trainer.args
    if DataParallel.of(trainer).ranks == 1 or not has_towers(trainer.model) or is_balanced(trainer.model):
        return False
    switches = [getattr(args, f"{kind}_checkpointing", False) for kind in ("gradient", "activation")]
    recomputes = any(switches) or unwrapped(trainer.model).is_gradient_checkpointing
    return _is_sharded(trainer) or recomputes or args.ddp_find_unused_parameters is False


def check_pairs_run_every_tower(trainer: Any) -> None:
    """A filler cannot stand in for a pair, since the trainer would count it in its mean."""
    if DataParallel.of(trainer).ranks == 1 or not on_pairs(trainer) or not has_media(trainer):
        return
    has_sharded_reference = getattr(trainer, "ref_model", None) is not None and _is_sharded(trainer)
    if not has_sharded_reference and not needs_every_tower(trainer):
        return
    if len(set(map(has_files, undecoded(trainer.train_dataset)))) > 1:
        balancing = ", or call evenbatch.integrations.transformers.balance_vision(trainer.model) before attach"
        raise ValueError(
            "Some of the pairs have no image, so a rank could skip a tower that the others run. Train on those in a "
            f"run of their own{'' if has_sharded_reference else balancing}."
        )


def _is_sharded(trainer: Any) -> bool:
    by_trainer = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    return by_trainer or any(isinstance(weight, DTensor) for weight in trainer.model.parameters())


def has_towers(model: Any) -> bool:
    model = unwrapped(model)
    is_decoder = hasattr(model, "base_model_prefix") and not model.config.is_encoder_decoder and model.can_generate()
    return is_decoder and takes_media(model)


def media_sizes(trainer: Any, loader: Any, packed: bool, show_progress: bool) -> Ints:
    """Each sample's tokens, and those of them that a tower computes. A pair's rows share no prompt."""
    if not on_pairs(trainer):
        return _row_sizes(trainer, loader, loader.dataset, slice(None), show_progress)
    chosen, rejected = (
        _row_sizes(trainer, loader, OneAnswer(loader.dataset, answer), row, show_progress)
        for row, answer in enumerate(ANSWERS)
    )
    sizes, longer = chosen + rejected, np.maximum(chosen[:, 0], rejected[:, 0])
    if packed:
        unpad_models(trainer)
        check_can_unpad(trainer, longer.max())
    else:
        sizes[:, 0] = 2 * longer
    return sizes


def _row_sizes(trainer: Any, loader: Any, records: Any, rows: int | slice, show_progress: bool) -> Ints:
    """Of some of the rows that the collator makes of each sample. The collator has the last word."""
    config, dataset, collator = unwrapped(trainer.model).config, loader.dataset, trainer.data_collator
    limit = getattr(collator, "max_length", None) or np.inf

    def collated(sample: Any) -> Count:
        batch = loader.collate_fn([copy.copy(sample)])
        ids = _real_ids(batch, rows).flatten()
        return Count(len(ids), media_tokens_in(ids.numpy(), config))

    processor = getattr(collator, "processor", trainer.processing_class)
    with trying_collator(trainer):
        if hasattr(processor, "tokenizer") and is_conversation(dataset[0]):
            return count_records(records, processor, lambda index, _: collated(dataset[index]), show_progress, limit)
        return measured(dataset, collated, show_progress)


def stream_measure(trainer: Any, loader: Any) -> Measure:
    """A stream cannot be looked at beforehand, so each sample shows by itself whether the collator makes its tokens."""
    model = unwrapped(trainer.model)

    def collated_size(sample: Any) -> int:
        with trying_collator(trainer):
            return len(_real_ids(loader.collate_fn([copy.copy(sample)]), 0))

    return replace(Measure.of(model), of_record=collated_size if has_towers(model) else None)


def tower_cost(model: Any) -> Cost:
    """Of the tokens that a tower computes, in the unit of `transformer_cost`."""
    return Cost(linear=tower_weights_per_token(unwrapped(model)))


@dataclass
class _Filler:
    sample: Any
    names: frozenset[str]  # of the towers' inputs that it brings
    ids: Tensor


@dataclass
class WithEveryTower:
    """A collator whose every batch runs each tower that the training set uses.

    A model skips a tower that has no input. Under FSDP the other ranks then wait for ever, and DDP misses its gradient.
    So a batch with no image gets the shortest sample that has one, with no labels. The same goes for audio and video.
    """

    collate: _Collate
    fillers: list[_Filler] = field(default_factory=list)

    def learn(self, samples: Iterable[Any]) -> None:
        """Choose the fillers among some samples of the training set."""
        shortest: dict[frozenset[str], _Filler] = {}
        for sample in samples:
            batch = self.collate([copy.copy(sample)])
            if not (names := _tower_inputs(batch)):
                continue
            filler = _Filler(sample, names, _real_ids(batch, 0))
            if filler.names not in shortest or len(filler.ids) < len(shortest[filler.names].ids):
                shortest[filler.names] = filler
        self.fillers = sorted(shortest.values(), key=lambda filler: len(filler.ids))

    def __call__(self, samples: list[Any]) -> Any:
        batch = self.collate(list(map(copy.copy, samples)))  # a collator may change its samples
        present, added = _tower_inputs(batch), []
        if unknown := present.difference(*(filler.names for filler in self.fillers)):
            raise ValueError(
                f"A batch has {min(unknown)}, and none of the samples that attach looked at has, so the other ranks "
                "would skip that tower. Put such a sample first in the training set."
            )
        for filler in self.fillers:
            if not filler.names <= present:
                present |= filler.names
                added.append(filler)
        if not added:
            return batch
        batch = self.collate([*samples, *(copy.copy(filler.sample) for filler in added)])
        labels = batch.get("labels")
        if not isinstance(labels, Tensor) or labels.shape != (len(samples) + len(added), batch["input_ids"].shape[1]):
            raise ValueError(
                "A batch has no image or audio, so this rank would skip a tower that the others run. Call "
                "evenbatch.integrations.transformers.balance_vision(trainer.model) before attach, or train on the "
                "samples that have only text in a run of their own."
            )
        rows = list(range(len(labels)))
        for filler in reversed(added):  # the collator may have sorted them
            row = next((row for row in reversed(rows) if torch.equal(_real_ids(batch, row), filler.ids)), rows[-1])
            rows.remove(row)
            labels[row] = IGNORED
        return batch


def filler_candidates(dataset: Any, sizes: Any) -> list[int]:
    """The shortest sample with each mix of images, audio and video. `sizes` are those of `media_sizes`, or None."""
    if not isinstance(dataset[0], Mapping) or not is_conversation(dataset[0]):
        with_media: Any = [] if sizes is None else np.flatnonzero(sizes[:, 1])
        return [int(with_media[sizes[with_media, 0].argmin()])] if len(with_media) else []
    shortest: dict[frozenset[str], int] = {}
    records = OneAnswer(dataset, ANSWERS[0]) if ANSWERS[0] in dataset[0] else undecoded(dataset)
    for index, record in enumerate(records):
        best = shortest.setdefault(kinds := conversation_of(record).kinds(), index)
        if sizes is not None and sizes[index, 0] < sizes[best, 0]:
            shortest[kinds] = index
    return list(shortest.values())


def _tower_inputs(batch: Mapping[str, Any]) -> frozenset[str]:
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return frozenset()
    shape = batch["input_ids"].shape
    return frozenset(name for name in media_in(batch) if not is_per_token(name, batch[name], shape))


def _real_ids(batch: Mapping[str, Any], row: int | slice) -> Tensor:
    mask = batch.get("attention_mask")
    return batch["input_ids"][row][mask[row].bool()] if isinstance(mask, Tensor) else batch["input_ids"][row]
