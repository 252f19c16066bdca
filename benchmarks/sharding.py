"""The bytes of a process's tensors, under DDP and sharded. Run as a script, by torchrun, it measures both."""

import gc
import json
import sys
import tempfile
from pathlib import Path

import corpora
import torch
import transformers
from budgets import peak_bytes
from ranks import on_two_ranks

from evenbatch.distributed._internal import gathered
from evenbatch.tasks import lm
from evenbatch.training import Settings, fit

SHAPE = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 6}


def sharding():
    """A Llama of 23M parameters on two ranks: building it, three steps, a checkpoint and the finished model."""
    yield "two ranks", "the larger peak of tensors, MB", "÷ DDP's", "last loss"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text("<|>".join(corpora.instructions()[:40]))
        lm.prepare(Path(folder, "text"), "bytes", Path(folder, "tokens"), separator="<|>")
        on_two_ranks(__file__, folder)
        runs = json.loads(Path(folder, "runs.json").read_text())
    for name, (peak, loss) in runs.items():
        yield name, f"{peak / 1e6:,.0f}", f"{peak / runs['DDP'][0]:.2f} ×", f"{loss:.5f}"


def _measured(folder, shard):
    gc.collect()
    torch.manual_seed(0)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2500, **SHAPE))
        task = lm.LanguageTask(folder / "tokens", model, context=128)
        result = fit(task, Settings(budget=128, steps=3, shard=shard, out=folder / f"run-{shard}", device="cpu"))
    return max(gathered(peak_bytes(profile))), result.loss


if __name__ == "__main__":
    measured = {"DDP": _measured(Path(sys.argv[1]), False), "`--shard`": _measured(Path(sys.argv[1]), True)}
    if torch.distributed.get_rank() == 0:
        Path(sys.argv[1], "runs.json").write_text(json.dumps(measured))
