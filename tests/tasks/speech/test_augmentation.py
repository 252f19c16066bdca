import numpy as np
import pytest
import soundfile
import transformers

from evenbatch.tasks import speech
from evenbatch.training import Settings, fit

from support.synthetic_speech import headless, manifest_of, tones

TEXTS = ["aaaaaaa", "abc cab", "b a c b a c", "ca", "abcabcabc ba cb"]
SPEEDS = speech.Augmentation(speeds=(0.8, 1, 1.25))


@pytest.fixture
def task_of(tmp_path):
    folder = headless(tmp_path / "model")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
    loaded = speech.load(folder, texts=["abc"])
    utterances = speech.read_utterances(manifest_of(tmp_path, TEXTS))
    return lambda augmentation, given=utterances: speech.SpeechTask(given, *loaded, augmentation=augmentation)


def served(task, index, seed=0):
    return task.batch([index], None if seed is None else np.random.default_rng(seed))[0][0][0].numpy()


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples)


def test_speed_changes_the_pitch_and_the_size_and_every_batch_keeps_to_the_budget(task_of):
    task = task_of(SPEEDS)
    assert [pitch(served(task, index)) for index in range(3)] == pytest.approx([800, 1000, 1250], abs=2)
    lengths, batch = [], task.batch

    def watched(indices, rng):
        inputs, labels = batch(indices, rng)
        lengths.append([row.shape[1] for row in inputs])
        return inputs, labels

    task.batch = watched
    assert fit(task, Settings(budget=2)).samples == 15
    expected = sorted(1600 * len(text) / speed for text in TEXTS for speed in SPEEDS.speeds)
    assert sorted(length for row in lengths for length in row) == pytest.approx(expected, abs=1)
    assert max(map(sum, lengths)) <= 2 * 16_000


def test_every_speed_of_a_held_out_utterance_is_left_out_and_sources_count_them_all(task_of):
    utterances = task_of(None).utterances
    task = task_of(SPEEDS, {"first": utterances[:2], "rest": utterances[2:]})
    assert task.sources == {"first": 6, "rest": 9}
    assert fit(task_of(SPEEDS), Settings(budget=4), validation=task_of(None, utterances[:1])).held_out == 3


def test_an_utterance_is_not_sped_up_past_its_labels(task_of, tmp_path):
    (tmp_path / "m.csv").write_text(f"audio_filepath,text\n0.wav,{'ab' * 16}")  # of 34 frames
    task = task_of(SPEEDS, speech.read_utterances(tmp_path / "m.csv"))
    assert task.sizes.tolist() == pytest.approx([0.875, 0.7, 0.7])


@pytest.mark.parametrize("noise", ["white", "noise", "noise/hum.wav", "noise.json"])
def test_noise_is_added_at_its_ratio_by_the_draws_alone_and_never_in_evaluation(task_of, tmp_path, monkeypatch, noise):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "noise").mkdir()
    soundfile.write("noise/hum.wav", tones("ccc", 8000), 8000)
    (tmp_path / "noise.json").write_text('{"audio_filepath": "noise/hum.wav"}')
    task, clean = task_of(speech.Augmentation(noise=noise, snr=(5, 15))), served(task_of(None), 0)
    added = [served(task, 0, seed) - clean for seed in range(40)]
    ratios = [10 * np.log10(np.square(clean).sum() / np.square(part).sum()) for part in added if part.any()]
    assert 12 < len(ratios) < 28 and 4.99 < min(ratios) < 7 and 13 < max(ratios) < 15.01
    assert noise == "white" or {round(pitch(part), -1) for part in added if part.any()} == {2000}
    assert np.array_equal(served(task, 0, 3) - clean, added[3]) and np.array_equal(served(task, 0, None), clean)


def test_a_run_does_not_resume_with_other_noise(task_of, tmp_path):
    fit(task_of(None), settings := Settings(out=tmp_path / "run", budget=4))
    with pytest.raises(ValueError, match="augmentation"):
        fit(task_of(speech.Augmentation(noise="white")), settings)


@pytest.mark.parametrize(
    "options", [{"speeds": []}, {"speeds": [90]}, {"speeds": [1, 1]}, {"snr": (9, 1)}, {"noise_probability": 50}]
)
def test_a_setting_that_cannot_be_meant_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        speech.Augmentation(**options)


def test_noise_that_is_all_silence_is_refused(task_of, tmp_path):
    soundfile.write(tmp_path / "silent.wav", np.zeros(800), 8000)
    with pytest.raises(ValueError, match="holds no sound"):
        task_of(speech.Augmentation(noise=tmp_path / "silent.wav"))
