"""What the rest of the package needs of attention."""

from evenbatch.tensors.attention._backends import choose_backend
from evenbatch.tensors.attention._interface import ADJUSTMENTS, ATTENTION, Adjustments, attend_row, register_attention
from evenbatch.tensors.attention._kernels import AttentionKind
from evenbatch.tensors.attention._masks import MaskPattern
from evenbatch.tensors.attention._spans import AttentionSpec
