"""Synthetic speech, in which each letter is a tone, and small CTC models."""

import json

import numpy as np
import soundfile
import torch
import transformers

from evenbatch.tasks import speech
from evenbatch.training import evaluate

SMALL = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
    "ctc_loss_reduction": "sum",
    "conv_dim": (32, 32, 32),
    "conv_kernel": (40, 8, 4),
    "conv_stride": (20, 4, 4),
    **dict.fromkeys(["hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"], 0.0),
}


def tones(text, rate=16_000):
    times = np.arange(rate // 10) / rate
    return np.concatenate([0.3 * np.sin(2 * np.pi * 500 * (1 + " abc".index(letter)) * times) for letter in text])


def manifest_of(folder, texts, name="manifest.json"):
    for number, text in enumerate(texts):
        soundfile.write(folder / f"{number}.wav", tones(text), 16_000)
    lines = (json.dumps({"audio_filepath": f"{number}.wav", "text": text}) for number, text in enumerate(texts))
    (folder / name).write_text("\n".join(lines))
    return folder / name


def headless(folder, family="wav2vec2", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | changes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def scored(manifest, model):
    return evaluate(speech.TranscriptionTask(speech.read_utterances(manifest), *speech.load(model, texts=["abc"])), 2)
