"""What other layers need of this package, and users do not. It needs transformers."""

from evenbatch.tensors._attention import ATTENTION, is_installed, padding_position, register_attention
from evenbatch.tensors._collate import IGNORED
from evenbatch.tensors._head import score_targets
from evenbatch.tensors._models import unwrapped
