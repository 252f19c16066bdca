"""What the rest of the package needs to know of models."""

from evenbatch.tensors.models._capabilities import (
    PaddingFreeError,
    capabilities_of,
    class_names,
    is_causal,
    preparation_of,
    unpads,
    will_share_prefixes,
)
from evenbatch.tensors.models._dropout import has_dropout
from evenbatch.tensors.models._find import only_transformer_in, takes_media, transformer_in
from evenbatch.tensors.models._forward import takes_flat_rows
from evenbatch.tensors.models._media import is_per_token, media_in, tower_weights_per_token, trust_with_media
from evenbatch.tensors.models._padded_heads import with_classifier_padding
from evenbatch.tensors.models._probe import prepare_for_flat_rows, prepare_for_padded_calls
from evenbatch.tensors.models._quirks import (
    check_quirks,
    model_positions,
    padding_position,
    real_tiles,
    without_blank_tiles,
)
from evenbatch.tensors.models._trial import on_trial
