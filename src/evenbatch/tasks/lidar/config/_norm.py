"""Batch norm, as a config gives it."""

from dataclasses import dataclass, field

from evenbatch.tasks.lidar.config._section import Section


@dataclass(frozen=True)
class Norm:
    eps: float
    momentum: float = field(compare=False)
    kind: str = field(compare=False)


def norm_of(owner: Section, axes: str, eps: float = 1e-3, momentum: float = 0.01) -> Norm:
    """`eps` and `momentum` are those of an owner that has no `norm_cfg`."""
    with owner.part("norm_cfg", default={"type": f"BN{axes}", "eps": eps, "momentum": momentum}) as norm:
        kind = norm.choice("type", f"BN{axes}", "BN", "SyncBN", f"naiveSyncBN{axes}")
        norm.fixed(requires_grad=True)
        return Norm(norm.number("eps", 1e-5, 1e-20, 1), norm.number("momentum", 0.1, 0, 1), kind)
