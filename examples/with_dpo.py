"""TRL's DPOTrainer on a plan, with no padding and each prompt computed once. `RewardTrainer` takes the same line.

torchrun --nproc-per-node 2 examples/with_dpo.py run
"""

import sys

from arithmetic import new_model, questions, report, settings, sums, tokenizer
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from evenbatch.integrations.transformers import attach

pairs = [
    {"prompt": question, "chosen": f" {total} ", "rejected": f" the answer = {total + 1} "}
    for question, total in zip(questions, sums, strict=True)
]
config = DPOConfig(sys.argv[1], num_train_epochs=2, learning_rate=1e-2, **settings)
trainer = DPOTrainer(
    new_model(), new_model(), config, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
)
attach(trainer, budget=128, layout="packed")
trainer.train()
report(trainer, "rewards/margins")
