"""The one training loop, and evaluation. Start reading at `_loop.py`."""

from evenbatch._support.extras import require

require("train", "torch", "accelerate")

from evenbatch.training._calibrate import calibrate
from evenbatch.training._cost import transformer_cost
from evenbatch.training._evaluate import evaluate
from evenbatch.training._loop import fit
from evenbatch.training._result import Result
from evenbatch.training._settings import Settings
from evenbatch.training._task import Task
from evenbatch.training.budget._internal import find_budget

__all__ = ["Result", "Settings", "Task", "calibrate", "evaluate", "find_budget", "fit", "transformer_cost"]
