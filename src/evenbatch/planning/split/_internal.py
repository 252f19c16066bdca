"""What the planner and a model need of context parallelism."""

from evenbatch.planning.split._blocks import Blocks
from evenbatch.planning.split._pieces import Splitting
