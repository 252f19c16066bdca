"""What other layers need of this package, and users do not."""

from evenbatch.tasks._pretrained import load, load_model
from evenbatch.tasks.qa._task import labelled
from evenbatch.tasks.qa._windows import LONGEST, Encoded, Window
