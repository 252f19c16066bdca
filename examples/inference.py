"""Run a model on texts of uneven length, in even batches, and get the results in the texts' order.

python examples/inference.py
"""

import torch
from counting import new_model, texts

import evenbatch as eb
from evenbatch.tensors import pad

model = new_model().eval()


@torch.inference_mode()
def next_tokens(batch):
    logits = model(**pad([{"input_ids": ids} for ids in batch])).logits
    return [int(row[len(ids) - 1].argmax()) for row, ids in zip(logits, batch, strict=True)]


predicted = list(eb.map(next_tokens, texts, budget=512))
print(
    f"{sum(next_tokens([ids]) == [token] for ids, token in zip(texts, predicted, strict=True))} of {len(texts)} agree"
)
