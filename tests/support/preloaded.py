"""What the process that jobs are forked from loads once, so that no job waits for it."""

import gc
from importlib import import_module

import evenbatch as eb

for name in (
    *("evenbatch.cli", "evenbatch.integrations.lightning", "evenbatch.integrations.transformers", "evenbatch.tasks.lm"),
    *("pytest", "torch._dynamo", "torch.distributed.optim", "trl.trainer.dpo_trainer", "trl.trainer.sft_trainer"),
):
    import_module(name)

for layout in ("padded", "packed"):
    list(eb.BatchSampler(range(1, 300), 512, layout=layout, rank=0, ranks=2))

gc.freeze()  # or each job's first collection would copy all of these pages
