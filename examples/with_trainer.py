"""transformers' Trainer on a plan. `Seq2SeqTrainer` and TRL's `SFTTrainer` take the same line.

torchrun --nproc-per-node 2 examples/with_trainer.py run
"""

import sys
from pathlib import Path

import torch
from counting import dataset, new_model
from transformers import Trainer, TrainingArguments

from evenbatch.integrations.transformers import attach
from evenbatch.tensors import pad

out = Path(sys.argv[1])
arguments = TrainingArguments(out, num_train_epochs=2, learning_rate=1e-2, use_cpu=not torch.cuda.is_available())
trainer = Trainer(new_model(), arguments, data_collator=pad, train_dataset=dataset)
attach(trainer, budget=256, layout="packed")
trainer.train(resume_from_checkpoint=any(out.glob("checkpoint-*")))
print(f"loss {trainer.evaluate(dataset)['eval_loss']:.3f}")
