"""What other layers need of this package, and users do not."""

from evenbatch.check._machine import versions
from evenbatch.check._outcome import Outcome
from evenbatch.check._run import Checkup
