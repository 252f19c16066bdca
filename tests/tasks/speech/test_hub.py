import io
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import soundfile

from evenbatch.tasks import speech
from evenbatch.tasks.speech._internal import audio_key, audio_of

from support.launch import python
from support.synthetic_speech import encoded, letters_in, tones

TEXTS = ["abc", "cab ba", "b", "ca ac", "bb"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def flac(text):
    soundfile.write(file := io.BytesIO(), tones(text), 16_000, format="FLAC")
    return file.getvalue()


def table(texts=TEXTS, **columns):
    audio = [{"bytes": flac(text), "path": f"clips/{at}.flac" if at else None} for at, text in enumerate(texts)]
    return pa.table({"audio": audio, "sentence": texts, **columns})


def heard(corpus):
    utterances = speech.read_utterances(corpus)
    assert [letters_in(audio_of(utterance, 16_000)) for utterance in utterances] == [u.text for u in utterances]
    return [utterance.text for utterance in utterances]


def copies():
    return list(Path(".cache").rglob("*.arrow"))


def test_what_datasets_saves_is_read_in_place_and_its_parquet_through_one_copy():
    import datasets

    dataset = datasets.Dataset(table()).cast_column("audio", datasets.Audio(decode=False))
    dataset.save_to_disk("saved", num_shards=2)
    assert heard("saved") == TEXTS and not copies()
    Path("repo/data").mkdir(parents=True)
    Path("repo/README.md").write_text("A corpus.")
    for shard in range(2):
        dataset.shard(2, shard).to_parquet(f"repo/data/train-0000{shard}-of-00002.parquet")
    assert heard("repo") == heard("repo/data/train-{00000..00001}-of-00002.parquet") == TEXTS and len(copies()) == 2
    keys = [list(map(audio_key, speech.read_utterances(corpus))) for corpus in ("saved", "repo")]
    assert keys[0] == keys[1] and len(set(keys[0])) == 5

    dataset.to_parquet("repo/data/test-00000-of-00001.parquet")
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk("splits")
    for corpus in ("repo", "splits"):
        with pytest.raises(ValueError, match="both training and held-out"):
            speech.read_utterances(corpus)
    assert heard("splits/test") == TEXTS


@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()])
def test_any_arrow_file_gives_each_row_its_own_audio(compression, kind):
    rows = table(speaker=pa.array(list("ababa")).dictionary_encode(), picture=[b"x"] * 5)
    rows = rows.set_column(0, "audio", rows["audio"].cast(pa.struct({"bytes": kind, "path": pa.string()})))
    pyarrow.feather.write_feather(rows, "a.arrow", compression, chunksize=2)
    assert heard("a.arrow") == TEXTS


def test_a_changed_file_replaces_its_copy_and_a_row_may_hold_any_codec_or_only_a_path():
    pyarrow.parquet.write_table(table(), "a.parquet", row_group_size=2)
    assert heard("a.parquet") == TEXTS
    soundfile.write("loose.wav", tones("cc"), 16_000)
    video = encoded(Path("v.mkv"), tones("ba"), 16_000, "flac").read_bytes()
    audio = [{"bytes": None, "path": "loose.wav"}, {"bytes": video, "path": "v.mkv"}]
    pyarrow.parquet.write_table(pa.table({"clip": audio, "text": ["cc", "ba"]}), "a.parquet")
    assert heard("a.parquet") == ["cc", "ba"] and len(copies()) == 1


def test_every_bad_row_is_named_by_the_users_file_and_a_table_that_is_not_plain_is_refused():
    audio = [{"bytes": b"not audio", "path": "x.wav"}, {"bytes": flac("a"), "path": ""}, {"bytes": None, "path": "y"}]
    pyarrow.parquet.write_table(pa.table({"audio": [*audio, None], "text": list("aaaa")}), "a.parquet")
    with pytest.raises(
        ValueError,
        match=r"(?s)a.parquet, row 1: a.parquet/1-\w+/x.wav cannot.*row 3: there.*row 4: .audio. is empty.*3 in all",
    ):
        speech.read_utterances("a.parquet")
    for columns, remedy in [
        ({"audio": [{"array": [0.0], "sampling_rate": 8000}]}, "cast_column"),
        ({"clean": audio, "noisy": audio}, 'Rename the column to read to "audio"'),
        ({"audio": audio[1:2] * 2, "text": ["a", "a"], "split": ["train", "test"]}, "Save each split"),
    ]:
        pyarrow.parquet.write_table(pa.table(columns), "b.parquet")
        with pytest.raises(ValueError, match=remedy):
            speech.read_utterances("b.parquet")
    pyarrow.feather.write_feather(table(), "c.arrow", "uncompressed")
    os.truncate("c.arrow", 2000)
    with pytest.raises(ValueError, match="damaged"):
        speech.read_utterances("c.arrow")


MEMORY = """
import re, threading, time
from evenbatch.tasks import speech

def private():
    return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])

def watch():
    while True:
        seen.append(private())
        time.sleep(0.002)

seen = [private()]
threading.Thread(target=watch, daemon=True).start()
print(len(speech.read_utterances("large.parquet")), max(seen) - seen[0])
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_audio_even_in_one_row_group():
    rng, audio = np.random.default_rng(0), []
    for _ in range(3000):
        soundfile.write(file := io.BytesIO(), rng.uniform(-1, 1, 100_000), 16_000, format="WAV")
        audio.append({"bytes": file.getvalue(), "path": None})
    pyarrow.parquet.write_table(pa.table({"audio": audio, "text": ["a"] * 3000}), "large.parquet", write_batch_size=64)
    count, growth = map(int, python("-c", MEMORY).stdout.split())
    assert count == 3000 and growth < Path("large.parquet").stat().st_size / 4
