"""Tiny models with each kind of head, their samples, and the gradient that `attach` gives them."""

import copy
from functools import partial

import numpy as np
import torch
import transformers as hf

from evenbatch.integrations.transformers import attach
from evenbatch.tensors import pad

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 64}
BERT = TEXT | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
AUDIO = SMALL | {"conv_dim": (8,), "conv_stride": (16,), "conv_kernel": (16,), "num_conv_pos_embedding_groups": 2}
AUDIO |= {"feat_extract_norm": "layer", "num_conv_pos_embeddings": 4, "layerdrop": 0, "mask_time_prob": 0}
LENGTHS = (4, 5, 6, 7, 9, 12, 20, 22, 30)


def samples_for(head):
    rng, samples = np.random.default_rng(0), []
    for number, length in enumerate(LENGTHS):
        ids = [*rng.integers(4, 32, length - 1).tolist(), 2]
        some = [token if place % 3 == 1 else -100 for place, token in enumerate(ids)]
        clip = {"input_values": rng.standard_normal(160 * length, np.float32)}
        labels = {
            "causal": {"labels": ids},
            "masked": {"labels": some},
            "seq2seq": {"labels": ids[: 1 + 7 * number % length]},
            "tagging": {"labels": [token % 2 for token in ids]},
            "classification": {"labels": number % 2},
            "regression": {"labels": number / 4},
            "multi-label": {"labels": [float(number % 2), float(number % 3 == 0)]},
            "spans": {"start_positions": 1, "end_positions": 2 + number % 2},
            "choice": {"input_ids": [ids, ids[::-1], sorted(ids)], "labels": number % 3},
            "contrastive": {"pixel_values": rng.standard_normal((3, 8, 8), np.float32)},
        }
        if head in ("ctc", "audio classification"):
            samples.append(clip | {"labels": ids[: 1 + 5 * number % length] if head == "ctc" else number % 2})
        elif head == "detection":
            boxes = torch.tensor(rng.uniform(0.2, 0.5, (1 + number % 4, 4)), dtype=torch.float32)
            labels = {"class_labels": torch.arange(len(boxes)) % 2, "boxes": boxes}
            samples.append({"pixel_values": rng.standard_normal((3, 16, 16), np.float32), "labels": labels})
        else:
            samples.append({"input_ids": ids} | labels[head])
    return samples


def _choices(samples):
    rows = pad([{"input_ids": ids} for sample in samples for ids in sample["input_ids"]])
    labels = torch.tensor([sample["labels"] for sample in samples])
    return {name: value.view(len(samples), 3, -1) for name, value in rows.items()} | {"labels": labels}


def _detections(samples):
    pixels = torch.tensor(np.stack([sample["pixel_values"] for sample in samples]))
    return {"pixel_values": pixels, "labels": [sample["labels"] for sample in samples]}


def collator_for(head, model):
    padding = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    plain = partial(pad, values={"input_ids": padding})
    special = {
        "choice": _choices,
        "detection": _detections,
        "contrastive": lambda rows: plain(rows) | {"return_loss": True},
    }
    return special.get(head, plain)


def losses_by_token(model, inputs):
    labels = inputs.pop("labels")[:, 1:]
    logits = model(**inputs).logits[:, :-1].float()
    return torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none"), labels != -100


class MeanOfSamples(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        losses, real = losses_by_token(model, inputs)
        return (losses.sum(1) / real.sum(1)).mean()


class Summed(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return losses_by_token(model, inputs)[0].sum()


class Prior(torch.nn.Module):
    """A classifier that can learn only how common each class is."""

    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(2))

    def forward(self, input_ids, labels, attention_mask=None):
        return {"loss": torch.nn.functional.cross_entropy(self.logits.expand(len(labels), 2), labels)}


def without_dropout(model):
    """The trainer asks for training mode before each batch."""
    model.eval().train = lambda mode=True: model
    return model


def one_step_trainer(model, samples, collate, folder, kind=hf.Trainer, keywords=None, **changes):
    options = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    options |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "remove_unused_columns": False}
    trainer = kind(model, hf.TrainingArguments(folder, **options | changes), collate, samples, **keywords or {})
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def gradient_of(trainer):
    """Of the last step."""
    gradient, callback = [], hf.TrainerCallback()

    def record(*_, model, **__):
        weights = model.parameters()
        gradient[:] = [
            torch.zeros(weight.numel()) if weight.grad is None else weight.grad.flatten() for weight in weights
        ]
        gradient[:] = [torch.cat(gradient).float()]

    callback.on_pre_optimizer_step = record
    trainer.add_callback(callback)
    trainer.train()
    return gradient[0]


def error_of_a_divided_step(model, head, folder, attached=None, **changes):
    """How far the gradient of a planned step of four batches is from the plain trainer's, of one batch of them all."""
    samples, collate = samples_for(head), collator_for(head, model)
    made = partial(one_step_trainer, samples=samples, collate=collate, folder=folder, **changes)
    whole = gradient_of(made(without_dropout(copy.deepcopy(model)), per_device_train_batch_size=len(samples)))
    divided = made(without_dropout(copy.deepcopy(model)), gradient_accumulation_steps=4)
    options = {"sizes": LENGTHS} if head == "detection" else {}
    assert len(attach(divided, max_samples=3, **options | (attached or {})).get_train_dataloader()) == 4
    return float((gradient_of(divided) - whole).norm() / whole.norm())


def _ctc(reduction):
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**AUDIO, ctc_loss_reduction=reduction))


def _yolos():
    shape = {"image_size": (16, 16), "patch_size": 8, "num_detection_tokens": 6, "use_mid_position_embeddings": False}
    return hf.YolosForObjectDetection(hf.YolosConfig(**SMALL, **shape))


_T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
_VISION = SMALL | {"image_size": 8, "patch_size": 4}
RIGHT = {
    "causal": ("causal", lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT))),
    "masked": ("masked", lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT))),
    "seq2seq": ("seq2seq", lambda: hf.T5ForConditionalGeneration(hf.T5Config(**_T5, decoder_start_token_id=0))),
    "tagging": ("tagging", lambda: hf.BertForTokenClassification(hf.BertConfig(**BERT))),
    "regression": ("regression", lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=1))),
    "multi-label": ("multi-label", lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT))),
    "choice": ("choice", lambda: hf.BertForMultipleChoice(hf.BertConfig(**BERT))),
    "ctc mean": ("ctc", partial(_ctc, "mean")),
    "ctc sum": ("ctc", partial(_ctc, "sum")),
}
REFUSED = {
    "clip": ("contrastive", lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=_VISION))),
    "siglip": ("contrastive", lambda: hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=_VISION))),
    "spans": ("spans", lambda: hf.BertForQuestionAnswering(hf.BertConfig(**BERT))),
    "detection": ("detection", _yolos),
}


def built(name):
    torch.manual_seed(0)
    head, build = (RIGHT | REFUSED)[name]
    return build(), head
