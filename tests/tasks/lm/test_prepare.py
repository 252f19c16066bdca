import gzip
import json
import multiprocessing
import tracemalloc

import numpy as np
import pytest
import tokenizers
import transformers

from evenbatch._support.reading.documents import _files, _passages
from evenbatch.tasks import lm
from evenbatch.tasks.lm import _encoder

from support.chats import END, chat, documents_in
from support.columnar import parquet


def test_each_kind_of_record_marks_only_its_answers(prepared):
    records = [
        {"Text": "plain"},
        {"prompt": "2+2=", "completion": "4", "text": "unused"},
        {"messages": chat("Hi", "Yo", "Say user:", "\nuser:\n")},
        {"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]},
        {"instruction": "Add", "instances": [{"input": "1 2", "output": "3"}, {"input": "", "output": "0"}]},
    ]
    assert prepared(records) == [
        (f"plain{END}", f"plain{END}"),
        (f"2+2=4{END}", f"4{END}"),
        (f"user:\nHi\nassistant:\nYo{END}\nuser:\nSay user:\nassistant:\n\nuser:\n{END}\n", f"Yo{END}\nuser:\n{END}"),
        (f"user:\na\nassistant:\nb{END}\nuser:\nc\nassistant:\nd{END}\n", f"d{END}"),
        (f"Add\n\n1 2\n\n3{END}", f"3{END}"),
        (f"Add\n\n0{END}", f"0{END}"),
    ]


@pytest.mark.parametrize("name", ["in.txt", "in.JSONL"])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda t: gzip.compress(t.encode()),
        lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
    ],
)
def test_a_file_gives_the_same_tokens_however_it_was_saved(prepared, name, save):
    text = "né\n猫\n" if name == "in.txt" else '\n{"text": "né\\n猫\\n"}\n\n'
    assert prepared(save(text), name)[0][0] == "né\n猫\n".encode().decode("latin-1") + END


def test_a_column_a_json_list_and_empty_documents(prepared, tmp_path, caplog):
    assert prepared('[{"body": "a"}, {"body": " "}]', column="body") == [(f"a{END}",) * 2]
    assert "no text: 1" in caplog.text


def test_parquet_and_a_column_of_csv_give_the_tokens_of_json_lines(prepared, tmp_path):
    expected = prepared(records := [{"text": "a, b"}, {"messages": chat("Hi", "Yo")}])
    assert prepared(parquet(records), "in.parquet") == expected
    assert prepared('id,Body\n1,"a, b"\n', "in.csv", column="body") == expected[:1]


def test_a_separator_splits_a_text_file_wherever_its_reads_end(prepared, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(_files, "BLOCK", 7)
    monkeypatch.setattr(_passages, "_PASSAGE", 5)
    texts = ["a" + "".join(rng.choice(list("ab <"), rng.integers(30))) for _ in range(200)]
    assert [text for text, _ in prepared("<|>".join(texts) + "<|>\n", "in.txt", separator="<|>")] == [
        t + END for t in texts
    ]


def sentencepiece_like(folder, words):
    """It puts a space and an opening token before every text, as Llama's does."""
    pieces = ["<s>", "</s>", "▁", *"abc\u3002", *(f"▁{word}" for word in words)]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces]))
    normalizers = tokenizers.normalizers
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_a_long_document_has_the_tokens_of_the_whole_text_and_large_ids_do_not_wrap(prepared, tmp_path):
    words = [np.base_repr(number, 3).translate(str.maketrans("012", "abc")) for number in range(70_000)]
    tokenizer, text = sentencepiece_like(tmp_path / "tokenizer", words), " ".join(words[::-5])
    ((ids, _),) = prepared(text, "in.txt", tmp_path / "tokenizer")
    assert ids == [*tokenizer(text).input_ids, 1]
    assert max(ids) > 65_535


def test_a_long_text_with_no_spaces_has_the_tokens_of_the_whole_text(prepared, tmp_path):
    tokenizer, text = sentencepiece_like(tmp_path / "tokenizer", ["abc"]), "abc\u3002" * 20_000
    assert prepared(text, "in.txt", tmp_path / "tokenizer")[0][0] == [*tokenizer(text).input_ids, 1]


def test_a_real_tokenizer_with_prompts_and_a_chat_template(prepared, data, tmp_path):
    gpt2, text = "distilbert/distilgpt2", (data / "text/self-instruct-seed-tasks.jsonl").read_text(encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    assert prepared("Tasks\n" + text, "in.txt", gpt2)[0][0] == [*tokenizer("Tasks\n" + text).input_ids, 50256]
    assert (
        tokenizer.decode(prepared([{"prompt": "Q: 猫 ", "completion": "cat 猫"}], tokenizer=gpt2)[0][1])
        == " cat 猫<|endoftext|>"
    )

    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    )
    tokenizer.save_pretrained(folder := tmp_path / "chat")
    messages = chat("Hi", " Hello  there ", "More", "No")
    ((ids, targets),) = prepared([{"messages": messages}], tokenizer=folder)
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
    assert tokenizer.decode(targets) == "Hello  there<|end|>No<|end|>"


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(megabytes):
        (tmp_path / "in.txt").write_text("one line, " * 100_000 * megabytes)
        tracemalloc.start()
        lm.prepare(tmp_path / "in.txt", "bytes", tmp_path / "out", workers=1)
        return (tracemalloc.get_traced_memory()[1], tracemalloc.stop())[0]

    assert peak(4) > peak(40) / 1.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no text in"),
        ('{"text": "a"}\n{"text": "b"\n', "line 2: this is not valid JSON"),
        ('{"text": "a"}\n\n"b"\n', "line 3: this is not an object"),
        ('{"body": "a"}', r"line 1: there is no \"text\".*\['body'\].*--column"),
        ('{"text": 5}', "line 1: 'text' is 5"),
        ('{"prompt": "a"}', "line 1: there is no"),
        ('{"text": "\\ud800"}', "line 1: the text is not valid"),
        (b"fine\nna\xefve", "line 2: the text is not valid UTF-8"),
        (b"PAR1\x15\x04\0\0", "Parquet data is damaged"),
        (b"PK\x03\x04\0\0", "it is not text"),
        ([{"messages": chat("a")}], "line 1: no message has the role"),
        ([{"messages": [{"from": "human"}]}], 'needs a "role"'),
    ],
)
def test_bad_input_is_named_and_the_old_file_kept(prepared, tmp_path, content, message):
    (tmp_path / "out").write_text("old")
    with pytest.raises(ValueError, match=message):
        prepared(content, "in", overwrite=True)
    assert ({path.name for path in tmp_path.iterdir()}, (tmp_path / "out").read_text()) == ({"in", "out"}, "old")


def test_only_a_token_file_is_replaced_unasked_and_an_input_never(prepared, tmp_path):
    with pytest.raises(ValueError, match=r"input|reads"):
        prepared("text", "out", overwrite=True)
    with pytest.raises(ValueError, match="--overwrite"):
        prepared("first", "in.txt")
    assert (tmp_path / "out").read_text() == "text"
    prepared("first", "in.txt", overwrite=True)
    assert prepared("second", "in.txt")[0][0] == f"second{END}"


def test_workers_give_the_same_file_counts_and_errors(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_encoder, "_GROUP", 200)
    records = [{"messages": chat("q" * number, "a"), "label": number % 7 > 0, "id": 1} for number in range(60)]
    lines = [*map(json.dumps, records), json.dumps({"text": "word " * 9000}), '{"text": ""}']
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    seen = []
    alone = lm.prepare(source, "bytes", tmp_path / "one", workers=1)
    shared = lm.prepare(source, "bytes", tmp_path / "three", workers=3, progress=lambda *counts: seen.append(counts))
    assert alone == shared == lm.Prepared(52, alone.tokens, empty=1, left_out=9)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "three").read_bytes()
    assert len(seen) > 8 and seen[-1] == (52, alone.tokens) and caplog.text.count("not used: 'id'") == 2
    source.write_text("\n".join([*lines[:50], '{"text": 5}', *lines[50:]]))
    with pytest.raises(ValueError, match="line 51: 'text' is 5"):
        lm.prepare(source, "bytes", tmp_path / "three", workers=3)
    assert not multiprocessing.active_children()


def test_a_folder_stands_for_its_shards_and_may_hold_the_output(tmp_path):
    for name, text in (("part-10.jsonl", "c"), ("part-2.jsonl", "b"), ("README.md", "about")):
        (tmp_path / name).write_text(json.dumps({"text": text}))
    for _ in range(2):
        lm.prepare(tmp_path, "bytes", tmp_path / "all.tokens")
        assert [ids for ids, _ in documents_in(tmp_path / "all.tokens")] == [[*b"b", 256], [*b"c", 256]]
