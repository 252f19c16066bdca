from functools import partial
from itertools import pairwise

import av
import numpy as np
import pytest
import soundfile

from evenbatch.tasks import speech
from evenbatch.tasks.speech._audio import Recording, _ffmpeg, samples_of, seconds_in

from support.synthetic_speech import encoded, tones

RATE, SECONDS = 16_000, 12
VARIABLE = {"flags": "+qscale", "global_quality": "472"}
FORMS = {
    "piped.mp3": {"codec": "libmp3lame", "format": "mp3", "pipe": True, **VARIABLE},
    "a.mp3": {"codec": "libmp3lame", **VARIABLE},
    "a.m4a": {"codec": "aac", "faststart": True, "aac_pns": "0"},
    "a.aac": {"codec": "aac", "format": "adts", "aac_pns": "0"},
    "a.opus": {"codec": "libopus", "compression_level": "0"},
    "a.webm": {"codec": "libopus", "compression_level": "0"},
    "piped.webm": {"codec": "libopus", "format": "webm", "pipe": True, "compression_level": "0"},
    "video.mp4": {"codec": "aac", "video": True, "aac_pns": "0"},
    "video.mkv": {"codec": "flac", "video": True},
    "video.avi": {"codec": "pcm_u8", "video": True},
    "a.ts": {"codec": "mp2"},
    "a.wma": {"codec": "wmav2", "b": "64000"},
    "piped.flac": {"codec": "flac", "format": "flac", "pipe": True},
    "piped.wav": {"codec": "pcm_s16le", "format": "wav", "pipe": True},
    **dict.fromkeys(["a.ogg", "a.wav", "a.flac", "a.aiff", "a.au", "a.w64", "a.rf64", "a.nist"]),
}
# Loud noise and then a rising tone, so that the first frames' bitrate is far from the mean.
TIMES = np.arange(SECONDS * RATE) / RATE
SIGNAL = 0.3 * np.sin(2 * np.pi * (100 + 10 * TIMES) * TIMES) + np.random.default_rng(0).normal(0, 0.1, len(TIMES)) * (
    TIMES % 5 < 0.5
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    for name, form in FORMS.items():
        encoded(folder / name, SIGNAL, RATE, **form) if form else soundfile.write(folder / name, SIGNAL, RATE)
    return folder


def decoded(path):
    """From start to end, by FFmpeg's own conversion."""
    with av.open(str(path)) as container:
        convert = av.AudioResampler("flt")
        frames = [out for frame in container.decode(audio=0) for out in convert.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


@pytest.mark.parametrize("name", FORMS)
def test_the_length_the_whole_and_every_segment_are_those_of_decoding_from_the_start(files, name):
    recording, (expected, rate) = Recording(files / name), decoded(files / name)
    rounded = name.endswith(("webm", "mkv", "wma"))  # their timestamps are whole milliseconds
    assert seconds_in(recording) == pytest.approx(len(expected) / rate, abs=0.001 * rounded + 1e-9)
    assert seconds_in(recording) == pytest.approx(SECONDS, abs=0.2)
    whole = samples_of(recording, rate, 0, None)[: len(expected)]
    assert np.allclose(whole, expected[: len(whole)], atol=1e-6)
    tolerance = 0.02 if name == "a.wma" else 1e-3  # its decoder fills some bands with noise of its own
    for offset in [0.3, 11.5, *np.random.default_rng(0).uniform(1, 11, 6)]:
        segment, start = samples_of(recording, rate, offset, 0.25), round(offset * rate)
        shifts = range(-rate // 1000, rate // 1000 + 1) if rounded else [0]
        assert len(segment) == rate // 4
        assert min(np.abs(segment - expected[start + by :][: rate // 4]).max() for by in shifts) < tolerance


@pytest.mark.parametrize("name", ["piped.mp3", "a.m4a", "a.aac", "a.opus", "piped.webm"])
def test_a_late_segment_is_not_decoded_from_the_start(files, monkeypatch, name):
    seconds_in(recording := Recording(files / name))
    seconds, decode = [], _ffmpeg._decoded

    def counted(*arguments):
        for frame in decode(*arguments):
            seconds.append(frame.samples / frame.sample_rate)
            yield frame

    monkeypatch.setattr(_ffmpeg, "_decoded", counted)
    samples_of(recording, RATE, 10, 0.5)
    assert 0.5 < sum(seconds) < 3


def cut(files, name, folder):
    (folder / name).write_bytes((files / name).read_bytes()[: (files / name).stat().st_size * 2 // 3 | 1])
    return Recording(folder / name)


@pytest.mark.parametrize(
    "name",
    [
        "a.mp3",
        "a.m4a",
        "a.webm",
        "video.mp4",
        "video.mkv",
        "a.wav",
        "a.flac",
        "a.aiff",
        "a.au",
        "a.w64",
        "a.rf64",
        "a.nist",
    ],
)
def test_a_file_that_is_shorter_than_it_says_is_refused(files, tmp_path, name):
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        seconds_in(cut(files, name, tmp_path))


@pytest.mark.parametrize("name", ["piped.mp3", "a.opus", "a.ogg"])
def test_a_file_that_ends_abruptly_may_be_transcribed_but_not_paired_with_a_transcript(files, tmp_path, caplog, name):
    (tmp_path / "whole").write_bytes((files / name).read_bytes())
    seconds_in(Recording(tmp_path / "whole"))
    assert not caplog.text
    assert 3 < seconds_in(cut(files, name, tmp_path)) < 10
    assert "may have been cut short" in caplog.text
    (tmp_path / name).with_suffix(".txt").write_text("a")
    (tmp_path / "m.csv").write_text(f"audio_filepath,text\nwhole,a\n{name},a")
    for read in (
        partial(speech.read_utterances, tmp_path / "m.csv"),
        partial(speech.make_manifest, tmp_path, tmp_path / "m"),
    ):
        with pytest.raises(ValueError, match=f"{name} ends abruptly.*--allow-damage"):
            read()
        assert read(allow_damage=True)


def test_files_joined_end_to_end_are_read_whole_or_refused(files, tmp_path):
    def joined(*parts):
        (tmp_path / "joined").write_bytes(b"".join(part.read_bytes() for part in parts))
        return Recording(tmp_path / "joined")

    recording = joined(files / "a.mp3", files / "a.mp3")
    assert seconds_in(recording) == pytest.approx(2 * SECONDS, abs=0.3)
    assert samples_of(recording, RATE, 0, None)[23 * RATE :].std() > 0.15
    for parts in ([files / "a.opus", encoded(tmp_path / "b.opus", tones("ab"), RATE, "libopus")], [files / "a.ts"] * 2):
        with pytest.raises(ValueError, match="joined end to end"):
            seconds_in(joined(*parts))


@pytest.mark.parametrize("name", ["a.m4a", "a.opus"])
def test_a_long_file_is_measured_from_its_end(tmp_path, name):
    (whole := tmp_path / "whole").mkdir()
    encoded(whole / name, tones("abcabca" * 100, 8000), 8000, **FORMS[name])
    assert seconds_in(Recording(whole / name)) == pytest.approx(70, abs=0.15)
    if name == "a.m4a":
        with pytest.raises(ValueError, match=r"cut short, at 4\d\.\d of 70"):
            seconds_in(cut(whole, name, tmp_path))


@pytest.mark.parametrize(("suffix", "rate"), [("ogg", 44_100), ("ogg", 16_000), ("mp3", 44_100), ("opus", 16_000)])
def test_a_short_files_length_is_exactly_what_was_written(tmp_path, suffix, rate):
    """A run stores a digest of its sizes, so it would not resume if they moved by one sample."""
    form = {"format": "OGG", "subtype": "OPUS"} if suffix == "opus" else {}
    for count in np.random.default_rng(0).integers(2000, 90_000, 8).tolist():
        soundfile.write(path := tmp_path / f"{count}.{suffix}", SIGNAL[:count], rate, **form)
        assert seconds_in(Recording(path)) == count / rate


def test_tags_are_no_fault_but_sound_past_a_wavs_stated_end_is(files, tmp_path, caplog):
    for name in ("a.mp3", "piped.mp3", "a.wav"):
        (tmp_path / name).write_bytes((files / name).read_bytes() + b"TAG" + b"title".ljust(125, b"\0"))
        assert np.array_equal(*(samples_of(Recording(folder / name), RATE, 0, None) for folder in (files, tmp_path)))
    assert not caplog.text
    (tmp_path / "b.wav").write_bytes((files / "a.wav").read_bytes() * 2)
    with pytest.raises(ValueError, match="header leaves out its last"):
        seconds_in(Recording(tmp_path / "b.wav"))


def test_a_tag_that_is_not_utf_8_is_no_fault(files, tmp_path):
    stored = (files / "a.m4a").read_bytes()
    assert b"Lavf" in stored
    (tmp_path / "a.m4a").write_bytes(stored.replace(b"Lavf", "Café".encode("latin-1")))
    assert np.array_equal(*(samples_of(Recording(folder / "a.m4a"), RATE, 0, None) for folder in (files, tmp_path)))


def test_damage_in_the_middle_is_refused_unless_it_is_allowed(files, tmp_path, caplog):
    stored = bytearray((files / "a.m4a").read_bytes())
    stored[len(stored) // 2 : len(stored) // 2 + 3000] = b"\x55" * 3000
    (tmp_path / "a.m4a").write_bytes(stored)
    with pytest.raises(ValueError, match=r"is damaged: 0\.\d s .* --allow-damage"):
        samples_of(Recording(tmp_path / "a.m4a"), RATE, 0, None)
    assert samples_of(Recording(tmp_path / "a.m4a"), RATE, 9, None).any()
    samples = samples_of(Recording(tmp_path / "a.m4a"), RATE, 0, None, allow_damage=True)
    assert np.allclose(samples[11 * RATE : 12 * RATE], decoded(files / "a.m4a")[0][11 * RATE : 12 * RATE], atol=1e-3)
    assert "parts that cannot be decoded" in caplog.text


def test_sound_that_starts_after_the_picture_keeps_its_time(tmp_path):
    path = encoded(tmp_path / "a.mkv", tones("a" * 20), RATE, "flac", video=True, late=3)
    samples = samples_of(Recording(path), RATE, 0, None)
    assert not samples[: 3 * RATE].any() and np.allclose(samples[3 * RATE :], tones("a" * 20), atol=1e-4)
    assert not samples_of(Recording(path), RATE, 1.5, 1).any()


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", tones("a"), RATE)
    (tmp_path / "list.mp3").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(ValueError, match="cannot be read"):
        seconds_in(Recording(tmp_path / "list.mp3"))


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mka", "flac"), ("a.m4a", "alac")])
def test_a_channel_is_picked_and_an_inverted_one_cancels_nothing(tmp_path, name, codec):
    channels = np.column_stack([tones("a")] * 7 + [tones("b")])
    recording = Recording(encoded(tmp_path / name, channels, RATE, codec, layout="7.1(wide)"))
    assert np.allclose(samples_of(recording, RATE, 0, None, 7), tones("b"), atol=1e-4)
    assert np.allclose(samples_of(recording, RATE, 0, None), channels.mean(1), atol=1e-4)
    with pytest.raises(ValueError, match=r"no channel 8\. It has 8"):
        seconds_in(recording, 8)
    a, b = tones("a"), tones("b")
    for other, mean in ((0 * a, a / 2), (-b, (a - b) / 2), (-a, a), (-0.5 * a, 0.75 * a)):
        recording = Recording(encoded(tmp_path / f"two{name}", np.column_stack([a, other]), RATE, codec))
        assert np.allclose(samples_of(recording, RATE, 0, None), mean, atol=1e-4)


def test_real_speech_survives_inversion_under_noise_and_two_speakers_are_simply_averaged(data, tmp_path):
    voices = [soundfile.read(path, 2 * RATE)[0] for path in sorted((data / "speech/audio").iterdir())]
    rng = np.random.default_rng(0)
    for voice, other in pairwise(voice for voice in voices if len(voice) == 2 * RATE):
        noisy = np.column_stack([voice, -voice]) + rng.normal(0, voice.std(), (len(voice), 2))
        soundfile.write(path := tmp_path / "a.wav", noisy, RATE, "FLOAT")
        assert abs(np.corrcoef(samples_of(Recording(path), RATE, 0, None), voice)[0, 1]) > 0.8
        soundfile.write(path, np.column_stack([voice, other]), RATE, "FLOAT")
        assert np.allclose(samples_of(Recording(path), RATE, 0, None), (voice + other) / 2, atol=1e-6)
