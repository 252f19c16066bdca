"""Synthetic speech, in which each letter is a tone, and small CTC models."""

import json
import os
import tarfile
from types import SimpleNamespace

import av
import numpy as np
import soundfile
import tokenizers
import torch
import transformers

from evenbatch.tasks import speech
from evenbatch.training import Settings, evaluate, fit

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


def letters_in(samples):
    """The letters that tones at 16 kHz spell."""
    peaks = np.abs(np.fft.rfft(samples.reshape(-1, 1600))).argmax(1)
    return "".join(" abc"[peak // 50 - 1] for peak in peaks)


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


def parakeet(folder):
    """A small FastConformer with a head, and batch norm statistics as if it had been trained."""
    torch.manual_seed(0)
    encoder = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    encoder |= dict.fromkeys(["dropout", "activation_dropout", "attention_dropout", "layerdrop"], 0.0)
    encoder |= {"subsampling_conv_channels": 8, "initializer_range": 0.2}
    tokenizer = subwords()
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "ctc_loss_reduction": "sum"}
    model = transformers.ParakeetForCTC(transformers.ParakeetCTCConfig(encoder_config=encoder, **sizes))
    for layer in model.encoder.layers:
        layer.conv.norm.running_mean.normal_()
    for part in (model, tokenizer, transformers.ParakeetFeatureExtractor()):
        part.save_pretrained(folder)
    return folder


def subwords():
    """As NeMo's, with the blank added last."""
    tokens, merges = ["<unk>", "▁", "a", "b", "c", "▁a", "▁ab", "ca"], [("▁", "a"), ("▁a", "b"), ("c", "a")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: n for n, t in enumerate(tokens)}, merges, unk_token="<unk>")
    )
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    return transformers.ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")


def encoded(path, samples, rate, codec, format=None, pipe=False, video=False, late=0, layout=None, **options):
    """Write (frames, channels) with FFmpeg. In a `pipe` it cannot go back to the header. `late` delays the sound."""
    samples = np.asarray(samples, np.float32).reshape(len(samples), -1)
    layout = layout or ("mono", "stereo")[samples.shape[1] - 1]
    with path.open("wb") as file:
        target = SimpleNamespace(write=file.write) if pipe else file
        muxing = {"movflags": "faststart"} if options.pop("faststart", False) else {}
        with av.open(str(path) if muxing else target, "w", format, container_options=muxing) as container:
            sound = container.add_stream(codec, rate=rate, layout=layout, options=options)
            if video:
                picture = container.add_stream("mpeg4", rate=1, width=16, height=16)
                for _ in range(len(samples) // rate):
                    container.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")))
                container.mux(picture.encode(None))
            for start in range(0, len(samples), 4096):
                frame = av.AudioFrame.from_ndarray(samples[start : start + 4096].reshape(1, -1), "flt", layout)
                frame.sample_rate, frame.pts = rate, start + late * rate
                container.mux(sound.encode(frame))
            container.mux(sound.encode(None))
    return path


def tarred(folder, shards):
    """A tarred set as NeMo's script lays it out, from each shard's texts."""
    (folder / "sharded_manifests").mkdir(parents=True)
    every = []
    for shard, texts in enumerate(shards):
        lines = []
        with tarfile.open(folder / f"audio_{shard}.tar", "w") as archive:
            for number, text in enumerate(texts):
                soundfile.write(loose := folder / f"_data_{shard}_{number}.flac", tones(text), 16_000)
                archive.add(loose, loose.name)
                loose.unlink()
                record = {"audio_filepath": loose.name, "duration": len(text) / 10, "text": text, "shard_id": shard}
                lines.append(json.dumps(record) + "\n")
        (folder / f"sharded_manifests/manifest_{shard}.json").write_text("".join(lines))
        every += lines
    (folder / "tarred_audio_manifest.json").write_text("".join(every))
    return folder / "tarred_audio_manifest.json"


def scored(manifest, model):
    return evaluate(speech.TranscriptionTask(speech.read_utterances(manifest), *speech.load(model, texts=["abc"])), 2)


def labelled(folder, name):
    """Score and label a Parquet corpus, which every rank unpacks into one cache, and train on it at two speeds."""
    os.environ["XDG_CACHE_HOME"] = str(folder / name)
    loaded = speech.load(folder / "model", texts=["abc"])
    transcripts = speech.pseudo_label(folder / "a.parquet", folder / f"{name}.json", *loaded, budget=2)
    rates = scored(folder / "a.parquet", folder / "model")
    augmentation = speech.Augmentation(speeds=(0.9, 1.1), noise="white")
    task = speech.SpeechTask(speech.read_utterances(folder / "a.parquet"), *loaded, augmentation=augmentation)
    return rates, [transcript.text for transcript in transcripts], fit(task, Settings(budget=3)).samples
