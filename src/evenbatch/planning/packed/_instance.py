"""The packing problem, as its kernels see it."""

from typing import NamedTuple

from evenbatch._support.kernels import helper
from evenbatch._support.types import Floats


class Instance(NamedTuple):
    """The size classes in the columns that have a limit, and one more class, `vacancy`, of no size or cost."""

    sizes: Floats  # (classes + 1, columns)
    costs: Floats  # (classes + 1,)
    limits: Floats  # (columns,)
    vacancy: int


@helper
def excess(instance: Instance, loads: Floats, batch: int, gained: int, lost: int) -> float:
    """How far over its limits a batch would be if it gained one class and lost another."""
    sizes, limits = instance.sizes, instance.limits
    over: float = max(loads[batch, 0] + sizes[gained, 0] - sizes[lost, 0] - limits[0], 0.0)
    for column in range(1, len(limits)):  # usually there are no more, and the loop is never set up
        over += max(loads[batch, column] + sizes[gained, column] - sizes[lost, column] - limits[column], 0.0)
    return over


@helper
def replace(instance: Instance, loads: Floats, batch: int, gained: int, lost: int) -> None:
    for column in range(len(instance.limits)):
        loads[batch, column] += instance.sizes[gained, column] - instance.sizes[lost, column]
