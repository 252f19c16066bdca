"""The adapter that the tests of Stanford's CS336 call."""

from evenbatch.tasks.lm import get_batch as run_get_batch

__all__ = ["run_get_batch"]
