"""Lightning's DDP strategy on a plan. Run it again, and it resumes.

python examples/with_lightning.py run
"""

import sys

import lightning
import torch
from counting import dataset, new_model, sizes
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from evenbatch.integrations.lightning import prepare
from evenbatch.tensors import pad


class Counter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = new_model()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


saver, module = ModelCheckpoint(sys.argv[1], every_n_train_steps=5, save_last=True), Counter()
trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=2, logger=False, callbacks=[saver])
trainer.fit(module, prepare(trainer, DataLoader(dataset, collate_fn=pad), sizes, budget=256), ckpt_path="last")
print(f"loss {module.model(**pad(dataset)).loss.item():.3f}")
