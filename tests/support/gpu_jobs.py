"""Jobs that run on the simulated GPU, each in a process of its own."""

import logging
from logging.handlers import BufferingHandler

import torch
import transformers as hf
from torch.utils.checkpoint import checkpoint

from evenbatch.check import _attention, _batches, _training
from evenbatch.check._outcome import outcome_of
from evenbatch.tensors import concat, log_probs, pad, padding_free, unpad
from evenbatch.tensors._row import FlatRow
from evenbatch.tensors.attention import _backends
from evenbatch.tensors.attention._interface import attend_row
from evenbatch.tensors.attention._spans import AttentionSpec

from support import simulated_gpu as gpu
from support.tiny_models import CAUSAL, GROUPED, SMALL, WIDE, answers, made, on

MODELS = {
    **{name: CAUSAL[name] for name in ("llama", "mistral", "gemma2")},
    "gpt2 with dropout": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL)),
    "bert with dropout": lambda: hf.BertForMaskedLM(hf.BertConfig(**WIDE)),
    "gemma with heads of 256": lambda: hf.GemmaForCausalLM(hf.GemmaConfig(**GROUPED | {"head_dim": 256})),
    "modernbert": lambda: hf.ModernBertForMaskedLM(hf.ModernBertConfig(**WIDE, local_attention=16, pad_token_id=0)),
}
KERNELS = ("_flash_attention_forward", "_efficient_attention_forward")


def counted(work):
    """Its calls of each fused kernel, its waits, and its result."""
    gpu.calls.clear(), gpu.waits.clear()
    result = work()
    return [gpu.calls[name] for name in KERNELS], list(gpu.waits), result


def kernels_and_waits(has_flash):
    """For each model in bf16: the kernels' calls in training, each kind of call's waits, and the error."""
    device, gpu.kernels["flash"], found = gpu.switch_on(), has_flash, {}
    samples = [sample | {"labels": [-100, *sample["labels"][1:]]} for sample in answers()]
    flat, filled, padded = (on(device, batch) for batch in (concat(samples), concat(samples, 200), pad(samples)))
    for name, build in MODELS.items():
        expected = made(build)(**pad(samples)).logits[pad(samples)["attention_mask"].bool()].detach()
        model = unpad(padding_free(made(build).to(device)))
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(**flat).logits[0].detach().float().cpu()
            model.train()
            calls = [lambda model=model, batch=batch: model(**batch) for batch in (flat, filled, padded)]
            calls += [lambda model=model: log_probs(model, samples)] * model.can_generate()
            calls[0](), calls[-1]()  # the first calls try the kernels and the output layer
            runs = list(map(counted, calls))
        found[name] = runs[0][0], [waits for _, waits, _ in runs], float((logits - expected).norm() / expected.norm())
    return found


def with_faulty_kernels():
    """For each fault: the warnings, the kernels' calls, the error of the result, and the verdict of the check."""
    device, found, warned = gpu.switch_on(), {}, BufferingHandler(100)
    logging.getLogger("evenbatch").addHandler(warned)

    def broken(_):
        raise RuntimeError("no kernel image is available")

    faults = {
        "none": {},
        "raises": {"_flash_attention_forward": broken},
        "output": {"_flash_attention_forward": lambda result: (result[0].roll(1, 0), *result[1:])},
        "gradient": {"_flash_attention_backward": lambda result: (result[0], result[1] * 0.9, result[2])},
        "dropout": {"_flash_attention_forward": lambda result: (*result[:2], result[2] + 1, *result[3:])},
    }
    inputs, row = [torch.randn(1, 2, 30, 16) for _ in range(3)], FlatRow.of_lengths([7, 20, 3])
    bounds, spec = list(row.bounds), AttentionSpec(True, 0.25, dropout=1e-9)
    for name, fault in faults.items():
        _backends._cached_choice.cache_clear(), warned.flush(), gpu.faults.clear(), gpu.faults.update(fault)
        there = [held.to(device, torch.bfloat16).requires_grad_() for held in inputs]

        def attend(there=there):
            """The first use is inside checkpointing, which must not see the comparison."""
            mixed = checkpoint(attend_row, there, bounds, spec, use_reentrant=False)
            mixed.sum().backward()
            return mixed

        attend()
        calls, _, mixed = counted(attend)
        error = float((mixed.detach().float().cpu() - attend_row(inputs, bounds, spec)).abs().max())
        messages = [record.getMessage() for record in warned.buffer]
        verdict = outcome_of("attention", lambda: _attention.kernels(device, [torch.bfloat16]))
        found[name] = messages, calls[0], error, verdict.passed
    return found


def checks(folder):
    device, dtypes = gpu.switch_on(), [torch.float32, torch.bfloat16]
    ways = (_batches.flat, _batches.shared_prefixes, _batches.unpadded)
    return [way(device, dtypes) for way in ways], _training.resuming("auto", folder, shard=False)
