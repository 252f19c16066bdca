"""What other layers need of this package, and users do not."""

from evenbatch.training._cost import default_cost, known_cost
from evenbatch.training._devices import autocast, device_named, is_bf16, joined_on
from evenbatch.training._evaluate import predictions
from evenbatch.training._progress import progress
from evenbatch.training._race import Lap, race
from evenbatch.training._record import stored_identity
from evenbatch.training._run import MARKS, METRICS, is_unfinished
from evenbatch.training._task import digest_of, mean_loss
from evenbatch.training._weight_files import note_weight_files
from evenbatch.training.budget._internal import bytes_in, explaining_out_of_memory
