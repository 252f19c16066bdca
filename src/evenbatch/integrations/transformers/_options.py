"""The arguments of `attach`, as one value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evenbatch.integrations._loader import Sizes
from evenbatch.integrations._targets import TargetCounter, Targets


@dataclass(frozen=True, eq=False)
class AttachOptions:
    """`attach` describes each. `plan` holds those that go to the sampler as they are."""

    budget: Any = None
    sizes: Sizes = None
    sources: str | None = None
    targets: Targets = None
    plan: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        TargetCounter(self.targets)
        if self.sources is not None and not isinstance(self.sources, str):
            raise TypeError(f"sources is a {type(self.sources).__name__}. Pass the name of a column.")

    @property
    def packed(self) -> bool:
        layout = self.plan.get("layout", "padded")
        return (layout if isinstance(layout, str) else layout[0]) == "packed"

    @property
    def is_mixture(self) -> bool:
        return isinstance(self.sizes, Mapping) or self.sources is not None
