"""Agree on a turn's pieces, and send each rank the tokens of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from evenbatch._support.types import Ints
from evenbatch.distributed._collectives import gathered
from evenbatch.distributed.split._keys import row_of
from evenbatch.distributed.split._routes import Route, Segments, starts_of
from evenbatch.distributed.split._samples import Samples, options_in, samples_in
from evenbatch.planning._internal import Splitting
from evenbatch.tensors._internal import IGNORED, capabilities_of, to_device


@dataclass(frozen=True)
class Block:
    """The ranks that this one shares its samples with."""

    group: Any
    splitting: Splitting
    may_overflow: bool  # the plan lets a sample that is over the block's budget go alone

    def __deepcopy__(self, _: object) -> "Block":
        return self  # a copy of a model, such as a reference or a teacher, shares the process group


class Share(NamedTuple):
    """What this rank computes."""

    inputs: dict[str, Any]  # for the model
    targets: Ints  # of each token of the row
    way_home: Route | None  # for a value of each token. None if the row is this rank's own samples
    samples: Samples  # its own

    def sent_home(self, values: Tensor) -> Tensor:
        """From a value for each token that this rank computed, to one for each token of its own samples."""
        return values if self.way_home is None else self.way_home(values)


class _Offer(NamedTuple):
    """What a rank tells the others of its call."""

    lengths: list[int]
    digest: bytes | None = None  # of its longest sample, if that is long
    manner: object = None  # what must be the same on all ranks, for them to make the same collective calls
    fault: str | None = None


def share_out(model: Any, inputs: Mapping[str, Any], block: Block) -> Share:
    """Every rank of the block must call it. A fault in any rank's call is raised on all."""
    try:
        samples = samples_in(model, inputs)
        longest = int(samples.lengths.argmax())
        digest = samples.digest(longest) if block.splitting.is_long(samples.lengths[longest]) else None
        manner = torch.is_grad_enabled(), model.training, bool(inputs.get("fused_lm_head"))
        offer = _Offer(samples.lengths.tolist(), digest, manner)
    except Exception as error:  # the others would be left waiting
        offer = _Offer([], fault=str(error))
    offers = gathered(offer, block.group)
    _check_offers(offers, block.group)

    lengths = np.array([length for offer in offers for length in offer.lengths])
    homes = np.repeat(np.arange(len(offers)), [len(offer.lengths) for offer in offers])
    originals = _originals(offers)
    distinct = np.flatnonzero(originals == np.arange(len(lengths)))
    _check_fits(lengths[distinct], block)
    pieces = block.splitting.pieces(lengths[distinct], homes[distinct])
    pieces[:, 0] = distinct[pieces[:, 0]]
    check_length(model, int(lengths[pieces[pieces[:, 2] > 0, 0]].max(initial=0)))

    device = model.get_input_embeddings().weight.device
    tokens, way_home = samples.tokens, None
    if len(pieces) != len(lengths) or len(distinct) != len(lengths) or (pieces[:, 1] != homes[pieces[:, 0]]).any():
        outward, homeward = _segments(pieces, lengths, homes, originals)
        tokens = Route(outward, block.group, device)(to_device(tokens, device)).cpu().numpy()
        way_home = Route(homeward, block.group, device)
    if not len(tokens):  # it must still make every collective call, and give DDP a gradient
        tokens = np.array([[*samples.tokens[0, :2], IGNORED]])
        rank = dist.get_rank(block.group)
        pieces = np.insert(pieces, np.searchsorted(pieces[:, 1], rank), (len(lengths), rank, 0, 1), axis=0)
    ids, positions = to_device(tokens[:, :2].T.copy(), device)[:, None]
    row = {"input_ids": ids, "position_ids": positions, "flat_row": row_of(pieces, block.group, device)}
    return Share(options_in(inputs) | row, tokens[:, 2].copy(), way_home, samples)


def check_length(model: Any, longest: int) -> None:
    """Past its `plain_length`, a model treats a token by the length of its whole row, which a piece does not know."""
    if longest > (limit := capabilities_of(model).plain_length):
        raise ValueError(
            f"{type(model).__name__} scales its positions or its attention by the length of the row, past {limit:,} "
            f"tokens, so a sample of {longest:,} cannot be split. Cut the samples to that length, or train without "
            "context_parallel."
        )


def _check_offers(offers: list[_Offer], group: Any) -> None:
    for rank, offer in zip(dist.get_process_group_ranks(group), offers, strict=True):
        if offer.fault is not None:
            raise ValueError(f"Rank {rank}'s batch cannot be shared with its block: {offer.fault}.")
    if len({offer.manner for offer in offers}) > 1:
        raise ValueError("Some ranks of a block are training, and some are not. Call the model alike on all of them.")


def _check_fits(lengths: Ints, block: Block) -> None:
    """Evaluation's batches may be anyone's, and need far less memory."""
    ranks, budget = block.splitting.ranks, block.splitting.budget
    if lengths.sum() > ranks * budget and torch.is_grad_enabled() and not block.may_overflow:
        raise ValueError(
            f"A block of {ranks} ranks was given {lengths.sum():,} tokens, which is over the budget of {budget:,} for "
            "each. Take the batches from the sampler, give it each sample's true length, and have the dataset give "
            "all ranks the same sample for an index."
        )


def _originals(offers: list[_Offer]) -> Ints:
    """For each sample, the one that is computed for it: itself, unless it is a whole batch that copies another.

    Such is the filler of a rank with nothing to load, where the data has no short sample or the block has no room.
    """
    counts = np.array([len(offer.lengths) for offer in offers])
    originals, firsts = np.arange(counts.sum()), starts_of(counts)
    seen: dict[bytes, int] = {}
    for rank in np.argsort(counts == 1, kind="stable").tolist():
        if (digest := offers[rank].digest) is not None:
            longest = firsts[rank] + np.argmax(offers[rank].lengths)
            original = seen.setdefault(digest, longest)
            originals[longest] = original if counts[rank] == 1 else longest
    return originals


def _segments(pieces: Ints, lengths: Ints, homes: Ints, originals: Ints) -> tuple[Segments, Segments]:
    """The pieces' ways from their homes, and back to those and to the homes of their copies."""
    samples, ranks, starts, stops = pieces.T
    sizes, at_home = stops - starts, starts_of(lengths, homes)
    in_row = starts_of(sizes, ranks)
    outward = Segments(homes[samples], at_home[samples] + starts, ranks, in_row, sizes)

    copies = np.flatnonzero(originals != np.arange(len(lengths)))
    copy, copied = np.nonzero(originals[copies, None] == samples)
    owners, returned = np.append(samples, copies[copy]), np.append(np.arange(len(pieces)), copied)
    places = at_home[owners] + starts[returned]
    return outward, Segments(ranks[returned], in_row[returned], homes[owners], places, sizes[returned])
