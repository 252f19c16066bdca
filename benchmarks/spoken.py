"""Speech recognition beside plain transformers. Each function yields a table's heading, then its rows."""

import json
import time

import corpora
import jiwer
import numpy as np
import soundfile
import torch
import transformers
from language import plain_epoch

from evenbatch.tasks import speech
from evenbatch.training import Settings, evaluate, fit

MODEL = "facebook/wav2vec2-base-960h"
BATCH_SIZE, BUDGET, LR = 8, 60.5, 1e-5


def _utterances():
    return speech.read_utterances(corpora.folder().parent / "speech/manifest.json")


def _shuffled(utterances, size):
    order = np.random.default_rng(0).permutation(len(utterances))
    return [[utterances[index] for index in batch] for batch in np.split(order, range(size, len(order), size))]


def _padded(batch, extractor):
    audio = [soundfile.read(one.path, dtype="float32")[0] for one in batch]
    return extractor(audio, sampling_rate=16_000, padding=True, return_tensors="pt")


def transcription():
    yield "transcription", "audio seconds a second", "evenbatch ÷ this", "WER", "transcripts that differ"
    utterances, (model, extractor, tokenizer) = _utterances(), speech.load(MODEL)
    plain = transformers.AutoModelForCTC.from_pretrained(MODEL)
    alone = json.loads((corpora.folder().parent / "speech/wav2vec2-base-960h.json").read_text())

    def theirs(size):
        texts = {}
        for batch in _shuffled(utterances, size):
            with torch.no_grad():
                best = plain(**_padded(batch, extractor)).logits.argmax(-1)
            texts |= zip(batch, tokenizer.batch_decode(best), strict=True)
        return [texts[one].lower() for one in utterances]

    speech.transcribe([utterances[0].path], model, extractor, tokenizer)  # loads the planner's kernels
    methods = {
        "evenbatch": lambda: speech.transcribe([one.path for one in utterances], model, extractor, tokenizer),
        "one file at a time": lambda: theirs(1),
        "shuffled, padded": lambda: theirs(BATCH_SIZE),
    }
    times, found = {name: [] for name in methods}, {}
    for name in [*methods, *list(methods)[:2]]:  # the two that are close get a second turn
        start, found[name] = time.perf_counter(), methods[name]()
        times[name].append(time.perf_counter() - start)
    for name, texts in found.items():
        speed, ratio = (
            sum(one.duration for one in utterances) / min(times[name]),
            min(times[name]) / min(times["evenbatch"]),
        )
        differ = sum(text != alone[f"audio/{one.path.name}"] for one, text in zip(utterances, texts, strict=True))
        yield (
            name,
            f"{speed:.1f}",
            f"{ratio:.2f} ×",
            f"{jiwer.wer([one.text for one in utterances], texts):.2%}",
            differ,
        )


def speech_training():
    yield "one epoch", "steps", "audio seconds a second", "evenbatch ÷ this", "loss a character, after"
    utterances, (model, extractor, tokenizer) = _utterances(), speech.load(MODEL)
    task, plain = speech.SpeechTask(utterances, model, extractor, tokenizer), speech.load(MODEL)[0]
    plain.freeze_feature_encoder()
    model.config.layerdrop = plain.config.layerdrop = 0  # in so few steps, it would give the two unequal work

    def labelled(batch):
        text = tokenizer([one.text.upper() for one in batch], padding=True, return_tensors="pt")
        return {**_padded(batch, extractor), "labels": text.input_ids.masked_fill(text.attention_mask == 0, -100)}

    yield "before training", "", "", "", f"{evaluate(task, BUDGET)['loss']:.3f}"
    result = fit(task, Settings(budget=BUDGET, lr=LR))
    ours = task.sizes.sum() / result.seconds
    yield "evenbatch", result.steps, f"{ours:.2f}", "", f"{evaluate(task, BUDGET)['loss']:.3f}"
    batches = [labelled(batch) for batch in _shuffled(utterances, BATCH_SIZE)]
    theirs = task.sizes.sum() / plain_epoch(plain, batches, LR)
    yield "shuffled, padded", len(batches), f"{theirs:.2f}", f"{ours / theirs:.2f} ×", ""
