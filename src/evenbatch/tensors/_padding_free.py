"""Switch a model to attention within samples, for flat calls or for padded ones."""

from typing import TypeVar

from torch import nn

from evenbatch._support.extras import require

_Model = TypeVar("_Model", bound=nn.Module)


def padding_free(model: _Model) -> _Model:
    """Make `model(**concat(samples))` attend within each sample, and return the model. Its other calls are unchanged.

    `model` is a transformers model with an output for each token. Its layers that mix tokens outside attention, such as
    Mamba's, keep the samples apart too. A model that cannot be made exact raises a `ValueError`, and is left as it was.
    """
    require("train", "transformers", takes_transformers_4=True)  # FARMReader calls this beside Haystack 1
    from evenbatch.tensors.models._internal import prepare_for_flat_rows

    prepare_for_flat_rows(model)
    return model


def unpad(model: _Model, share_prefixes: bool = True) -> _Model:
    """Make a transformers model skip the padding of its padded calls, and return it.

    Such a call now runs as one flat row. Its outputs come back in the padded shape, the same at every real token. Calls
    with a cache, or with `use_cache=True`, are unchanged. A model that cannot run flat raises a `ValueError`, and is
    left as it was.

    Args:
        model: A model with any head, or a module that holds one, such as PEFT's, DDP or a `SentenceTransformer`.
        share_prefixes: In a causal model, compute a beginning that rows have in common once, unless dropout is on.
    """
    require("train", "transformers")
    from evenbatch.tensors.models._internal import only_transformer_in, prepare_for_padded_calls

    prepare_for_padded_calls(only_transformer_in(model), share_prefixes)
    return model
