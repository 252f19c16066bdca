"""Speech recognition beside plain transformers. Each function yields a table's heading, then its rows."""

import copy
import itertools
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit

import corpora
import jiwer
import numpy as np
import soundfile
import soxr
import torch
import transformers
from clock import spread
from in_step import collated, rows_of_rounds, train_in_turns, usual_steps
from quick import ROUNDS, amount

from evenbatch.tasks import speech
from evenbatch.tasks.speech import _audio
from evenbatch.tasks.speech._audio import _ffmpeg
from evenbatch.training import Settings

MODEL = "facebook/wav2vec2-base-960h"
BATCH_SIZE, BUDGET, LR, EPOCHS = 8, 60.5, 1e-4, amount(3, 1)


def _utterances():
    return speech.read_utterances(corpora.folder().parent / "speech/manifest.json")[: amount(None, 4)]


def _padded(batch, extractor):
    audio = [soundfile.read(one.path, dtype="float32")[0] for one in batch]
    return extractor(audio, sampling_rate=16_000, padding=True, return_tensors="pt")


def _as_mp3(utterances, folder):
    for one in utterances:
        samples = soxr.resample(soundfile.read(one.path)[0], 16_000, 44_100)
        soundfile.write(folder / f"{one.path.stem}.mp3", samples, 44_100)
    return [folder / f"{one.path.stem}.mp3" for one in utterances]


def transcription():
    yield "transcription of MP3", "audio seconds a second", "evenbatch ÷ this", "WER", "transcripts that differ"
    utterances, (model, extractor, tokenizer) = _utterances(), speech.load(MODEL)
    plain = transformers.AutoModelForCTC.from_pretrained(MODEL)

    shuffled = np.random.default_rng(0).permutation(len(utterances))
    by_length = np.argsort([one.duration for one in utterances])

    @torch.inference_mode()
    def theirs(paths, order, size):
        texts, order = {}, order[order < len(paths)]
        for batch in np.split(order, range(size, len(order), size)):
            audio = [soxr.resample(soundfile.read(paths[at], dtype="float32")[0], 44_100, 16_000) for at in batch]
            logits = plain(**extractor(audio, sampling_rate=16_000, padding=True, return_tensors="pt")).logits
            texts |= zip(batch, tokenizer.batch_decode(logits.argmax(-1)), strict=True)
        return [" ".join(texts[at].lower().split()) for at in range(len(paths))]

    methods = {
        "evenbatch": lambda paths: speech.transcribe(paths, model, extractor, tokenizer),
        "one file at a time": lambda paths: theirs(paths, shuffled, 1),
        "sorted by length, 4 a batch": lambda paths: theirs(paths, by_length, 4),
        f"shuffled, {BATCH_SIZE} a batch": lambda paths: theirs(paths, shuffled, BATCH_SIZE),
    }
    times, found = {name: [] for name in methods}, {}

    def row(name):
        speed = sum(one.duration for one in utterances) / np.median(times[name])
        ratio = "" if name == "evenbatch" else spread(np.array(times[name]) / times["evenbatch"])
        differ = sum(text != alone for text, alone in zip(found[name], found["one file at a time"], strict=True))
        return name, f"{speed:.1f}", ratio, f"{jiwer.wer([one.text for one in utterances], found[name]):.2%}", differ

    with TemporaryDirectory() as folder:
        paths = _as_mp3(utterances, Path(folder))
        for method in methods.values():  # loads the weights and the planner's kernels
            method(paths[2:3])
        for name in list(methods) * ROUNDS:
            start, found[name] = time.perf_counter(), methods[name](paths)
            times[name].append(time.perf_counter() - start)
    yield from map(row, methods)


def decoding():
    yield "milliseconds a file", "to measure: libsndfile", "FFmpeg", "to decode: libsndfile", "FFmpeg"

    def with_libsndfile(recording, decode):
        return _audio.samples_of(recording, 16_000, 0, None) if decode else _audio.seconds_in(recording)

    def with_ffmpeg(recording, decode):
        return _ffmpeg.read(recording, 0, None) if decode else _ffmpeg.scan(recording)

    with TemporaryDirectory() as folder:
        for suffix in ("wav", "flac"):
            recordings, row = [], [suffix.upper()]
            for one in _utterances():
                recordings.append(_audio.Recording(Path(folder, f"{one.path.stem}.{suffix}")))
                soundfile.write(recordings[-1].path, *soundfile.read(one.path))
            for decode, method in itertools.product((False, True), (with_libsndfile, with_ffmpeg)):
                times = [timeit(partial(method, recording, decode), number=1) for recording in recordings]
                row.append(f"{1000 * np.median(times):.2f}")
            yield row


def long_recordings():
    """Each length runs in a process of its own. The model is narrow, so that the audio's share is plain to see."""
    yield "minutes of MP3", "peak memory, MB"
    script = (
        "import re, sys; from evenbatch.tasks import speech; "
        "speech.transcribe_words([sys.argv[1]], *speech.load(sys.argv[2], texts=['abc'])); "
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    minute = np.concatenate([soundfile.read(one.path)[0] for one in _utterances()[:15]])[: 60 * 16_000]
    narrow = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 96, "conv_dim": (16,) * 7}
    with TemporaryDirectory() as folder:
        transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**narrow)).save_pretrained(folder)
        soundfile.write(path := Path(folder, "long.mp3"), soxr.resample(minute, 16_000, 44_100), 44_100)
        stored = path.read_bytes()
        for minutes in amount((6, 60), (2,)):
            path.write_bytes(stored * minutes)
            peak = subprocess.run([sys.executable, "-c", script, path, folder], capture_output=True, check=True).stdout
            yield minutes, round(int(peak) / 1024)


def speech_training():
    """The model is narrow, with random weights: at full width, these steps would take a CPU two hours."""
    yield "batches", "steps", "audio seconds a second", "evenbatch ÷ this"
    utterances, (_, extractor, tokenizer) = _utterances(), speech.load(MODEL)
    narrow = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "conv_dim": (128,) * 7}
    config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=4, layerdrop=0, **narrow)

    def labelled(batch):
        text = tokenizer([one.text.upper() for one in batch], padding=True, return_tensors="pt")
        return {**_padded(batch, extractor), "labels": text.input_ids.masked_fill(text.attention_mask == 0, -100)}

    def new_model():
        model = transformers.Wav2Vec2ForCTC(copy.deepcopy(config))
        model.freeze_feature_encoder()
        return model

    lengths, rounds = [round(1000 * one.duration) for one in utterances], []
    names = "shuffled, padded", "length-grouped", f"{BATCH_SIZE} batches of 1"
    for turn in range(ROUNDS):
        epochs = [usual_steps(lengths, BATCH_SIZE, turn * EPOCHS + epoch) for epoch in range(EPOCHS)]
        peers = {
            name: (new_model(), collated(itertools.chain(*own), utterances, labelled))
            for name, own in zip(names, zip(*epochs, strict=True), strict=True)
        }
        task = speech.SpeechTask(utterances, new_model(), extractor, tokenizer)
        settings = Settings(budget=BUDGET, epochs=EPOCHS, lr=LR, seed=turn)
        rounds.append((EPOCHS * task.sizes.sum(), train_in_turns(task, settings, peers)))
    yield from rows_of_rounds(rounds, ".1f")
