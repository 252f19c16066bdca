"""What other layers need of this package, and users do not. It needs transformers."""

from evenbatch.tensors._attention import ATTENTION, register_attention
from evenbatch.tensors._collate import IGNORED
from evenbatch.tensors._forward import is_installed
from evenbatch.tensors._head import score_targets
from evenbatch.tensors._kernels import Case, choice_for
from evenbatch.tensors._padded import with_classifier_padding
from evenbatch.tensors._positions import padding_position
from evenbatch.tensors._row import common_prefix
from evenbatch.tensors._setup import has_dropout, setup_of
from evenbatch.tensors._transfers import sent
