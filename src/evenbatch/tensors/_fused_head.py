"""Have TRL's output layer, which it patches into a model's `forward`, score only the labels.

Without Triton it scores every cell of the padded batch, which costs as much as the rest of an unpadded call.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from evenbatch.tensors._collate import IGNORED
from evenbatch.tensors._padded import on_host
from evenbatch.tensors._transfers import sent

SCORED = "scored_cells"  # a keyword for the backbone: of which cells TRL is to get the hidden states


def applies(given: dict[str, Any]) -> bool:
    others = any(given.get(name) is not None for name in ("shift_labels", "support_ids", "score_ids"))
    return bool(given.get("fused_lm_head")) and isinstance(given.get("labels"), Tensor) and not others


def at_labels(forward: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Hand it the labels as one row, and put what it returns for each back in its cell. The others are zero."""
    labels = given["labels"][:, 1:]
    scored = (on_host(given)["labels"][:, 1:] != IGNORED).nonzero(as_tuple=True)
    cells = tuple(sent(at, labels.device) for at in scored)
    if not len(cells[0]):
        return forward(**given)
    output = forward(**given | {"labels": None, "shift_labels": labels[cells][None], SCORED: cells})
    for name, held in list(output.items()):
        if isinstance(held, Tensor) and held.shape == (1, len(cells[0])):
            output[name] = held.new_zeros(labels.shape).index_put(tuple(at.to(held.device) for at in cells), held[0])
    return output


def at_cells(output: Any, cells: tuple[Tensor, Tensor]) -> Any:
    hidden = output.last_hidden_state
    output["last_hidden_state"] = hidden[tuple(at.to(hidden.device) for at in cells)][None]
    return output
