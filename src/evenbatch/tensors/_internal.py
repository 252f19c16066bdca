"""What other layers need of this package, and users do not. It needs transformers."""

from evenbatch.tensors._collate import IGNORED
from evenbatch.tensors._row import ROW_KEYWORDS, Bounds, FlatRow, common_prefix
from evenbatch.tensors._transfers import to_device, to_host
from evenbatch.tensors.attention._internal import (
    ATTENTION,
    AttentionKind,
    AttentionSpec,
    attend_row,
    choose_backend,
    register_attention,
)
from evenbatch.tensors.head._internal import score_targets, score_through
from evenbatch.tensors.models._internal import (
    PaddingFreeError,
    capabilities_of,
    check_quirks,
    class_names,
    has_dropout,
    is_causal,
    is_per_token,
    media_in,
    model_positions,
    padding_position,
    preparation_of,
    real_tiles,
    takes_flat_rows,
    takes_media,
    tower_weights_per_token,
    transformer_in,
    trust_with_media,
    unpads,
    will_share_prefixes,
    with_classifier_padding,
    without_blank_tiles,
)
