import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile
import torch

from evenbatch.tasks import speech
from evenbatch.tasks.speech._internal import audio_of

from support.synthetic_speech import letters_in, manifest_of, parakeet, tarred, tones


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return speech.load(parakeet(tmp_path_factory.mktemp("model")))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    soundfile.write("call.wav", np.column_stack([tones("abcabc cab"), tones("ccbbaa bca")]), 16_000)


def test_every_layout_gives_a_manifest_of_the_same_audio_with_its_transcript(loaded):
    Path("m.json").write_text(
        '{"audio_filepath": "call.wav", "start": 0.2, "end": 0.8, "channel": "B", "speakerID": 7}\n'
        '{"audio_filepath": "call.wav", "offset": 0.7, "channel": 0, "text": "old"}'
    )
    Path("kaldi").mkdir()
    Path("kaldi/wav.scp").write_text("call call.wav")
    Path("kaldi/segments").write_text("u1 call 0 0.4 0\nu2 call 0.4 -1 1")
    soundfile.write("plain.flac", tones("bacca"), 16_000)
    audio = [{"bytes": Path("plain.flac").read_bytes(), "path": "x.flac"}]
    pyarrow.parquet.write_table(pa.table({"audio": audio, "day": pa.array([0], pa.date32())}), "hub.parquet")
    paths = ["m.json", "kaldi", "hub.parquet", tarred(Path("tars"), [["ab", "cab"]]), "plain.flac"]
    Path("out").mkdir()
    transcripts = speech.pseudo_label(paths, "out/labels.json", *loaded, timestamps=True)

    utterances = speech.read_utterances("out/labels.json")
    samples = [audio_of(utterance, 16_000) for utterance in utterances]
    assert list(map(letters_in, samples)) == ["bbaa b", "cab", "abca", "aa bca", "bacca", "ab", "cab", "bacca"]
    alone = [speech.transcribe([(part, 16_000)], *loaded)[0] for part in samples]
    assert [u.text for u in utterances] == [transcript.text for transcript in transcripts] == alone and any(alone)
    lines = [json.loads(line) for line in Path("out/labels.json").read_text().splitlines()]
    kept = lines[0]["speakerID"], lines[1]["original_text"], lines[3]["id"], lines[4]["day"]
    assert kept == (7, "old", "u2", "1970-01-01")
    assert all(line["text"].split() == [word["word"] for word in line["words"]] for line in lines)

    for name in ("m.json", "call.wav", "kaldi/segments", "hub.parquet", "plain.flac"):
        with pytest.raises(ValueError, match="is an input"):
            speech.pseudo_label(paths, name, *loaded, overwrite=True)


def test_audio_that_fails_late_is_left_out_and_named(loaded):
    soundfile.write("bad.wav", np.full(800, np.nan), 16_000, "FLOAT")
    with pytest.raises(ValueError, match=r"1 of 2 files were not transcribed.\nbad.wav"):
        speech.pseudo_label(["bad.wav", "call.wav"], "out.json", *loaded)
    assert json.loads(Path("out.json").read_text())["audio_filepath"] == "call.wav"


def test_every_missing_or_unreadable_file_is_named_once_and_at_once():
    manifest = manifest_of(Path(), ["a"] * 30)
    for number in range(1, 29):
        Path(f"{number}.wav").unlink()
    Path("29.wav").write_text("not audio")
    more = ['{"audio_filepath": "1.wav", "text": "a"}', '{"audio_filepath": "0.wav", "text_filepath": "gone.txt"}']
    Path("more.json").write_text("\n".join(more))
    with pytest.raises(ValueError) as refusal:
        speech.read_utterances([manifest, "more.json"])
    *lines, summary = str(refusal.value).splitlines()
    assert all(
        f"line {number + 1}: " in lines[number - 1] and f"{number}.wav" in lines[number - 1] for number in range(1, 30)
    )
    assert "gone.txt" in lines[29] and "30 in all" in summary


def test_an_array_in_any_form_is_transcribed_as_its_file_is(loaded):
    stereo = np.column_stack([tones("abc cab" * 60, 8000), tones("cba bac" * 60, 8000)])  # in several windows
    soundfile.write("long.wav", stereo, 8000)
    floats, integers = soundfile.read("long.wav"), soundfile.read("long.wav", dtype="int16")
    forms = [floats, integers, (torch.tensor(floats[0].T), 8000), {"array": floats[0], "sampling_rate": 8000}]
    expected, *transcripts = speech.transcribe_words(["long.wav", *forms], *loaded)
    assert transcripts == [expected] * 4 and expected.text
    by_file, by_array = speech.transcribe(["call.wav", soundfile.read("call.wav")], *loaded, channel=1)
    assert by_file == by_array
    assert len(speech.transcribe([(np.zeros(0), 16_000)], *loaded)) == 1


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (np.zeros(800), "Pass a list"),
        ([np.zeros(800)], "no sample rate"),
        ([(16_000, np.zeros(800))], "no sample rate"),
        ([(np.zeros(800), 16)], "in Hz"),
        ([(np.zeros(800, np.int64), 16_000)], "int16"),
        ([(np.zeros((100, 800)), 16_000)], "one recording"),
        ([(np.full(800, np.nan), 16_000)], "not finite"),
    ],
)
def test_an_array_that_is_not_plainly_a_recording_is_refused(loaded, audio, message):
    with pytest.raises((TypeError, ValueError), match=message):
        speech.transcribe(audio, *loaded)


def test_a_second_round_keeps_the_first_text_and_rows_that_have_moved_are_refused(loaded):
    audio = [
        {"bytes": path.read_bytes(), "path": None}
        for path in [Path("call.wav"), manifest_of(Path(), ["ab"]).with_name("0.wav")]
    ]
    rows = pa.table({"audio": audio, "text": ["human", "too"], "snr": [np.nan, 1]})
    pyarrow.parquet.write_table(rows, "a.parquet")
    speech.pseudo_label("a.parquet", "first.json", *loaded)
    speech.pseudo_label("first.json", "second.json", *loaded)
    lines = [json.loads(line) for line in Path("second.json").read_text().splitlines()]
    assert [(line["original_text"], line.get("snr")) for line in lines] == [("human", None), ("too", 1)]
    pyarrow.parquet.write_table(rows.take([1, 0]), "a.parquet")
    with pytest.raises(ValueError, match="make the manifest again"):
        speech.read_utterances("first.json")
