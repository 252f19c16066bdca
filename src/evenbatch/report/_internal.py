"""What other layers need of this package, and users do not."""

from evenbatch.report import _summary as summary
from evenbatch.report._compare import Comparison, Drawn, compare
from evenbatch.report._page import page
from evenbatch.report._templates import rendered
