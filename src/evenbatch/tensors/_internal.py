"""What other layers need of this package, and users do not. It needs transformers."""

from evenbatch.tensors._collate import IGNORED
from evenbatch.tensors._row import Bounds, FlatRow, common_prefix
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
    class_names,
    has_dropout,
    is_causal,
    model_positions,
    padding_position,
    preparation_of,
    takes_flat_rows,
    transformer_in,
    unpads,
    will_share_prefixes,
    with_classifier_padding,
)

sent, is_installed = to_device, takes_flat_rows


def setup_of(model: object) -> object:
    from types import SimpleNamespace

    if (preparation := vars(model).get("_evenbatch")) is None:
        return None
    able = preparation.capabilities
    return SimpleNamespace(
        **vars(preparation), **vars(able), causal=able.attends_causally, can_share=able.shares_prefixes
    )
