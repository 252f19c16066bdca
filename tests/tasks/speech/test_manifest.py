import gzip
import json

import numpy as np
import pytest
import soundfile

from evenbatch.tasks import speech
from evenbatch.tasks.speech._internal import audio_of

from support.columnar import parquet
from support.synthetic_speech import tones


def write(path, seconds=1.0, rate=16_000, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(tones("a" * round(seconds * 10), rate)[:, None], channels), rate)


def read(folder, *records):
    (folder / "m.json").write_text("\n".join(map(json.dumps, records)))
    return speech.read_utterances(folder / "m.json")


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"), [("wav", 8000, 1), ("flac", 48_000, 6), ("ogg", 22_050, 2), ("mp3", 44_100, 2)]
)
def test_any_format_rate_and_channels_give_one_channel_at_the_rate(tmp_path, suffix, rate, channels):
    write(tmp_path / f"a.{suffix}", 2, rate, channels)
    (utterance,) = read(tmp_path, {"audio_filepath": f"a.{suffix}", "text": "", "offset": 0.5, "duration": 1})
    samples = audio_of(utterance, 16_000)
    assert (samples.shape, samples.dtype) == ((16_000,), np.float32)
    assert np.abs(np.fft.rfft(samples)).argmax() == 1000
    assert samples.std() == pytest.approx(0.3 / 2**0.5, rel=0.1)


def test_offsets_and_durations_cut_exactly_and_a_rounded_duration_cuts_nothing(tmp_path):
    soundfile.write(tmp_path / "a.wav", ramp := np.arange(16_050, dtype=np.float32) / 1e5, 16_000, "FLOAT")
    times = [
        {},
        {"duration": 1.0},
        {"Duration": None, "offset": 0.25},
        {"duration": "0.5", "offset": 0.25},
        {"duration": 1.1},
    ]
    found = read(tmp_path, *({"audio_filepath": "a.wav", "text": "a"} | time for time in times))
    for utterance, expected in zip(found, [ramp, ramp, ramp[4000:], ramp[4000:12_000], ramp], strict=True):
        assert np.array_equal(audio_of(utterance, 16_000), expected)
        assert utterance.duration == pytest.approx(len(expected) / 16_000, abs=0.01)


def test_several_manifests_as_people_save_them(tmp_path, monkeypatch):
    write(tmp_path / "lists/a.wav")
    write(tmp_path / "b.wav")
    (tmp_path / "b.txt").write_text("from a\r\nfile\r\n", encoding="utf-8-sig")
    monkeypatch.chdir(tmp_path)
    line = '{"audio_filepath": "a.wav", "text": "né"}\r\n\r\n'
    (tmp_path / "lists/one.json.gz").write_bytes(gzip.compress(line.encode("utf-8-sig")))
    (tmp_path / "lists/two.json").write_text('[{"audio_filepath": "b.wav", "text_filepath": "b.txt"}]')
    found = speech.read_utterances(["lists/one.json.gz", "lists/two.json"])
    assert [(one.path.as_posix(), one.text) for one in found] == [("lists/a.wav", "né"), ("b.wav", "from a file")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"audio_filepath": "missing.wav"}, "no file .*missing.wav"),
        ({"audio_filepath": "m.json"}, "m.json cannot be read"),
        ({"audio_filepath": "cut.flac"}, "cut.flac cannot be read"),
        ({"audio_filepath": None}, '"audio_filepath" is None'),
        ({"text": None}, "there is no transcript"),
        ({"duration": -1}, '"duration" is -1'),
        ({"duration": float("nan")}, '"duration" is nan'),
        ({"duration": 1000}, "ends at 1000 s.*lasts 1 s"),
        ({"offset": 1}, "lasts 1 s"),
    ],
)
def test_a_bad_utterance_is_named_by_its_line(tmp_path, change, message):
    write(tmp_path / "a.wav")
    write(cut := tmp_path / "cut.flac", 3)
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    good = {"audio_filepath": "a.wav", "text": "a"}
    with pytest.raises(ValueError, match=f"m.json, line 2: .*{message}"):
        read(tmp_path, good, good | change)


def test_csv_and_parquet_give_the_utterances_of_json_lines(tmp_path):
    write(tmp_path / "a.wav")
    record = {"audio_filepath": "a.wav", "text": "Oh, no", "offset": 0.25, "duration": 0.5}
    (tmp_path / "m.csv").write_text(",".join(record) + '\na.wav,"Oh, no",0.25,0.5')
    (tmp_path / "m.parquet").write_bytes(parquet([record]))
    found = speech.read_utterances([tmp_path / "m.csv", tmp_path / "m.parquet"])
    assert [(one.path.name, one.text, one.offset, one.duration) for one in found] == [
        ("a.wav", "Oh, no", 0.25, 0.5)
    ] * 2


def test_a_folder_of_all_three_layouts(tmp_path, caplog):
    for name in ("own/a.1.WAV", "own/alone.wav", "libri/1/1-0.flac", "cv/clips/good.mp3", "cv/clips/bad.mp3"):
        write(tmp_path / name)
    (tmp_path / "own/._a.1.WAV").write_text("not audio")
    (tmp_path / "own/a.1.txt").write_text("beside\n")
    (tmp_path / "own/loop").symlink_to(tmp_path)
    (tmp_path / "libri/1/1.trans.txt").write_text("1-0 IN A LIST\r\n\r\n1-1 NO AUDIO\r\n", encoding="utf-8-sig")
    (tmp_path / "cv/validated.tsv").write_text('client_id\tPath\tSentence\nx\tgood.mp3\t"Oh, a row\n')
    (tmp_path / "cv/invalidated.tsv").write_text("path\tsentence\nbad.mp3\tmisread\n")
    (tmp_path / "cv/clip_durations.tsv").write_text("clip\tduration[ms]\ngood.mp3\t1000\n")
    found = speech.make_manifest(tmp_path, tmp_path / "own/m.json.gz")
    assert (found.utterances, found.without_transcript, found.without_audio) == (3, 2, 1)
    assert "Left out 2 of 5 utterances (0.000556 hours) with no transcript" in caplog.text
    texts = {one.path.name: (one.text, one.duration) for one in speech.read_utterances(tmp_path / "own/m.json.gz")}
    assert texts == {"a.1.WAV": ("beside", 1), "1-0.flac": ("IN A LIST", 1), "good.mp3": ('"Oh, a row', 1)}
    speech.make_manifest(tmp_path / "cv", tmp_path / "m.json", tsv="invalidated.tsv")
    assert json.loads((tmp_path / "m.json").read_text())["audio_filepath"] == "cv/clips/bad.mp3"


@pytest.mark.parametrize(
    "table",
    [
        "Clips\n\npath;sentence\n;\na.wav;Oh, no\n",
        'path,sentence\na.wav,"Oh, no"',
        '"path"\t"sentence"\n"a.wav"\t"Oh, no"',
    ],
)
def test_a_table_that_a_spreadsheet_saved(tmp_path, table):
    write(tmp_path / "a.wav")
    (tmp_path / "train.tsv").write_text(table)
    speech.make_manifest(tmp_path, tmp_path / "m.json")
    assert [one.text for one in speech.read_utterances(tmp_path / "m.json")] == ["Oh, no"]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('"Say ""no"" twice"', 'Say "no" twice'),
        ('"""No."""', '"No."'),
        ('"No."', '"No."'),
        ('"A" or "B"', '"A" or "B"'),
    ],
)
def test_quotation_marks_are_the_sentences_own_unless_a_spreadsheet_doubled_them(tmp_path, cell, text):
    write(tmp_path / "a.wav")
    (tmp_path / "train.tsv").write_text(f"path\tsentence\na.wav\t{cell}\n")
    speech.make_manifest(tmp_path, tmp_path / "m.json")
    assert [one.text for one in speech.read_utterances(tmp_path / "m.json")] == [text]


def test_a_tables_empty_cells_and_flags_mean_what_they_do_in_json(tmp_path, caplog):
    write(tmp_path / "a.wav")
    (tmp_path / "a.txt").write_text("from a file")
    rows = ["one,,,,False", "two,,0.5, ,0", ",a.txt,,0.5,", "marked,,,,TRUE", "explained,,,,too noisy", ",,,,"]
    header = "audio_filepath,text,text_filepath,offset,duration,_skipme\n"
    (tmp_path / "m.csv").write_text(header + "".join(f"a.wav,{row}\n" for row in rows))
    found = [(one.text, one.offset, one.duration) for one in speech.read_utterances(tmp_path / "m.csv")]
    assert found == [("one", 0, 1), ("two", 0.5, 0.5), ("from a file", 0, 0.5), ("", 0, 1)]
    assert "Left out 2 lines that are marked" in caplog.text


def test_a_folder_with_no_transcripts_writes_nothing(tmp_path):
    write(tmp_path / "a.wav")
    with pytest.raises(ValueError, match="1 audio files, and none with a transcript"):
        speech.make_manifest(tmp_path, tmp_path / "m.json")
    assert not (tmp_path / "m.json").exists()
