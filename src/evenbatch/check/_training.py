"""Check the training loop: that a run resumes to the same weights, and what a plan gains on this device."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from evenbatch.check._outcome import expect
from evenbatch.check._planner import uneven_sizes
from evenbatch.distributed._internal import gathered, raise_on_all_ranks, rank_and_ranks
from evenbatch.tensors import concat, pad, padding_free
from evenbatch.training import Settings, Task, fit
from evenbatch.training._internal import METRICS, race

_VOCABULARY, _BATCH_SIZE, _STEPS = 256, 8, 50


class _InterruptedError(Exception):
    pass


class Counting(Task):
    """A new Llama that learns to count."""

    def __init__(self, lengths: Any, width: int, layers: int, padded: bool = False, stop_after: int = -1) -> None:
        torch.manual_seed(0)
        heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 64)
        shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, **heads}
        config = transformers.LlamaConfig(vocab_size=_VOCABULARY, use_cache=False, **shape)
        self.model, self._lengths = transformers.LlamaForCausalLM(config), lengths
        self._stop_after, self.batches_run = stop_after, 0
        self.sizes, self.layout = lengths, "padded" if padded else "packed"
        if not padded:
            padding_free(self.model)

    def samples(self, indices: list[int]) -> list[dict[str, Any]]:
        rows = [(index + np.arange(self._lengths[index])) % _VOCABULARY for index in indices]
        return [{"input_ids": row, "labels": row} for row in rows]

    def batch(self, indices: list[int], rng: np.random.Generator | None) -> tuple[dict[str, Any], int]:
        collate = concat if self.layout == "packed" else pad
        return collate(self.samples(indices)), int(self._lengths[indices].sum()) - len(indices)

    def loss(self, batch: tuple[dict[str, Any], int]) -> tuple[Tensor, int]:
        if self.batches_run == self._stop_after:
            raise _InterruptedError
        self.batches_run += 1
        return self.model(**batch[0]).loss * batch[1], batch[1]


def resuming(device: str, folder: Path | None, shard: bool) -> str:
    """The unbroken run is never sharded. AdamW hides a gradient's scale, so the norms are compared too."""
    lengths = uneven_sizes(60 * rank_and_ranks()[1], 64)
    settings = Settings(budget=128, steps=4, save_every=2, lr=1e-3, device=device, precision="fp32", shard=shard)
    start = torch.cat([weight.flatten() for _, weight in sorted(Counting(lengths, 64, 2).model.state_dict().items())])
    with _shared_folder(folder) as runs:
        fit(Counting(lengths, 64, 2), replace(settings, out=runs / "whole", shard=False))
        with suppress(_InterruptedError):
            fit(Counting(lengths, 64, 2, stop_after=3), replace(settings, out=runs / "resumed"))
        fit(task := Counting(lengths, 64, 2), replace(settings, out=runs / "resumed"))
        (whole, norms), (resumed, resumed_norms) = raise_on_all_ranks(
            lambda: [_stored(runs / name) for name in ("whole", "resumed")]
        )
    fault = f"the gradients' norms are {resumed_norms}, and an unbroken run's are {norms}"
    expect(np.allclose(resumed_norms, norms, rtol=0.01), fault)
    expect(task.batches_run == 2, f"a run that was saved after 2 of 4 steps took {task.batches_run} more")
    error = float((resumed - whole).norm() / (whole - start).norm())
    expect(error < 0.01, f"a resumed run's weights are {error:.1%} of their whole change from an unbroken run's")
    return "a run that was stopped and resumed ends with the weights of an unbroken one"


def speed(device: str, on_gpu: bool) -> str:
    """Both take the same tokens a step, on average. Each first takes a few steps that are not timed."""
    width, layers, longest = (512, 6, 2048) if on_gpu else (64, 2, 384)
    lengths = uneven_sizes(_BATCH_SIZE * _STEPS * rank_and_ranks()[1], longest)
    laps = race(partial(Counting, lengths, width, layers), _BATCH_SIZE, warm_up=3, device=device)
    planned, padded = (lengths.sum() / lap.seconds for lap in laps)
    return (
        f"planned batches train {planned / padded:.2f} times as fast as shuffled, padded ones "
        f"({planned:,.0f} and {padded:,.0f} tokens a second, over {_STEPS} steps of a small Llama)"
    )


@contextmanager
def _shared_folder(parent: Path | None) -> Iterator[Path]:
    """Across machines it is in the working folder, which they are more likely to share than the temporary one."""
    one_machine = os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE")) == os.environ.get("WORLD_SIZE")
    inside = parent.resolve() if parent else None if one_machine else Path.cwd()
    with ExitStack() as stack:

        def made() -> str:
            return stack.enter_context(TemporaryDirectory(dir=inside, prefix="evenbatch-", ignore_cleanup_errors=True))

        folder = Path(gathered(raise_on_all_ranks(made if rank_and_ranks()[0] == 0 else str))[0])
        expect(all(gathered(folder.is_dir())), f"not all ranks see {folder.parent}. Pass a shared one with --folder")
        yield folder


def _stored(run: Path) -> tuple[Tensor, list[float]]:
    """Its weights, and each step's gradient norm."""
    norms = [json.loads(line)["gradient_norm"] for line in (run / METRICS).read_bytes().splitlines()]
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(run / "model.safetensors").items())]), norms
