"""Have an output layer that is patched into a model's `forward`, as TRL's is, score only the labels.

Without Triton it scores every cell of the padded batch, which costs as much as the rest of an unpadded call. This
is no part of `integrations`, since a user who calls `unpad` on a trainer's model never imports that.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from evenbatch.tensors._collate import IGNORED
from evenbatch.tensors._transfers import to_device
from evenbatch.tensors.models._padded import on_host

SCORED_CELLS = "scored_cells"  # a keyword for the backbone: of which cells TRL is to get the hidden states


def applies(inputs: dict[str, Any]) -> bool:
    others = any(inputs.get(name) is not None for name in ("shift_labels", "support_ids", "score_ids"))
    return bool(inputs.get("fused_lm_head")) and isinstance(inputs.get("labels"), Tensor) and not others


def at_labels(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """Hand it the labels as one row, and put what it returns for each back in its cell. The others are zero."""
    labels = inputs["labels"][:, 1:]
    scored = (on_host(inputs)["labels"][:, 1:] != IGNORED).nonzero(as_tuple=True)
    cells = tuple(to_device(at, labels.device) for at in scored)
    if not len(cells[0]):
        return forward(**inputs)
    output = forward(**inputs | {"labels": None, "shift_labels": labels[cells][None], SCORED_CELLS: cells})
    for name, value in list(output.items()):
        if isinstance(value, Tensor) and value.shape == (1, len(cells[0])):
            output[name] = value.new_zeros(labels.shape).index_put(tuple(at.to(value.device) for at in cells), value[0])
    return output


def at_cells(output: Any, cells: tuple[Tensor, Tensor]) -> Any:
    hidden = output.last_hidden_state
    output["last_hidden_state"] = hidden[tuple(at.to(hidden.device) for at in cells)][None]
    return output
