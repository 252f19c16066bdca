"""What other layers need of this package, and users do not."""

from evenbatch.tasks.lm._encoder import Encoder
from evenbatch.tasks.lm._prepare import token_counts
from evenbatch.tasks.lm._race import race
from evenbatch.tasks.lm._show import documents_of
from evenbatch.tasks.lm._task import check_can_split, cutting_of
from evenbatch.tasks.lm._tokenizer import special_tokens
