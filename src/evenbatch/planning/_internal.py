"""What other layers need of this package, and users do not."""

from evenbatch.planning._balance import destinations
from evenbatch.planning._dimension import Dimension
from evenbatch.planning._planner import plan_epoch
from evenbatch.planning._request import Request, checked_request
from evenbatch.planning._stats import usage

__all__ = ["Dimension", "Request", "checked_request", "destinations", "plan_epoch", "usage"]
