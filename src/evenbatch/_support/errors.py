"""The error for a bad sample, and how to tell that memory ran out."""

import re


class SampleError(ValueError):
    """A `ValueError` that says which sample is at fault, so that a caller who read a file can name the line."""

    def __init__(self, sample: int, problem: str) -> None:
        super().__init__(sample, problem)
        self.sample = sample
        self.problem = problem

    def __str__(self) -> str:
        return f"sizes[{self.sample}]: {self.problem}"


class OversizeError(SampleError):
    """A sample that does not fit the budget. The remedy is kept apart, as each interface spells it differently."""

    def __init__(self, sample: int, problem: str, remedy: str) -> None:
        super().__init__(sample, problem)
        self.args = (sample, problem, remedy)
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{super().__str__()} {self.remedy}"


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's, for a device or for the CPU, where it has no type of its own."""
    return isinstance(error, RuntimeError) and bool(re.search("out of memory|can't allocate memory", str(error)))
