"""The arguments of `attach`, as one value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evenbatch._support.checks import whole
from evenbatch.integrations._loader import Sizes
from evenbatch.integrations._targets import TargetCounter, Targets


@dataclass(frozen=True, eq=False)
class AttachOptions:
    """`attach` describes each. `plan` holds those that go to the sampler as they are."""

    budget: Any = None
    sizes: Sizes = None
    sources: str | None = None
    targets: Targets = None
    memory: float | str | None = None
    context: int | None = None
    plan: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        TargetCounter(self.targets)
        if self.sources is not None and not isinstance(self.sources, str):
            raise TypeError(f"sources is a {type(self.sources).__name__}. Pass the name of a column.")
        if self.context is not None:
            whole("context", self.context, least=2)
        if isinstance(self.budget, str) and not self.finds_budget:
            raise TypeError(f'budget is {self.budget!r}. Pass a number, or "auto" to find it from the memory.')
        if self.memory is not None and not self.finds_budget:
            raise ValueError('memory is what budget="auto" may fill, and the budget is given. Pass only one of them.')
        if self.finds_budget and ("buckets" in self.plan or self.splits):
            name = "context_parallel" if self.splits else "buckets"
            raise ValueError(f'budget="auto" cannot try the batches of a plan with {name}. Pass a number.')

    @property
    def finds_budget(self) -> bool:
        return isinstance(self.budget, str) and self.budget == "auto"

    @property
    def packed(self) -> bool:
        layout = self.plan.get("layout", "padded")
        return (layout if isinstance(layout, str) else layout[0]) == "packed"

    @property
    def splits(self) -> bool:
        """Whether ranks may share a sample."""
        return bool(self.plan.get("context_parallel", 1) != 1)

    @property
    def is_mixture(self) -> bool:
        return isinstance(self.sizes, Mapping) or self.sources is not None
