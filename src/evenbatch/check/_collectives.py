"""Check what the ranks do together. Each check finishes its collectives before it judges, so that no rank waits."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import evenbatch as eb
from evenbatch.check._machine import versions
from evenbatch.check._outcome import expect
from evenbatch.check._planner import uneven_sizes
from evenbatch.distributed import Balanced, loss_scale
from evenbatch.distributed._internal import gathered, rank_and_ranks


def agreement() -> str:
    sizes = uneven_sizes(64 * rank_and_ranks()[1], 256)
    installs, shares = zip(*gathered((versions(), list(eb.BatchSampler(sizes, 1024, layout="packed")))), strict=True)
    differing = sorted({name for install in installs for name, _ in install.items() ^ installs[0].items()})
    expect(not differing, f"the ranks have different versions of {', '.join(differing)}")
    served = sorted(index for share in shares for batch in share for index in batch)
    expect(served == list(range(len(sizes))), "the ranks do not serve each sample once between them")
    expect(len(set(map(len, shares))) == 1, "the ranks take unequal steps")
    return f"{len(shares)} ranks have the same versions, and share one plan"


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head, self.branch = nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(8, 1)
        self.encoder: nn.Module = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        self.unused = nn.Linear(1, 1)  # on every rank, so it must get no gradient

    def forward(self, rows: Tensor) -> Tensor:
        """A rank with no rows leaves `branch` unused."""
        early = self.branch(rows).square().sum() if len(rows) else 0
        return early + self.head(self.encoder(self.stem(rows))).square().sum()


def gradients(device: torch.device) -> str:
    """The first rank has most of the rows, and the last has none."""
    rank, ranks = rank_and_ranks()
    torch.manual_seed(0)
    plain, counts = _Network().double(), [4 * ranks, *[1] * (ranks - 2), 0]
    rows, balanced = torch.randn(sum(counts), 8, dtype=torch.float64), copy.deepcopy(plain).to(device)
    balanced.encoder = Balanced(balanced.encoder)
    parallel = DistributedDataParallel(balanced, find_unused_parameters=True)
    share = rows.split(counts)[rank].to(device)
    for _ in range(2):
        (plain(rows) / len(rows)).backward()
        (parallel(share) * loss_scale(len(share))).backward()
    for (name, expected), weight in zip(plain.named_parameters(), balanced.parameters(), strict=True):
        expect(_is_close(weight.grad, expected.grad), f"the gradient of {name} is not that of one process")
    return "DDP, loss_scale and Balanced give the gradient of one process"


def _is_close(gradient: Tensor | None, expected: Tensor | None) -> bool:
    if gradient is None or expected is None:
        return gradient is expected
    return torch.allclose(gradient.cpu(), expected)
