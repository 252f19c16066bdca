"""What the rest of the package needs of attention."""

from evenbatch.tensors.attention._backends import AttentionKind, choose_backend
from evenbatch.tensors.attention._interface import ADJUSTMENTS, ATTENTION, Adjustments, register_attention
