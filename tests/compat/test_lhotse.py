"""Against the real Lhotse: its cuts are read as it reads them, and its datasets take our batches."""

import re
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile

from evenbatch.tasks import speech
from evenbatch.tasks.speech._internal import audio_of

from support.synthetic_speech import letters_in, tones

TEXTS = ["a", "abc cab", "b a c b a c", "ca", "abcabcabc ba cb", "bb", "cab"]


@pytest.fixture
def cuts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("call.wav", np.column_stack([tones("".join(TEXTS)), tones("".join(TEXTS)[::-1])]), 16_000)
    starts = np.cumsum([0, *map(len, TEXTS)]) / 10
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(f"s{at}", "call", starts[at], len(text) / 10, 0, text, speaker="A")
        for at, text in enumerate(TEXTS)
    )
    recordings = lhotse.RecordingSet.from_recordings([lhotse.Recording.from_file("call.wav")])
    whole = lhotse.CutSet.from_manifests(recordings, supervisions)
    trimmed = whole.trim_to_supervisions(keep_overlapping=False).to_eager()
    trimmed.to_file("cuts.jsonl.gz")
    return trimmed


def test_cuts_have_lhotses_audio_with_or_without_supervisions_and_padding(cuts):
    cuts.pad(duration=2).to_file("padded.jsonl")
    cuts.drop_supervisions().to_file("bare.jsonl")
    for name in ("cuts.jsonl.gz", "padded.jsonl", "bare.jsonl"):
        utterances = speech.read_utterances(name, need_texts=name != "bare.jsonl")
        assert [utterance.text for utterance in utterances] == ([""] * 7 if name == "bare.jsonl" else TEXTS)
        for utterance, cut in zip(utterances, cuts, strict=True):
            assert np.array_equal(audio_of(utterance, 16_000), cut.load_audio()[0])


def test_the_manuals_loader_serves_each_cut_once_within_the_budget(cuts):
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")
    (example,) = [block for block in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if "lhotse" in block]
    exec(example.replace("budget=600", "budget=2"), names := {})
    served = []
    for batch in names["loader"]:
        supervisions = batch["supervisions"]
        assert batch["inputs"].numel() <= 2 * 16_000
        for row, count, text in zip(batch["inputs"], supervisions["num_samples"], supervisions["text"], strict=True):
            assert letters_in(row[:count].numpy()) == text
            served.append(text)
    assert sorted(served) == sorted(TEXTS) and len(names["loader"]) < len(TEXTS)
