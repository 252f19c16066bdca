import json
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import transformers

from evenbatch.tasks import speech
from evenbatch.tasks.speech._internal import StoredRunTask
from evenbatch.training import Settings, fit

from support.synthetic_speech import encoded, headless, manifest_of, parakeet, tones


@pytest.mark.usefixtures("device")
def test_from_a_folder_to_transcripts_of_speech_that_it_has_not_heard(cli):
    Path("audio").mkdir()
    rng = np.random.default_rng(0)
    for number in range(40):
        text = " ".join("".join(rng.permutation(list("abc"))[: rng.integers(1, 4)]) for _ in range(1 + number % 5))
        soundfile.write(f"audio/{number}.flac", tones(text * (9 if number == 4 else 1)), 16_000)
        Path(f"audio/{number}.txt").write_text(text.upper())
    assert cli("speech", "manifest", "audio", "--out", "m.json", "--json").result["utterances"] == 40
    model = headless(Path("model"), apply_spec_augment=False, feat_extract_norm="layer")
    assert "Fine-tune it first" in cli("speech", "evaluate", "m.json", "--model", model).status

    flags = ["--budget", 4, "--steps", 200, "--lr", 0.004, "--json"]
    command = ["speech", "train", "m.json", "--model", model, "--out", "run", *flags]
    assert "--max-duration 4 to leave them out" in cli(*command).status and not Path("run").exists()
    trained = cli(*command, "--max-duration", 4)
    assert (trained.result["steps"], trained.result["left_out"]["utterances"]) == (200, 1)
    assert "longer than 4 s" in trained.err
    assert cli("speech", "evaluate", "m.json", "--model", "run", "--json").result["utterances"] == 40

    texts = {"z.wav": "cab b ca bac", "a.wav": "ba c"}
    for name, text in texts.items():
        soundfile.write(name, tones(text, 44_100), 44_100)
    heard = cli("speech", "transcribe", *texts, "--model", "run", "--json").result["transcripts"]
    assert list(heard.items()) == list(texts.items())
    plain = transformers.pipeline("automatic-speech-recognition", "run")
    assert plain(tones("ba c").astype(np.float32))["text"] == "ba c"
    assert "no file missing.wav" in cli("speech", "transcribe", "missing.wav", "--model", "run").status

    Path("talks/day 1").mkdir(parents=True)
    encoded(Path("talks/day 1/talk.mkv"), np.column_stack([tones("ba c"), tones("cab ")]), 16_000, "flac")
    Path("talks/broken.mp3").write_text("not audio")
    flags = ["--model", "run", "--timestamps", "--channel", 0, "--subtitles", "out"]
    partly = cli("speech", "transcribe", "talks", *flags, "--json")
    assert "1 of 2 files were not transcribed" in partly.status and "broken.mp3 cannot be read" in partly.status
    ba, c = json.loads(partly.out)["words"]["talks/day 1/talk.mkv"]
    assert (ba["word"], c["word"]) == ("ba", "c") and 0.5 < c["confidence"] <= 1
    assert [ba["start"], ba["end"], c["start"], c["end"]] == pytest.approx([0.05, 0.15, 0.35, 0.35], abs=0.08)
    assert cli("speech", "transcribe", "talks/day 1", *flags, "--subtitle-format", "vtt").out.endswith("\tc\n")
    for name in ("out/day 1/talk.srt", "out/talk.vtt"):
        with av.open(name) as container:
            assert [(cue.pts / 1000, bytes(cue)) for cue in container.demux() if cue.size] == [(ba["start"], b"ba c")]

    Path("metadata.csv").write_text('file_name,text\na.wav,"Ba, c"\nz.wav,cab a ca\n')
    rates = cli("speech", "evaluate", ".", "--model", "run", "--predictions", "p.jsonl", "--json").result
    rows = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    assert [(row["reference"], row["transcript"], row["errors"], row["insertions"]) for row in rows] == [
        ("ba c", "ba c", 0, 0),
        ("cab a ca", "cab b ca bac", 2, 1),
    ]
    assert rates["wer"] == 100 * 2 / 5
    for name in ("metadata.csv", "a.wav", "run/config.json"):
        refused = cli("speech", "evaluate", ".", "--model", "run", "--predictions", name, "--overwrite")
        assert "an input is never overwritten" in refused.status

    command = ["speech", "transcribe", "a.wav", "--model", "run", "--subtitles", "."]
    assert cli(*command).status == cli(*command).status == 0
    Path("a.srt").write_text("corrected")
    assert "--overwrite" in cli(*command).status and Path("a.srt").read_text() == "corrected"
    assert cli(*command, "--overwrite").status == 0 and "ba c" in Path("a.srt").read_text()


def test_a_run_that_was_stored_with_what_is_now_refused_is_still_the_same_run(cli):
    manifest_of(Path(), ["abc cab", "ab ab", "cab cab", "abc " * 20])
    Path("m.csv").write_text("audio_filepath,text\n0.wav,abc 2\n1.wav,\n2.wav,1999\n3.wav,abc")
    utterances = speech.read_utterances("m.csv")[:2]
    task = StoredRunTask(utterances, *speech.load(parakeet(Path("model"))), empty="silence")
    stored = {name: task.identity()[name] for name in ("data", "model")}
    task.identity = lambda: stored
    fit(task, Settings(out="run", budget=4, lr=5e-5))
    command = ["speech", "train", "m.csv", "--model", "model", "--budget", 4, "--out"]
    assert cli(*command, "run").status == 0 != cli(*command, "new").status


@pytest.mark.long
def test_a_run_that_was_stored_with_its_tags_spelt_out_keeps_its_vocabulary(cli):
    manifest_of(Path(), ["abc cab " * 3])
    Path("m.csv").write_text("audio_filepath,text\n0.wav,ab [hm] ca 3.5 ba\n")
    loaded = speech.load(headless(Path("model"), apply_spec_augment=False), texts=["ab hm ca 35 ba"])
    task = StoredRunTask(speech.read_utterances("m.csv"), *loaded)
    stored = {name: task.identity()[name] for name in ("data", "model")}
    task.identity = lambda: stored
    fit(task, Settings(out="run", budget=4, lr=5e-5))
    assert cli("speech", "train", "m.csv", "--model", "model", "--budget", 4, "--out", "run", "--epochs", 2).status == 0
    assert speech.load("run")[2].get_vocab() == loaded[2].get_vocab()


def test_another_alphabet_is_refused_until_the_vocabulary_is_changed(cli):
    soundfile.write("a.wav", tones("abc cba acb bb"), 16_000)
    Path("wav.scp").write_text("1 a.wav\n")
    Path("text").write_text("1 Привет, мир\n", encoding="utf-8")
    command = [
        "speech",
        "train",
        ".",
        "--model",
        parakeet(Path("model")),
        "--out",
        "run",
        "--steps",
        120,
        "--lr",
        0.005,
    ]
    assert "--vocabulary extend" in cli(*command).status
    assert cli(*command, "--vocabulary", "extend").status == 0
    assert cli("speech", "evaluate", ".", "--model", "run", "--json").result["cer"] == 0


@pytest.mark.usefixtures("device")
def test_weights_blend_corpora_by_their_seconds(cli):
    for folder, texts in {"short": ["ab", "c", "ba", "abc " * 30], "long": ["ab ca bc", "cab b a"]}.items():
        Path(folder).mkdir()
        for number, text in enumerate(texts):
            soundfile.write(f"{folder}/{number}.flac", tones(text), 16_000)
            Path(f"{folder}/{number}.txt").write_text(text)
        cli("speech", "manifest", folder, "--out", f"{folder}.json")
    flags = ["--model", headless(Path("model"), apply_spec_augment=False), "--out", "run", "--budget", 4, "--json"]
    flags += ["--max-duration", 4]
    result = cli("speech", "train", "short.json", "long.json", "--weights", "1,3", "--steps", 12, *flags).result
    short, long = result["sources"]["short.json"], result["sources"]["long.json"]
    assert long["share"] == pytest.approx(0.75, abs=0.04) and min(short["loss"], long["loss"]) > 0
    assert round(3 * short["passes"] + 2 * long["passes"]) == result["samples"]  # the longest is left out


def test_a_corpus_with_no_texts_is_labelled_and_then_trained_on_with_speeds_and_noise(cli):
    Path("calls").mkdir()
    soundfile.write("calls/a.wav", tones("abc cab ba" * 4), 16_000)
    Path("calls/wav.scp").write_text("a a.wav")
    Path("calls/segments").write_text("u1 a 0 1\nu2 a 1 4")
    model = ["--model", parakeet(Path("model"))]
    printed = cli("speech", "transcribe", "calls/wav.scp", *model, "--json").result["transcripts"]
    assert list(printed) == ["calls/a.wav#t=0.000,1.000", "calls/a.wav#t=1.000,4.000"]
    assert cli("speech", "transcribe", "calls", *model).out.startswith("calls/a.wav\t")
    assert cli("speech", "transcribe", "calls", *model, "--out", "m.json", "--json").result["utterances"] == 2
    assert [utterance.text for utterance in speech.read_utterances("m.json")] == list(printed.values())
    assert "is an input" in cli("speech", "transcribe", "m.json", *model, "--out", "m.json").status
    assert "Name the recordings" in cli("speech", "transcribe", "m.json", *model, "--subtitles", "out").status

    train = ["speech", "train", "m.json", *model, "--out", "run", "--speeds", "0.75,1", "--skip-unusable", "--json"]
    assert "Pass --budget 4 to train on them, or --max-duration 2.249 " in cli(*train, "--budget", 3).status
    assert "Pass that too" in cli(*train, "--snr", 5).status
    assert "in --validation too" in cli(*train, "--noise", "calls/a.wav", "--validation", "m.json").status
    assert cli(*train, "--budget", 4, "--noise", "white", "--snr", 5).result["samples"] == 4


def test_what_is_no_corpus_is_sent_to_the_command_that_makes_one(cli):
    Path("test.tsv").write_text("client_id\tpath\tsentence\n1\ta.mp3\tHello")
    assert "speech manifest . --tsv test.tsv" in cli("speech", "evaluate", "test.tsv", "--model", "none").status
    assert "is a recording" in cli("speech", "evaluate", "a.wav", "--model", "none").status
