"""MindSpeed-MM's balancing by count. docs/migrating.md lists what differs."""

from typing import Any

import evenbatch.distributed  # noqa: F401  # isort: skip - first, so that a missing package names its extra

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from evenbatch._support.types import Ints
from evenbatch.compat._lacking import lacking
from evenbatch.distributed._internal import before_reducing

__all__ = ["EncoderBalanceComm", "dist_sort"]

__getattr__ = lacking(
    __name__,
    "MindSpeed-MM",
    "To balance an encoder, use evenbatch.distributed.Balanced, and for the rest MindSpeed-MM.",
    {},
)


def dist_sort(image_num_list: ArrayLike) -> tuple[Ints, list[int]]:
    """Return how many rows each rank sends to each, and how many each then holds. The argument is not changed."""
    counts = np.array(image_num_list, np.int64)
    if counts.ndim != 1 or not len(counts) or counts.min() < 0:
        raise ValueError(f"image_num_list is {image_num_list!r}. Pass each rank's count, zero or more.")
    even, odd = divmod(int(counts.sum()), len(counts))
    target = np.full(len(counts), even)
    # The odd rows stay with ranks that already hold more, and the rest go to those that hold fewest.
    target[np.argsort(np.where(counts > even, -1, counts), kind="stable")[:odd]] += 1
    # Lay the surpluses end to end from the last rank, and the shortfalls likewise. Each overlap is a transfer.
    spare, short = np.maximum(counts - target, 0), np.maximum(target - counts, 0)
    spare_end, short_end = (np.cumsum(amounts[::-1])[::-1] for amounts in (spare, short))
    overlap = np.minimum.outer(spare_end, short_end) - np.maximum.outer(spare_end - spare, short_end - short)
    return np.maximum(overlap, 0), target.tolist()


class EncoderBalanceComm(torch.autograd.Function):
    """`apply(rows, group)` evens the rows out, and also returns the `transfer` that `apply` takes to send them back."""

    @classmethod
    def apply(cls, input_tensor: Tensor, *arguments: Any) -> Any:
        """Take the arguments of `forward`. The gradients go back before DDP reduces any, as NCCL needs one order."""
        return super().apply(before_reducing(input_tensor), *arguments)  # type: ignore[no-untyped-call]

    @staticmethod
    def forward(
        ctx: Any, input_tensor: Tensor, group: Any, transfer: Any = None, nopadding: bool = False, skip: bool = False
    ) -> Any:
        """Move rows between the ranks of `group`. Call it through `apply`, on every rank.

        Args:
            ctx: PyTorch passes it.
            input_tensor: This rank's rows.
            group: The process group.
            transfer: What an earlier call returned, to send its rows back. Without it, the counts are evened out.
            nopadding: With a `transfer`, use every row. Otherwise those past this rank's evened count are cut off.
            skip: Work out the transfer, but move nothing.

        Returns:
            The rows that this rank now holds. With `skip` or with no `transfer`, those and the way back as a pair.
        """
        rank, ranks, rows = dist.get_rank(group), dist.get_world_size(group), input_tensor
        if transfer is None:
            counts = [torch.zeros(1, dtype=torch.int64, device=rows.device) for _ in range(ranks)]
            dist.all_gather(counts, counts[0].new_full((1,), len(rows)), group=group)
            moves, target = dist_sort(torch.cat(counts).tolist())
        else:
            moves, target = np.asarray(transfer[0]).astype(np.int64), transfer[1]
            if moves.shape != (ranks, ranks):
                raise ValueError(
                    f"transfer has shape {moves.shape}, for {ranks} ranks. Pass what the first call returned."
                )
            rows = rows if nopadding else rows[: int(target[rank])]
        ctx.route, ctx.padding = (moves.T * (not skip), rank, group), len(input_tensor) - len(rows)
        moved = _moved(rows, moves * (not skip), rank, group)
        return (moved, [moves.T, target]) if skip or transfer is None else moved

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        """Send each row's gradient to the rank that the row came from. Rows that were cut off get zeros."""
        returned = _moved(gradient, *ctx.route)
        return torch.cat([returned, returned.new_zeros(ctx.padding, *returned.shape[1:])]), None, None, None, None


def _moved(rows: Tensor, moves: Ints, rank: int, group: Any) -> Tensor:
    """Send the last rows away, and put those that arrive after the ones that stay."""
    if not moves.any():
        return rows
    leaving, arriving = moves[rank].tolist(), moves[:, rank].tolist()
    if sum(leaving) > len(rows):
        raise ValueError(
            f"transfer has rank {rank} send {sum(leaving)} rows, but it holds {len(rows)}. Pass all its rows."
        )
    staying, *parts = rows.split([len(rows) - sum(leaving), *leaving])
    least = int(moves.max()) if rows.device.type == "cpu" else 0  # Gloo takes only parts of one size
    parts = [torch.cat([part, part.new_zeros(max(least - len(part), 0), *part.shape[1:])]) for part in parts]
    inboxes = [rows.new_empty(max(least, count), *rows.shape[1:]) for count in arriving]
    try:
        dist.all_to_all(inboxes, parts, group=group)
    except RuntimeError as error:
        if "does not support alltoall" not in str(error):
            raise
        dist.all_to_all_single(joined := torch.cat(inboxes), torch.cat(parts), group=group)  # an older Gloo
        inboxes = list(joined.split(least))
    return torch.cat([staying, *(inbox[:count] for inbox, count in zip(inboxes, arriving, strict=True))])
