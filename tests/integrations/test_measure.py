"""`measure` against the processor itself, which decodes every file."""

import base64
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import soundfile
import transformers as hf
from pictures import picture
from PIL import Image, ImageFile

from evenbatch.integrations.transformers import _measure, measure

from support import processors

ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "A picture."}]}


def messages_with(kind, files, question):
    parts = [{"type": kind, kind: file} for file in files]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}, ANSWER]


def by_processor(processor, records, kind="image"):
    conversations = [messages_with(kind, record["images"], record["messages"][0]["content"]) for record in records]
    return [len(processor.apply_chat_template([messages], tokenize=True)[0]) for messages in conversations]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """As TRL has them. Some photographs lie on their side, and say so in EXIF."""
    folder, rng, records = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0), []
    for number in range(24):
        paths = [str(folder / f"{number}-{image}.{'png' if number % 5 == 0 else 'jpg'}") for image in range(number % 4)]
        for path in paths:
            exif = Image.Exif()
            exif[0x0112] = int(rng.choice([1, 3, 6]))
            picture(*rng.integers(30, 500, 2)).save(path, exif=exif)
        question = {"role": "user", "content": "\n" * (number % 3) + "What is this?" * (1 + number % 2)}
        records.append({"messages": [question, {"role": "assistant", "content": "A picture."}], "images": paths})
    return records


@pytest.mark.parametrize("family", [processors.qwen, processors.gemma, processors.idefics])
def test_each_count_is_the_processors_and_no_file_is_decoded(family, records, monkeypatch, caplog):
    processor = family()
    expected = by_processor(processor, records)
    table = datasets.Dataset.from_list(records).cast_column("images", datasets.List(datasets.Image()))
    inline = [{"messages": messages_with("image", row["images"], row["messages"][0]["content"])} for row in records]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("a file was decoded"))
    assert measure(records, processor).tolist() == measure(inline, processor).tolist() == expected
    assert measure(table.select(range(23, -1, -1)), processor).tolist() == expected[::-1]
    assert not caplog.text


def test_a_picture_counts_the_same_however_it_is_given(tmp_path, monkeypatch, caplog):
    processor, question, exif = processors.idefics(), {"role": "user", "content": "What?"}, Image.Exif()
    exif[0x0112] = 6
    for name in ("a.jpg", "a.tiff"):
        picture(70, 200).save(tmp_path / name, exif=exif)
    path, url = str(tmp_path / "a.jpg"), "https://pictures.invalid/a.jpg"
    content = Path(path).read_bytes()
    monkeypatch.setattr(
        hf.image_utils.httpx, "get", lambda *_, **__: hf.image_utils.httpx.Response(200, content=content)
    )
    encoded = base64.b64encode(content).decode()
    files = [str(tmp_path / "a.tiff"), encoded, f"data:image/jpeg;base64,{encoded}", url]
    records = [{"messages": [question, ANSWER], "images": [file]} for file in files]
    expected = by_processor(processor, records)
    parts = [{"type": "image_url", "image_url": {"url": path}}, {"type": "text", "text": "What?"}]
    records.append({"messages": [{"role": "user", "content": parts}, ANSWER]})
    records.append({"messages": [question, ANSWER], "images": [f"file://{path}", None], "file_name": "a.jpg"})
    assert measure(records, processor).tolist() == expected + expected[:2]
    assert not caplog.text


def test_a_records_tools_and_template_options_are_counted():
    processor = processors.gemma()
    processor.chat_template += "{{ note }}{% for tool in tools or [] %}{{ tool.name }}{% endfor %}"
    extras = [{}, {"tools": json.dumps([{"name": "abc"}])}, {"chat_template_kwargs": {"note": "12345"}}]
    sizes = measure([{"messages": [ANSWER]} | extra for extra in extras], processor)
    assert (sizes - sizes[0]).tolist() == [0, 3, 5]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "Which?"}], "picture_number": 7},
        {"messages": [{"role": "user", "content": [{"type": "image"}]}], "picture_number": 7},
        {"messages": [{"role": "user", "content": "Which?"}], "image": "below/its/folder.jpg"},
        {"messages": [{"from": "human", "value": "Which?"}]},
    ],
)
def test_a_record_that_only_its_collator_can_read_is_counted_by_it(record):
    texts = [{"messages": [{"role": "user", "content": "a" * length}]} for length in (1, 50)]
    processor, records = processors.qwen(), [*texts, record]
    expected = [*((tokens, 0) for tokens in measure(texts, processor).tolist()), (300, 256)]
    counts = _measure.count_records(records, processor, lambda number, _: _measure.Count(*expected[number]))
    assert list(map(tuple, counts.tolist())) == expected


def test_the_real_smolvlm_processor(data, records):
    processor = hf.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", size={"longest_edge": 1024})
    assert measure(records[:8], processor).tolist() == by_processor(processor, records[:8])


def test_arithmetic_that_is_wrong_for_some_sizes_is_found_out(records, monkeypatch, caplog):
    processor, right = processors.qwen(), _measure.image_layout

    def wrong(processor, size):
        tokens, tiling = right(processor, size)
        return tokens + (size not in _measure._TRIED_SIZES), tiling

    monkeypatch.setattr(_measure, "image_layout", wrong)
    assert measure(records[:8], processor).tolist() == by_processor(processor, records[:8])
    assert "each is processed in full" in caplog.text


def test_recordings_are_measured_at_the_models_rate(tmp_path):
    processor, lengths = processors.qwen_audio(), [4000, 21_000, 11_111]
    question = {"role": "user", "content": "Who speaks?"}
    records, at_its_rate = [], []
    for length in lengths:
        soundfile.write(path := tmp_path / f"{length}.flac", np.zeros(length), 8000)
        records.append({"messages": [question, ANSWER], "audio": path})
        at_its_rate.append({"messages": [question], "images": [np.zeros(2 * length, np.float32)]})
    assert measure(records, processor).tolist() == by_processor(processor, at_its_rate, "audio")


@pytest.mark.parametrize(
    ("record", "error", "message"),
    [
        ({"text": "a"}, ValueError, "no list of messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}], "images": []}, ValueError, "1 places"),
        ({"messages": [{"role": "user", "content": "a"}], "images": ["missing.jpg"]}, FileNotFoundError, "missing.jpg"),
        ({"messages": [ANSWER], "image_path": "cat.JPG"}, ValueError, "'image_path' holds a file"),
        ({"messages": [ANSWER], "pictures": [picture(8, 8)]}, ValueError, "'pictures' holds a file"),
        ({"prompt": [ANSWER], "chosen": [ANSWER], "rejected": [ANSWER], "images": []}, ValueError, "pair of answers"),
    ],
)
def test_a_bad_record_is_named(record, error, message, records):
    with pytest.raises(error, match=message) as raised:
        measure([records[0], record], processors.gemma())
    assert "record 1" in raised.value.__notes__[0]


def test_a_tokenizer_is_no_processor():
    with pytest.raises(TypeError, match="AutoProcessor"):
        measure([], processors.gemma().tokenizer)
