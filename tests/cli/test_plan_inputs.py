"""`evenbatch plan` on data that has no sizes yet. Each result is that of a file with the sizes written out."""

import json
import struct
from pathlib import Path

import datasets
import numpy as np
import pytest
import soundfile

import evenbatch as eb
from evenbatch.sampler import Chunks
from evenbatch.sizes import read_sizes

from support.chats import chat, documents_in
from support.columnar import parquet
from support.launch import python

SIZES = np.random.default_rng(0).integers(8, 200, 60)
TEXTS = [("In 1999, 5 ate" if size % 9 == 0 else "né word") + " word" * 50 for size in SIZES]
TEXTS = [text[: size - 1] + "." for text, size in zip(TEXTS, SIZES, strict=True)]
IDS = [[*range(1, size), 256] for size in SIZES]


def write(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, records)))
    return name


@pytest.fixture
def gives(cli):
    def check(sizes, unit, *arguments):
        done = cli("plan", *arguments, "--json")
        assert done.status == 0
        stats = eb.plan(sizes, done.result["budget"]).stats()
        assert (done.result["samples"], done.result["unit"]) == (len(sizes), unit)
        assert done.result["padding"] == pytest.approx(stats.padding)
        assert done.result["budget"] == np.ceil(max(32 * np.mean(sizes), max(sizes)))
        return done.result

    return check


def test_texts_and_chats_are_counted_in_characters(gives):
    stars = [{"text": text, "stars": 3} for text in TEXTS]
    Path("texts.parquet").write_bytes(parquet(stars))
    Path("lines.txt").write_text("\n\n".join(TEXTS))
    Path("table.csv").write_text("id,Body\n" + "".join(f'{at},"{text}"\n' for at, text in enumerate(TEXTS)))
    Path("folder").mkdir()
    for number, text in enumerate(TEXTS):
        Path(f"folder/{number}.txt").write_text(text)
    chats = [chat(text[:3], text[3:]) for text in TEXTS]
    for arguments in (
        [write("texts.jsonl", stars)],
        ["texts.parquet"],
        ["lines.txt"],
        ["lines.txt", "--separator", r"\n\n"],
        ["table.csv", "--column", "body"],
        ["folder"],
        [write("chats.jsonl", [{"messages": messages} for messages in chats])],
        ["chats.jsonl", "--column", "messages"],
        [write("bare.jsonl", chats)],
    ):
        assert "counts of characters" in gives(SIZES, "characters", *arguments)["notes"][-1]


def test_with_a_tokenizer_the_sizes_are_those_that_prepare_writes(cli, gives):
    write("chats.jsonl", [{"messages": chat(text, "a"), "length": 1} for text in TEXTS] + [{"text": "a " * 40_000}])
    cli("lm", "prepare", "chats.jsonl", "--tokenizer", "bytes", "--out", "tokens")
    sizes = [len(ids) for ids, _ in documents_in(Path("tokens"))]
    assert read_sizes("tokens").tolist() == sizes
    for arguments in (["chats.jsonl", "--tokenizer", "bytes"], ["tokens"], ["tokens", "--tokenizer", "bytes"]):
        gives(sizes, "tokens", *arguments)
    gives(Chunks([range(size) for size in sizes], 100).sizes, "tokens", "tokens", "--context", 100)


def test_other_projects_token_files(cli, gives):
    flat, count = np.concatenate(IDS).astype("<u2"), len(IDS)
    flat.tofile("bare.bin")
    np.save("rows.npy", [ids + [256] * (200 - len(ids)) for ids in IDS])
    index = [SIZES.astype("<i4"), 2 * (np.cumsum(SIZES) - SIZES).astype("<i8"), np.arange(count + 1, dtype="<i8")]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    Path("corpus.idx").write_bytes(header + b"".join(part.tobytes() for part in index))
    gives(SIZES, "tokens", "corpus.idx")
    flat.tofile("corpus.bin")
    gives(SIZES, "tokens", "corpus.bin", "corpus.idx")
    assert read_sizes("corpus").tolist() == SIZES.tolist()
    assert "--tokenizer" in cli("plan", "bare.bin").status
    for name in ("bare.bin", "rows.npy"):
        gives(SIZES, "tokens", name, "--tokenizer", "bytes")


def test_a_saved_dataset_and_numbered_shards_are_one_dataset(cli, gives):
    table = datasets.Dataset.from_dict({"input_ids": IDS})
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk("saved", num_shards={"train": 3, "test": 1})
    assert "training split" in gives(SIZES, "tokens", "saved")["notes"][0]
    assert read_sizes("saved/train").tolist() == SIZES.tolist()
    with pytest.raises(ValueError, match="one split, such as saved/train"):
        read_sizes("saved")
    shards = [write(f"web/part-0{at}.jsonl", [{"input_ids": ids} for ids in IDS[at * 20 :][:20]]) for at in range(3)]
    assert read_sizes(shards).tolist() == read_sizes("web").tolist() == SIZES.tolist()
    assert "sources" not in gives(SIZES, "tokens", *shards)
    mixed = cli("plan", *shards, "saved/train", "--weights", "7,3", "--steps", 50, "--json").result
    assert list(mixed["sources"]) == ["part-*.jsonl", "train"]
    assert len(cli("plan", *shards, "--weights", "1,1,1", "--json").result["sources"]) == 3
    assert "one unit" in cli("plan", "web", write("texts.jsonl", [{"text": "a"}])).status
    longest = int(SIZES.argmax())
    place = f"web/part-0{longest // 20}.jsonl, line {longest % 20 + 1}:"
    assert place in cli("plan", "web", "--budget", SIZES.max() - 1).status


def test_audio_is_measured_in_seconds(gives):
    Path("clips").mkdir()
    for number, size in enumerate(SIZES[:10]):
        soundfile.write(f"clips/{number}.wav", np.zeros(size * 80), 8000)
    write("manifest.jsonl", [{"audio_filepath": f"clips/{number}.wav"} for number in range(10)])
    for names in (["clips"], ["manifest.jsonl"], sorted(Path("clips").iterdir())):
        assert gives(SIZES[:10] / 100, "seconds", *names)["code"].startswith("eb.BatchSampler(sizes, ")
    gives(SIZES[:2] / 100, "seconds", Path("clips/0.wav").rename("yes.WAV"), "clips/1.wav")
    gives(SIZES[:1] / 100, "seconds", "yes.WAV")


@pytest.mark.parametrize("name", ["a.bin", "z.bin"])
def test_texts_beside_their_tokens_are_refused(cli, name):
    write("data/texts.jsonl", [{"text": text} for text in TEXTS])
    np.concatenate(IDS).astype("<u2").tofile(f"data/{name}")
    for flags in ([], ["--tokenizer", "bytes"]):
        assert f"data/{name} holds tokens, and data/texts.jsonl does not" in cli("plan", "data", *flags).status


def test_it_says_where_the_sizes_may_not_be_those_of_training(cli):
    def notes(*arguments):
        return " ".join(cli("plan", *arguments, "--json").result["notes"])

    padded = [{"input_ids": [*ids, 0], "attention_mask": [1] * len(ids) + [0]} for ids in IDS]
    assert "padding is counted" in notes(write("padded.jsonl", padded))
    assert not notes(write("ids.jsonl", [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in IDS]))
    assert "refuses to cut" in notes("ids.jsonl", "--context", 100) and not notes("ids.jsonl", "--context", 200)
    np.save("flat.npy", np.concatenate(IDS))
    assert "If they are tokens" in notes("flat.npy")
    assert "and evenbatch as eb" in cli("plan", "ids.jsonl", "--quadratic", 0.1).out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\nabc\n3\n", "line 2: 'abc' is not a number"),
        ('{"text": "a", "length": 1}\n{"text": "b"}', "line 2: the size is missing"),
        ('{"body": "a", "stars": 1}', "'stars', say so with --column. To count the length of a text"),
        ("path,label\na.jpg,1\nb.jpg,2\n", "no column looks like sizes"),
    ],
)
def test_a_faulty_table_is_not_taken_for_text(cli, content, message):
    Path("data").write_text(content)
    assert message in cli("plan", "data").status


@pytest.mark.parametrize(
    ("content", "flags", "line"),
    [
        ("5\n9\n", "--layout packed --ranks 2", 'attach(trainer, 224, layout="packed")'),
        ("5\n9\n", "--budget 64 --step-budget 256 --context 8", "attach(trainer, 64, step_budget=256, context=8)"),
        ("Some words\nand more\n", "--budget 64", 'attach(trainer, "auto")'),
        (
            "0.5\n9\n",
            "--budget 20.5 --accumulate 2 --no-fair",
            "eb.BatchSampler(sizes, 20.5, accumulate=2, fair=False)",
        ),
        (
            "5\n9\n",
            "--budget 64 --steps 3 --weights 2",
            'eb.MixtureSampler(sizes_by_source, 64, weights={"data": 2}, steps=3)',
        ),
    ],
)
def test_it_ends_with_the_line_to_train_with(cli, content, flags, line):
    Path("data").write_text(content * 40)
    assert cli("plan", "data", *flags.split()).out.endswith(f"\n    {line}\n")


def test_counting_characters_needs_no_pytorch(tmp_path):
    write(tmp_path / "chats.jsonl", [chat("a", "b")])
    code = "import sys; sys.modules.update(torch=None, transformers=None); from evenbatch.cli import main; main()"
    assert "in characters" in python("-c", code, "plan", "chats.jsonl", cwd=tmp_path).stdout
