"""TRL's GRPOTrainer with no padding, and each prompt computed once. `RLOOTrainer` and `KTOTrainer` take the same line.

torchrun --nproc-per-node 2 examples/with_grpo.py run
"""

import sys

from arithmetic import new_model, questions, report, settings, tokenizer
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from evenbatch.tensors import unpad


def begins_with_a_digit(completions, **_):
    return [float(text[:1].isdigit()) for text in completions]


config = GRPOConfig(
    sys.argv[1], max_steps=12, learning_rate=1e-2, num_generations=4, max_completion_length=3, **settings
)
prompts = Dataset.from_dict({"prompt": questions})
trainer = GRPOTrainer(new_model(), begins_with_a_digit, config, train_dataset=prompts, processing_class=tokenizer)
unpad(trainer.model)
trainer.train()
report(trainer, "reward")
