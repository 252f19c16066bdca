"""What other layers need of this package, and users do not."""

from evenbatch.planning._balance import destinations
from evenbatch.planning._batches import Batcher
from evenbatch.planning._dimension import Dimension
from evenbatch.planning._options import ContextParallel, Options, options_among
from evenbatch.planning._plan import blocks_of, filler_of, usage_of
from evenbatch.planning._planner import plan_epoch
from evenbatch.planning._problem import Problem, problem_of
from evenbatch.planning._run_step import run_options
from evenbatch.planning._shares import with_even_shares
from evenbatch.planning._stats import Usage, usage
from evenbatch.planning._step_size import check_step_size, with_turns
from evenbatch.planning._stream_order import plan_one_rank
from evenbatch.planning.split._internal import Splitting
