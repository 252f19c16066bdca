"""Images, video and audio on a flat row.

The model takes the row for one long sample, so it encodes all the media at once and pads nothing. It works out the
positions and the masks itself. Its language model then restarts those positions at each sample, and reads the masks
within each sample only. Whether that is exact for a model is tried, the first time that it gets each kind of input.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from evenbatch._support.modes import evaluating, without_gradients
from evenbatch.tensors._row import ROW_KEYWORDS, FlatRow, in_row
from evenbatch.tensors._transfers import to_device
from evenbatch.tensors.models._capabilities import PaddingFreeError, Preparation
from evenbatch.tensors.models._find import language_model_of, towers_of
from evenbatch.tensors.models._quirks import patches_per_token
from evenbatch.tensors.models._trial import is_close, token_outputs

_OF_TEXT = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels", *ROW_KEYWORDS}
_OF_A_TOWER = re.compile("pixel|feature|grid|size|frame|image|video|audio")
_OWN_POSITIONS = "the model's own positions"
_DECOY_LENGTH = 3
_Call = Callable[[dict[str, Any]], Any]


def media_in(inputs: Mapping[str, Any]) -> frozenset[str]:
    """The names of the inputs that a call with plain text would not have."""
    return frozenset(name for name, value in inputs.items() if name not in _OF_TEXT and _holds_data(value))


def _holds_data(value: Any) -> bool:
    return bool(value.ndim) if isinstance(value, Tensor) else isinstance(value, Mapping | list | tuple) and bool(value)


def is_per_token(name: str, value: Any, shape: tuple[int, ...]) -> bool:
    """For a batch of this shape. A tower's input may have that shape by chance."""
    return isinstance(value, Tensor) and value.shape[:2] == shape and not _OF_A_TOWER.search(name)


def trust_with_media(backbone: Any) -> None:
    """For a caller that knows the model, and whose ranks must all make the same calls. A trial makes more."""
    backbone._evenbatch_trusted = True


def tower_weights_per_token(model: Any) -> float:
    """The towers' work for one of their tokens, as a multiple of the language model's for any token.

    A frozen tower has no backward pass, which is two thirds of the work.
    """
    work = 0.0
    for tower in towers_of(model):
        is_frozen = not any(weight.requires_grad for weight in tower.parameters())
        work += _weights_in(tower) / (3 if is_frozen else 1)
    return patches_per_token(model.config) * work / _weights_in(language_model_of(model))


def _weights_in(module: Any) -> int:
    return sum(getattr(weight, "ds_numel", weight.numel()) for weight in module.parameters())  # ZeRO-3 empties them


def leaving_positions_to_model(inputs: dict[str, Any], row: FlatRow) -> tuple[dict[str, Any], FlatRow]:
    """Those that `concat` makes only count each sample's tokens. The model's own may have several axes."""
    used = int(row.bounds.used)
    if not torch.equal(inputs["position_ids"][..., :used].cpu(), row.depths(used)[None]):
        return inputs, row
    return inputs | {"position_ids": None}, FlatRow(row.bounds, positions_run_on=True)


def restarted(positions: Tensor | None, row: FlatRow, device: torch.device) -> Tensor:
    """From positions that run on through the row, on any number of axes, to each sample's own."""
    if positions is None:
        return to_device(row.depths(row.tokens)[None], device)
    firsts = to_device(row.bounds.queries[row.span_numbers(row.tokens)], positions.device)
    return positions - positions[..., firsts] + positions[..., :1]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def check_media(
    backbone: Any, inputs: dict[str, Any], row: FlatRow, call_padded: _Call, call_flat: Callable[..., Any]
) -> None:
    """Raise unless inputs of these names give each sample its padded outputs. Each set of names is tried once."""
    preparation: Preparation = backbone._evenbatch
    media = media_in(inputs)
    names = media | ({_OWN_POSITIONS} if row.positions_run_on else set())
    if vars(backbone).get("_evenbatch_trusted") or any(names <= tried for tried in preparation.exact_media):
        return
    if names not in preparation.media_faults:
        try:
            _compare(backbone, inputs, row, call_padded, call_flat)
        except torch.OutOfMemoryError:
            raise
        except _PaddedCallError as error:
            raise error.__cause__ from None  # type: ignore[misc]
        except Exception as error:  # a model may fail in any way on a row that it was not written for
            preparation.media_faults[names] = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        else:
            preparation.exact_media.append(names)
            return
    reason = f"with {', '.join(sorted(media))}, {preparation.media_faults[names]}"
    message = f"{type(backbone).__name__} cannot run padding-free: {reason}. Use the padded layout."
    raise PaddingFreeError(message, reason)


class _PaddedCallError(Exception):
    """The model refuses the batch however it is laid out, so the fault is the batch's, and is not remembered."""


def _compare(
    backbone: Any, inputs: dict[str, Any], row: FlatRow, call_padded: _Call, call_flat: Callable[..., Any]
) -> None:
    """A short text goes first in both calls, so that no sample is at the start of the row, or alone."""
    fields = {name: value[0] for name, value in inputs.items() if is_per_token(name, value, (1, row.tokens))}
    if inputs.get("position_ids") is not None and "position_ids" not in fields:
        raise ValueError("its position_ids have several axes. Leave them for the model to work out")
    fields.pop("attention_mask", None)
    lengths = [_DECOY_LENGTH, *_merged(row.sample_lengths())]
    joined = {
        name: torch.cat([_decoy(backbone, name, values), values])[: sum(lengths)] for name, values in fields.items()
    }
    padded = {name: pad_sequence(list(values.split(lengths)), batch_first=True) for name, values in joined.items()}
    device = next(iter(fields.values())).device
    is_real = to_device(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None], device)
    others = {name: value for name, value in inputs.items() if name not in ROW_KEYWORDS}
    others |= {"attention_mask": None, "use_cache": False, "return_dict": True}
    flat_row = FlatRow(FlatRow.of_lengths(lengths).bounds, positions_run_on=row.positions_run_on)

    with evaluating(backbone), without_gradients(), _watching_positions(backbone) as positions:
        with in_row(None), _failing_as_padded_call():
            expected = token_outputs(call_padded(others | padded | {"attention_mask": is_real.long()}))
        result = token_outputs(call_flat(others | {name: values[None] for name, values in joined.items()}, flat_row))
    if flat_row.positions_run_on:
        _compare_positions(positions[0], positions[1], flat_row, is_real)
    if result.shape[:2] != (1, sum(lengths)) or not is_close(backbone, result[0], expected[is_real]):
        raise ValueError("a sample's output in a flat row is not its output in a padded batch")


def _merged(lengths: list[int]) -> list[int]:
    """Neighbours are tried as one sample, up to the longest's length. Padding then at most doubles the tokens."""
    merged, longest = lengths[:1], max(lengths)
    for length in lengths[1:]:
        if merged[-1] + length <= longest:
            merged[-1] += length
        else:
            merged.append(length)
    return merged


@contextmanager
def _failing_as_padded_call() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "do not match" not in str(error):  # transformers' words for too few or too many placeholders
            raise
        raise _PaddedCallError from error


def _decoy(backbone: Any, name: str, values: Tensor) -> Tensor:
    if name == "position_ids":
        return torch.arange(_DECOY_LENGTH).to(values)
    if name != "input_ids":
        return values.new_zeros(_DECOY_LENGTH, *values.shape[1:])
    placeholders = {value for value in vars(backbone.config).values() if type(value) is int}
    return values.new_full((_DECOY_LENGTH,), next(token for token in count(11) if token not in placeholders))


@contextmanager
def _watching_positions(backbone: Any) -> Iterator[list[Tensor | None]]:
    """Those that the model hands to its language model, in each call."""
    positions: list[Tensor | None] = []

    def watch(_module: object, _args: object, kwargs: dict[str, Any]) -> None:
        positions.append(kwargs.get("position_ids"))

    with language_model_of(backbone).register_forward_pre_hook(watch, with_kwargs=True):
        yield positions


def _compare_positions(padded: Tensor | None, flat: Tensor | None, row: FlatRow, is_real: Tensor) -> None:
    """Rounding could hide a wrong position in the outputs."""
    if padded is None:
        padded = torch.arange(is_real.shape[1], device=is_real.device)[None]
    expected = padded.expand(*padded.shape[:-2], *is_real.shape)[..., is_real]
    result = restarted(flat, row, is_real.device)[..., 0, :]
    if not ((result - expected).abs() < 1e-2).all():
        raise ValueError("a sample's positions depend on its place in the row")
