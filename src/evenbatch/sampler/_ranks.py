"""Find out which rank this is, and whether the ranks agree.

PyTorch is never imported here. A process that has a process group has imported it already.
"""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evenbatch._support.checks import whole
from evenbatch._support.launch import check_is_alone, process_group


@dataclass(frozen=True)
class RankGroup:
    """The data-parallel ranks, and which of them this process is."""

    rank: int
    ranks: int
    process_group: Any = None
    assumed: bool = False  # the caller named neither the ranks nor a group

    def check_still_true(self) -> None:
        """Refuse to serve a shard that was chosen before the process group said otherwise."""
        if self.assumed and (now := _in_default_group()) and now != (self.rank, self.ranks):
            raise RuntimeError(
                f"The sampler was built as rank {self.rank} of {self.ranks}, but the process group now makes this rank "
                f"{now[0]} of {now[1]}. Build it after init_process_group, or pass rank and ranks."
            )

    @property
    def connected(self) -> bool:
        """Where `ranks` was given and is not the whole world, we cannot know who else will call."""
        now = _in_default_group()
        return self.ranks > 1 and now is not None and (self.process_group is not None or now[1] == self.ranks)

    def gathered(self, value: Any) -> list[Any]:
        """Every rank's value, or only this one's if the ranks are not `connected`."""
        if not self.connected:
            return [value]
        values: list[Any] = [None] * self.ranks
        _distributed().all_gather_object(values, value, group=self.process_group)
        return values

    def summed(self, count: float) -> float:
        """The sum of all ranks' counts."""
        if self.ranks == 1:
            return count
        if not self.connected:
            raise RuntimeError(
                f"The sampler has no process group of its {self.ranks} ranks to add up their targets in. Call "
                "init_process_group, and pass group= if that is not the data-parallel one. Or add them up yourself, "
                "and pass summed=True."
            )
        on_gpu = "nccl" in _distributed().get_backend_config(self.process_group)
        torch = sys.modules["torch"]
        total = torch.tensor([count], dtype=torch.float64, device="cuda" if on_gpu else "cpu")
        _distributed().all_reduce(total, group=self.process_group)
        return float(total)

    def check_all_hold(self, facts: Mapping[str, object]) -> None:
        """Raise on every rank unless all hold the same `facts`, and each has a shard of its own."""
        if not self.connected:
            return
        reports = self.gathered((self.rank, facts))
        for name in facts:
            for other, (_, theirs) in enumerate(reports):
                if theirs[name] != reports[0][1][name]:
                    raise RuntimeError(
                        f"Ranks 0 and {other} do not hold the same {name}, so samples would be repeated and missed. "
                        "Give every rank the same sizes, options and seed (not seed + rank), call set_epoch on all of "
                        "them, and load the same state on all."
                    )
        claimed = [rank for rank, _ in reports]
        if sorted(claimed) != list(range(self.ranks)):
            raise RuntimeError(f"The processes passed rank={claimed}. Give each its own rank, or pass group.")


def find_ranks(rank: int | None, ranks: int | None, group: Any) -> RankGroup:
    if (group := process_group(group)) is not None:
        if rank is not None or ranks is not None:
            raise ValueError("group decides rank and ranks. Pass either group, or rank and ranks.")
        if _in_default_group() is None:
            raise ValueError("group was given, but there is no process group. Call init_process_group first.")
        if (rank := _distributed().get_rank(group)) < 0:
            raise ValueError("This process is not a member of group. Pass its own data-parallel group.")
        return RankGroup(rank, _distributed().get_world_size(group), group)
    if rank is None and ranks is None:
        if not (launched := _in_default_group() or _from_launcher()):
            check_is_alone()
        return RankGroup(*(launched or (0, 1)), assumed=True)
    if rank is None or ranks is None:
        raise ValueError("rank and ranks come together. Pass both, or neither to take them from the process group.")
    rank, ranks = whole("rank", rank, least=0), whole("ranks", ranks, least=1)
    if rank >= ranks:
        raise ValueError(f"rank is {rank}, and ranks is {ranks}. Pass a rank from 0 to {ranks - 1}.")
    return RankGroup(rank, ranks)


def _distributed() -> Any:
    return sys.modules.get("torch.distributed")


def _in_default_group() -> tuple[int, int] | None:
    distributed = _distributed()
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def _from_launcher() -> tuple[int, int] | None:
    """`torchrun` sets these two before the script starts, and `init_process_group` reads the same."""
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks) else None
