import gzip
import json
import tarfile
from contextlib import nullcontext

import numpy as np
import pytest
import soundfile

from evenbatch.tasks import speech
from evenbatch.tasks.speech._internal import audio_of

from support.synthetic_speech import encoded, letters_in, tarred, tones


def heard(corpus, **options):
    """Each utterance's text, and the letters that its audio spells."""
    return [(one.text, letters_in(audio_of(one, 16_000))) for one in speech.read_utterances(corpus, **options)]


@pytest.fixture
def folder(tmp_path):
    soundfile.write(tmp_path / "one file.wav", tones("abc cba"), 16_000)
    soundfile.write(tmp_path / "two.wav", np.column_stack([tones("aaaa"), tones("bcbc")]), 16_000)
    return tmp_path


def write(folder, **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return folder


def test_a_kaldi_folder_with_and_without_segments(folder, caplog):
    write(folder, wav_scp="r1 one file.wav\n\nr2\ttwo.wav\n", text="r1 all of it\n")
    assert heard(folder) == heard(folder / "wav.scp") == [("all of it", "abc cba")]
    assert "Left out 1 utterances" in caplog.text
    write(folder, segments="u1 r1 0.1 0.3\nu2 r1 0.4 -1\nu3 r2 0 0.2 1\n", text="u1 x\nu2 y z\nu3\n")
    assert heard(folder, channel=0) == [("x", "bc"), ("y z", "cba"), ("", "bc")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"wav_scp": "r1 touch ran |"}, "wav.scp, line 1: .* is a command"),
        ({"wav_scp": "r1 all.ark:17"}, "Kaldi archive"),
        ({"text": "r1 a\nr1 b"}, "text, line 2: the id 'r1' is there twice"),
        ({"text": "r9 a"}, "wav.scp has no 'r9'"),
        ({"segments": "r1 r9 0 1"}, "segments, line 1: wav.scp has no 'r9'"),
        ({"segments": "r1 r1 0.2 0.2"}, "end after it starts"),
        ({"segments": "r1 r1 0 4000"}, "segments, line 1: it ends at 4000 s"),
    ],
)
def test_a_bad_kaldi_folder_is_refused_and_nothing_is_run(folder, monkeypatch, files, message):
    monkeypatch.chdir(write(folder, **{"wav_scp": "r1 two.wav", "text": "r1 a"} | files))
    with pytest.raises(ValueError, match=message):
        speech.read_utterances(folder)
    assert not (folder / "ran").exists()


def cut(name, start, duration, *supervisions, channel=0, kind="file", **recording):
    source = {"type": kind, "channels": [0, 1] if name == "two.wav" else [0], "source": name}
    said = [
        {"id": text, "start": at, "duration": length, "channel": channel, "text": text}
        for text, at, length in supervisions
    ]
    parts = {"supervisions": said, "recording": {"id": name, "sources": [source], **recording}}
    return {"id": "c", "start": start, "duration": duration, "channel": channel, **parts}


def cuts(folder, *records):
    (folder / "cuts.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    return folder / "cuts.jsonl.gz"


def mixed(*tracks):
    return {"id": "m", "tracks": [{"cut": one, "offset": offset} for offset, one in tracks], "type": "MixedCut"}


def test_each_supervision_of_lhotses_cuts_is_an_utterance_once(folder, caplog):
    padding = {"id": "p", "duration": 2, "feat_value": -23}
    path = cuts(
        folder,
        cut("one file.wav", 0.1, 0.4, ("x", 0, 0.2), ("y", 0.3, 0.3), transforms=[{"name": "Resample"}]),
        cut("one file.wav", 0.4, 0.3, ("y", 0, 0.3)),
        cut("one file.wav", 0, 0.1),
        mixed((0, padding), (2, cut("two.wav", 0.1, 0.2, ("z", 0, 0.2), channel=1))),
        cut("two.wav", 0, 0.1, ("both", 0, 0.1), channel=[0, 1]),
    )
    assert heard(path, channel=0) == [("x", "bc"), ("y", "cba"), ("z", "cb"), ("both", "a")]
    assert "1 cuts with no supervision" in caplog.text and "1 supervisions that an earlier" in caplog.text


PLAIN = cut("two.wav", 0, 0.2, ("x", 0, 0.2))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (cut("touch ran", 0, 1, ("x", 0, 1), kind="command"), "type 'command'"),
        (cut("two.wav", 0, 0.2, ("x", 0, 0.2), transforms=[{"name": "Speed"}]), "changed by 'Speed'"),
        (mixed((0, PLAIN), (0.1, PLAIN)), "mixes recordings"),
        (PLAIN | {"recording": None}, "no recording"),
        (PLAIN | {"supervisions": [7]}, "not a whole cut"),
        (PLAIN["recording"], "Join them into cuts"),
    ],
)
def test_a_cut_that_cannot_be_read_exactly_is_refused(folder, record, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        speech.read_utterances(cuts(folder, record))


@pytest.mark.parametrize(
    "files",
    [
        {"metadata_csv": 'file_name,transcription\none file.wav,"Oh, no"\n'},
        {"metadata_csv": "Clips\nSentence;File_Name\nOh, no;one file.wav\n"},
        {"metadata_csv": 'audio_filepath,text\none file.wav,"Oh, no"\n'},
        {"metadata_csv": "one file|Oh, 0|Oh, no\n"},
        {"metadata_jsonl": '{"file_name": "one file.wav", "normalized_text": "Oh, no"}'},
    ],
)
def test_an_audio_folder(folder, files):
    assert heard(write(folder, **files)) == [("Oh, no", "abc cba")]


def test_a_folder_of_splits_is_not_merged(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        write(tmp_path / split, metadata_csv="")
    with pytest.raises(ValueError, match=r"Name those to use: .*test, .*train"):
        speech.read_utterances(tmp_path)


def test_a_tarred_set_is_read_in_place(tmp_path):
    manifest = tarred(folder := tmp_path / "set", [["a", "bc"], ["cab"]])
    before, expected = sorted(folder.rglob("*")), [(text, text) for text in ("a", "bc", "cab")]
    assert (
        heard(manifest) == heard(folder) == heard(folder / "sharded_manifests/manifest__OP_0..1_CL_.json") == expected
    )
    assert sorted(folder.rglob("*")) == before

    with tarfile.open(folder / "audio_2.tar", "w") as archive:
        archive.add(encoded(tmp_path / "x.mp3", tones("a" * 60 + "bc" * 5), 16_000, "libmp3lame"), "x.mp3")
    line = {"audio_filepath": "x-sub1.wav", "offset": 6.1, "duration": 0.2, "text": "late"}
    manifest.write_text(json.dumps(line) + "\n" + json.dumps(line | {"audio_filepath": "gone.wav", "_skipme": 1}))
    assert heard(manifest) == [("late", "cb")]
    manifest.write_text(json.dumps(line | {"audio_filepath": "gone.wav", "shard_id": 2}))
    with pytest.raises(ValueError, match=r"line 1: .*no tar file holds gone\.wav"):
        heard(manifest)
    for spoil in (lambda stored: stored[:1000], gzip.compress):
        (folder / "audio_2.tar").write_bytes(spoil((folder / "audio_2.tar").read_bytes()))
        with pytest.raises(ValueError, match=r"audio_2\.tar is not a whole, plain tar file"):
            heard(manifest)


def test_members_with_one_name_in_two_folders_are_told_apart(tmp_path):
    with tarfile.open(tmp_path / "audio_0.tar", "w") as archive:
        for text in "ab":
            archive.add(encoded(tmp_path / "loose.wav", tones(text), 16_000, "pcm_s16le"), f"./{text}/x.wav")
    line = {"audio_filepath": "a/x.wav", "text": "", "shard_id": 0}
    assert heard(write(tmp_path, m_json=json.dumps(line)) / "m.json") == [("", "a")]
    with pytest.raises(ValueError, match=r"x\.wav may be"):
        heard(write(tmp_path, m_json=json.dumps(line | {"audio_filepath": "x.wav"})) / "m.json")


def test_a_manifest_lists_every_format_and_counts_the_rest(tmp_path, caplog):
    encoded(tmp_path / "a.m4a", tones("a" * 10), 16_000, "aac")
    encoded(tmp_path / "b.odd", tones("a" * 10), 16_000, "flac", "flac")
    write(tmp_path, a_txt="x", b_txt="y", orphan_txt="z", a_json="{}", notes_pdf="%PDF")
    found = speech.make_manifest(tmp_path, tmp_path / "m.jsonl")
    assert (found.utterances, found.without_audio, found.other_files) == (2, 1, 2)
    assert "orphan.txt" in caplog.text and ".pdf (1)" in caplog.text
    with pytest.raises(ValueError, match=r"orphan\.mp3 cannot be read"):
        speech.make_manifest(write(tmp_path, orphan_mp3="not audio"), tmp_path / "m.jsonl")


def test_common_voices_held_out_clips_stay_out_of_a_manifest_for_training(folder):
    def texts(**options):
        speech.make_manifest(folder, folder / "m.json", **options)
        return [utterance.text for utterance in speech.read_utterances(folder / "m.json")]

    header, train, test = "path\tsentence\n", "one file.wav\tx\n", "two.wav\ty\n"
    write(folder, validated_tsv=header + train + test)
    assert texts() == ["x", "y"]
    write(folder, train_tsv=header + train, test_tsv=header + test, two_txt="y")
    with pytest.raises(ValueError, match=r"--tsv train\.tsv"):
        texts()
    assert texts(tsv="train.tsv") == texts(tsv="validated.tsv") == ["x"]
    assert texts(tsv="test.tsv") == ["y"]


@pytest.mark.parametrize(
    ("names", "refused"),
    [(["train-clean-100", "dev-clean"], True), (["train-a", "train-b"], False), (["trains", "testimony"], False)],
)
def test_folders_of_training_and_held_out_speech_are_not_merged(tmp_path, names, refused):
    for name in names:
        (tmp_path / name).mkdir()
        soundfile.write(write(tmp_path / name, a_txt="a") / "a.wav", tones("a"), 16_000)
    with pytest.raises(ValueError, match="manifest of each") if refused else nullcontext():
        assert speech.make_manifest(tmp_path, tmp_path / "m.json").utterances == 2
    assert (tmp_path / "m.json").exists() != refused


def test_a_recording_in_two_formats_is_listed_once(folder):
    encoded(write(folder, two_txt="x") / "two.mp3", tones("aaaa"), 16_000, "libmp3lame")
    speech.make_manifest(folder, folder / "m.json")
    assert [utterance.path.name for utterance in speech.read_utterances(folder / "m.json")] == ["two.wav"]
    encoded(folder / "two.mp3", tones("a" * 30), 16_000, "libmp3lame")
    with pytest.raises(ValueError, match="share a transcript"):
        speech.make_manifest(folder, folder / "m.json")


def test_a_manifest_replaces_only_its_own_earlier_self(folder):
    write(folder, two_txt="x", metadata_csv="file_name,text\ntwo.wav,x\n")
    for name in ("two.txt", "two.wav", "metadata.csv"):
        with pytest.raises(ValueError, match="is an input"):
            speech.make_manifest(folder, folder / name, overwrite=True)
    speech.make_manifest(folder, out := folder / "m.json")
    out.chmod(0o600)
    speech.make_manifest(folder, out)
    assert out.stat().st_mode & 0o777 == 0o600
    out.write_text(out.read_text().replace('"x"', '"corrected"'))
    with pytest.raises(ValueError, match="--overwrite"):
        speech.make_manifest(folder, out)
    assert speech.make_manifest(folder, out, overwrite=True).utterances == 1
