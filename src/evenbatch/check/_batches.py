"""Check that each kind of batch gives every sample the outputs and gradients that it has alone."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from evenbatch.check._outcome import expect
from evenbatch.tensors import concat, log_probs, pad, padding_free, unpad
from evenbatch.tensors._internal import IGNORED, capabilities_of

_SHAPE = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_WIDE = _SHAPE | {"intermediate_size": 128, "initializer_range": 0.1}  # weights large enough for a mistake to show
CAUSAL = {
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**_WIDE, num_key_value_heads=2)),
    "Mistral": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**_WIDE, num_key_value_heads=2, sliding_window=12)
    ),
    "GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**_SHAPE, initializer_range=0.1)),
}
_ALL = CAUSAL | {"BERT": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**_WIDE))}
_Samples = list[dict[str, Tensor]]
_Way = Callable[[Any, _Samples], Tensor]  # to the values of all the samples, end to end


def flat(device: torch.device, dtypes: list[torch.dtype]) -> str:
    def way(model: Any, samples: _Samples) -> Tensor:
        return padding_free(model)(**_on(device, concat(_unlabelled(samples)))).logits[0]

    return _compared(_ALL, way, _logits_alone, device, dtypes)


def shared_prefixes(device: torch.device, dtypes: list[torch.dtype]) -> str:
    def way(model: Any, samples: _Samples) -> Tensor:
        can_share = capabilities_of(padding_free(model)).shares_prefixes
        expect(can_share, f"{type(model).__name__} was found unable to share a prefix")
        return torch.cat(log_probs(model, samples))

    return _compared(CAUSAL, way, _scores_alone, device, dtypes)


def padded(device: torch.device, dtypes: list[torch.dtype], prepare: Callable[[Any], Any] = lambda same: same) -> str:
    def way(model: Any, samples: _Samples) -> Tensor:
        batch = _on(device, pad(_unlabelled(samples)))
        return prepare(model)(**batch).logits[batch["attention_mask"].bool()]

    return _compared(_ALL, way, _logits_alone, device, dtypes)


def unpadded(device: torch.device, dtypes: list[torch.dtype]) -> str:
    return padded(device, dtypes, unpad)


def _compared(models: dict[str, Any], way: _Way, alone: _Way, device: torch.device, dtypes: list[torch.dtype]) -> str:
    """The right answer is from the CPU, in float32. A batch may be as far from it as a lone sample on the device is."""
    samples, largest = _samples(), dict.fromkeys(dtypes, 0.0)
    for name, build in models.items():
        torch.manual_seed(0)
        model = build().eval()
        right = _results(model, alone, samples, torch.device("cpu"), torch.float32)
        for dtype in dtypes:
            rounding = _errors(_results(model, alone, samples, device, dtype), right)
            errors = _errors(_results(model, way, samples, device, dtype), right)
            for part, usual, error in zip(("outputs", "gradients"), rounding, errors, strict=True):
                allowed = min(3 * usual + 1e-4, 0.2)
                expect(error <= allowed, f"{name}'s {part} in {dtype} are off by {error:.1e}, over {allowed:.1e}")
            largest[dtype] = max(largest[dtype], *errors)
    within = " and ".join(f"{error:.0e} in {str(dtype).removeprefix('torch.')}" for dtype, error in largest.items())
    return f"{', '.join(models)}: outputs and gradients are within {within}"


def _samples() -> _Samples:
    """Three begin with one prompt, and two with another."""
    draws = torch.Generator().manual_seed(0)
    first, second, *answers = (torch.randint(3, 96, (n,), generator=draws) for n in (37, 9, 70, 5, 21, 1, 140, 33))
    pairs = zip((first, second, first, first, second, first[:0]), answers, strict=True)
    return [
        {"input_ids": torch.cat([prompt, answer]), "labels": torch.cat([torch.full_like(prompt, IGNORED), answer])}
        for prompt, answer in pairs
    ]


def _results(model: Any, way: _Way, samples: _Samples, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    model = copy.deepcopy(model).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        values = way(model, samples).float()
    (values * torch.arange(values.numel(), device=device).view(values.shape).cos()).sum().backward()
    gradients = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    return [values.detach().cpu(), gradients.cpu()]


def _errors(results: list[Tensor], right: list[Tensor]) -> list[float]:
    return [float((result - truth).norm() / truth.norm()) for result, truth in zip(results, right, strict=True)]


def _logits_alone(model: Any, samples: _Samples) -> Tensor:
    return torch.cat([model(sample["input_ids"][None].to(model.device)).logits[0] for sample in samples])


def _scores_alone(model: Any, samples: _Samples) -> Tensor:
    scores = []
    for sample in samples:
        logits, labels = _logits_alone(model, [sample])[:-1].float(), sample["labels"][1:].to(model.device)
        scores.append(-torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != IGNORED])
    return torch.cat(scores)


def _unlabelled(samples: _Samples) -> _Samples:
    return [{"input_ids": sample["input_ids"]} for sample in samples]


def _on(device: torch.device, batch: dict[str, Any]) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}
