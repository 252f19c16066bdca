"""The adapter that the tests of Stanford's CS336 call."""

from evenbatch.compat._lacking import lacking
from evenbatch.tasks.lm import get_batch as run_get_batch

__all__ = ["run_get_batch"]

__getattr__ = lacking(__name__, "CS336", "The other adapters call the code that you write for the course.", {})
