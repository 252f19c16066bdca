"""What the rest of the package needs of this folder."""

from evenbatch.training.budget._find import find_budget
from evenbatch.training.budget._messages import bytes_in, explaining_out_of_memory
