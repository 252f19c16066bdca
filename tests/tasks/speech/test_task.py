import copy
import json
import pickle
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.parquet
import pytest
import soundfile
import torch
import transformers

from evenbatch.tasks import speech
from evenbatch.tasks.speech import _transcribe
from evenbatch.training import Settings, evaluate, fit

from support import synthetic_speech
from support.launch import on_ranks
from support.synthetic_speech import headless, manifest_of, parakeet, tones

TEXTS = ["a", "abc cab", "b a c b a c", "ca", "abcabcabc ba cb ac abc"]
REAL = "facebook/wav2vec2-base-960h"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}),
        ("hubert", {"conv_bias": True}),
        ("wavlm", {}),
        ("wav2vec2-bert", {"feature_projection_input_dim": 160, "conformer_conv_dropout": 0.0}),
        (
            "wav2vec2-bert",
            {"add_adapter": True, "use_intermediate_ffn_before_adapter": True, "conformer_conv_dropout": 0.0},
        ),
        (
            "wav2vec2",
            {"conv_kernel": (40, 3, 3), "conv_stride": (79, 2, 2), "conv_bias": True, "num_conv_pos_embeddings": 7},
        ),
        ("parakeet", {}),
    ],
)
def test_a_batch_has_the_losses_and_gradient_of_each_utterance_alone(tmp_path, family, changes):
    make = parakeet if family == "parakeet" else partial(headless, family=family, apply_spec_augment=False, **changes)
    folder = make(tmp_path / "model")
    if family == "wav2vec2-bert":
        transformers.SeamlessM4TFeatureExtractor().save_pretrained(folder)
    model, extractor, tokenizer = speech.load(folder, texts=TEXTS)
    plain, utterances = copy.deepcopy(model).train(), speech.read_utterances(manifest_of(tmp_path, TEXTS))
    expected = []
    for module in plain.modules():
        module.training = not isinstance(module, torch.nn.BatchNorm1d)
    for one in utterances:
        inputs = extractor(soundfile.read(one.path)[0], sampling_rate=16_000, return_tensors="pt")
        expected.append(plain(**inputs, labels=tokenizer(one.text, return_tensors="pt").input_ids).loss)
    sum(expected).backward()

    task = speech.SpeechTask(utterances, model.train(), extractor, tokenizer, train_convolutions=True)
    batch = task.batch(list(range(5)), None)
    loss, targets = task.loss(batch)
    loss.backward()
    assert targets == sum(map(len, tokenizer(TEXTS).input_ids))
    with torch.no_grad():
        each = task.predict(batch)
        assert task._acoustics.frames(task.sizes).tolist() == list(map(len, task._acoustics.logits(batch[0])))
    assert [loss for loss, _ in each] == pytest.approx([loss.item() for loss in expected], rel=1e-4)
    found, wanted = (
        torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (model, plain)
    )
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("family", ["wav2vec2", "wavlm"])
@pytest.mark.usefixtures("device")
def test_what_cannot_be_trained_on_is_refused_or_counted_and_the_rest_trains(tmp_path, caplog, family):
    a, short, *rest = speech.read_utterances(manifest_of(tmp_path, ["a", "a", "abc", "abc abc abc"]))
    utterances = [replace(a, text="aab"), replace(short, text="aabb"), replace(rest[0], text="A-b,"), rest[1]]
    loaded = speech.load(headless(tmp_path / "model", family), texts=["abc"])
    with pytest.raises(ValueError, match=r"1 of 4 utterances have more labels .* line 2: 1\.wav.* --skip-unusable"):
        speech.SpeechTask(utterances, *loaded)
    utterances.append(replace(a, text=""))
    task = speech.SpeechTask(utterances, *loaded, max_duration=1, empty="silence", skip_unusable=True)
    assert [one.text for one in task.utterances] == ["aab", "A-b,", ""]  # 0.1 s has 4 frames
    assert task.batch([1], None)[1][0].tolist() == loaded[2]("a b").input_ids
    for words in (
        "1 of 5 utterances (0.000306 hours) longer than 1 s",
        "1 of 4 utterances",
        "line 2: 1.wav",
    ):
        assert words in caplog.text
    assert np.isfinite(fit(task, Settings(budget=1)).loss)


@pytest.mark.parametrize("kind", [speech.SpeechTask, speech.TranscriptionTask])
def test_an_empty_transcript_is_silence_only_if_the_audio_is_or_the_user_says_so(tmp_path, kind):
    manifest = manifest_of(tmp_path, ["abc"] * 4)
    soundfile.write(tmp_path / "1.wav", 0.01 + np.random.default_rng(0).normal(0, 3e-4, 4800), 16_000)
    texts, loaded = ["abc", "", "[noise]", " ? "], speech.load(headless(tmp_path / "model"), texts=["abc"])
    utterances = [replace(one, text=text) for one, text in zip(speech.read_utterances(manifest), texts, strict=True)]
    with pytest.raises(ValueError, match=r"1 of 4 utterances have sound .* line 4: 3\.wav.* --empty silence"):
        kind(utterances, *loaded)
    assert (
        kind(utterances[:3], *loaded).utterances == kind(utterances, *loaded, empty="skip").utterances == utterances[:3]
    )
    assert kind(utterances, *loaded, empty="silence").utterances == utterances


def test_no_real_utterance_is_refused_or_taken_for_silence_or_for_another(data, tmp_path):
    utterances = speech.read_utterances(data / "speech/manifest.json")
    loaded = speech.load(headless(tmp_path), texts=[one.text for one in utterances])
    task = speech.SpeechTask(utterances, *loaded)
    assert len(set(map(task.sample_key, range(len(task.sizes))))) == 40
    with pytest.raises(ValueError, match="40 of 40 utterances have sound"):
        speech.SpeechTask([replace(one, text="") for one in utterances], *loaded)


def test_a_copy_of_a_validation_recording_is_not_trained_on(tmp_path):
    (tmp_path / "dev").mkdir()
    loaded = speech.load(headless(tmp_path / "model"), texts=["abc"])
    task = speech.SpeechTask(speech.read_utterances(manifest_of(tmp_path, ["ab", "ba", "ca"])), *loaded)
    scoring = speech.TranscriptionTask(speech.read_utterances(manifest_of(tmp_path / "dev", ["ca", "cb"])), *loaded)
    result = fit(task, Settings(budget=1), validation=scoring)
    assert (result.held_out, result.samples) == (1, 2)


def test_a_checkpoint_that_lacks_weights_transcribes_nothing(tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder := parakeet(tmp_path / "model"))
    config.encoder_config.num_hidden_layers += 1
    config.save_pretrained(folder)
    with pytest.raises(ValueError, match="would be random"):
        speech.transcribe([manifest_of(tmp_path, ["abc"]).with_name("0.wav")], *speech.load(folder))


def test_windows_join_into_the_transcript_of_the_whole(tmp_path, monkeypatch):
    """A model with no layers sees only a few frames around each, so the windows must agree with it exactly."""
    folder = headless(tmp_path / "model", num_hidden_layers=0, feat_extract_norm="layer")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
    loaded = speech.load(folder, texts=["abcdefgh"])
    soundfile.write(tmp_path / "long.flac", np.random.default_rng(0).uniform(-1, 1, 16_000 * 97 + 123), 16_000)
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16_000)
    windowed, _ = speech.transcribe_words([tmp_path / "long.flac", tmp_path / "empty.wav"], *loaded)
    monkeypatch.setattr(_transcribe, "_WHOLE", 100)
    assert [windowed.text] == speech.transcribe([tmp_path / "long.flac"], *loaded)
    assert len(windowed.text) > 1000 and len(windowed.words) > 100
    with torch.no_grad():
        chances, best = (
            loaded[0]
            .eval()(torch.tensor(soundfile.read(tmp_path / "long.flac")[0])[None].float())
            .logits[0]
            .softmax(-1)
            .max(-1)
        )
    offsets = loaded[2].decode(best, output_word_offsets=True).word_offsets
    assert [(one.word, round(one.start * 50), round(one.end * 50)) for one in windowed.words] == [
        (one["word"], one["start_offset"], one["end_offset"]) for one in offsets
    ]
    for one in windowed.words:
        assert (
            any(chances[round(one.start * 50) : round(one.end * 50)] > one.confidence - 0.001) and one.confidence > 0.09
        )


def test_a_file_that_fails_while_it_is_read_loses_no_other(tmp_path):
    loaded = speech.load(parakeet(tmp_path / "model"))
    soundfile.write(good := tmp_path / "good.wav", tones("abc cab" * 3), 16_000)
    soundfile.write(bad := tmp_path / "bad.wav", np.full(800, np.nan), 16_000, "FLOAT")
    found = speech.transcribe_words([bad, good, tmp_path / "missing.wav"], *loaded)
    assert "not finite" in found[0].error and "no file" in found[2].error
    with torch.no_grad():
        inputs = loaded[1](soundfile.read(good)[0], sampling_rate=16_000, return_tensors="pt")
        assert found[1].text == " ".join(loaded[2].decode(loaded[0].generate(**inputs)[0]).split()) != ""
    assert "no file" in speech.transcribe_words([tmp_path / "missing.wav"], *loaded)[0].error
    with pytest.raises(ValueError, match="not finite"):
        speech.transcribe([good, bad], *loaded)


@pytest.mark.parametrize("minutes", [10, pytest.param(60, marks=pytest.mark.long)])
def test_a_long_recording_is_never_held_in_memory(tmp_path, minutes):
    loaded = speech.load(headless(tmp_path / "model", num_hidden_layers=0), texts=["abc"])
    with soundfile.SoundFile(tmp_path / "long.wav", "w", 8000, 1, "PCM_U8") as audio:
        for _ in range(minutes):
            audio.write(tones("abc" * 200, 8000))
    soundfile.write(tmp_path / "short.wav", tones("abc", 8000), 8000)
    speech.transcribe([tmp_path / "short.wav"], *loaded)  # so that imports and the planner's kernels are not counted
    tracemalloc.start()
    speech.transcribe([tmp_path / "long.wav"], *loaded)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    whole = minutes * 60 * 16_000 * 4
    assert peak < whole * (0.7 if minutes == 10 else 1 / 3)


def test_error_rates_labels_and_samples_served_are_the_same_on_any_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "")  # so that what the job sets is undone
    paths = [utterance.path for utterance in speech.read_utterances(manifest_of(tmp_path, TEXTS))]
    audio = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    pyarrow.parquet.write_table(pyarrow.table({"audio": audio, "text": TEXTS}), tmp_path / "a.parquet")
    headless(tmp_path / "model")
    rates, texts, samples = alone = synthetic_speech.labelled(tmp_path, "alone")
    assert on_ranks(2, synthetic_speech.labelled, tmp_path, "shared") == [alone] * 2
    assert (rates["utterances"], samples) == (5, 10)
    assert [utterance.text for utterance in speech.read_utterances(tmp_path / "shared.json")] == texts


def test_error_rates_count_edits_over_all_utterances(tmp_path):
    loaded = speech.load(headless(tmp_path / "model"), texts=["abc"])
    one, other = speech.read_utterances(manifest_of(tmp_path, ["a", "b"]))
    task = speech.TranscriptionTask([replace(one, text="Ab, c!"), replace(other, text="a bé")], *loaded)
    frames = [
        loaded[2].convert_tokens_to_ids(tokens) for tokens in (["a", "a", "b", "|", "<pad>", "c"], ["a", "|", "b"])
    ]
    assert pickle.loads(pickle.dumps(task._alphabet)).reference("Ab, c!") == "ab c"
    result = task.metric([np.array(ids) for ids in frames])
    assert (result["wer"], result["cer"]) == (100 / 4, 100 / 8)


@pytest.mark.long
def test_a_small_model_fits_a_few_real_utterances(tmp_path, data):
    few = sorted(speech.read_utterances(data / "speech/manifest.json"), key=lambda one: one.duration)[:3]
    loaded = speech.load(headless(tmp_path, apply_spec_augment=False), texts=[one.text for one in few])
    held = speech.TranscriptionTask(few, *loaded)
    assert evaluate(held, 10)["cer"] > 80
    fit(speech.SpeechTask(few, *loaded), Settings(budget=10, steps=250, lr=5e-3))
    assert evaluate(held, 10)["cer"] < 2


def test_the_real_model_gives_its_own_transcripts_in_a_batch_and_trains(data):
    """The three shortest. benchmarks/ compares all forty."""
    few = sorted(speech.read_utterances(data / "speech/manifest.json"), key=lambda one: one.duration)[:3]
    expected, loaded = json.loads((data / "speech/wav2vec2-base-960h.json").read_text()), speech.load(REAL)
    assert speech.transcribe([one.path for one in few], *loaded) == [expected[f"audio/{one.path.name}"] for one in few]
    embedding = loaded[0].base_model.masked_spec_embed
    assert embedding.min() >= 0 and 0.4 < embedding.mean() < 0.6
    task = speech.SpeechTask(few[:1], *loaded)
    assert loaded[2].decode(task.batch([0], None)[1][0], group_tokens=False) == few[0].text.upper()
    assert np.isfinite(fit(task, Settings(budget=5)).loss)
