import csv
import gzip
import json
import tracemalloc

import pyarrow as pa
import pytest
from xopen import xopen

from evenbatch._support.reading import records
from evenbatch._support.reading.records import csv_records, records_in
from evenbatch._support.reading.text import opened

from support.columnar import COLUMNAR, parquet

RECORDS = [{"id": "a", "text": ' "Oh",\nno; né'}, {"id": "b", "text": ""}]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        with opened(tmp_path / "file") as stream:
            return list(records_in(stream, ["text"]))

    return read


@pytest.mark.parametrize(
    "save", [str.encode, lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig"))]
)
@pytest.mark.parametrize(
    ("text", "places"),
    [
        ("\n\n".join(map(json.dumps, RECORDS)), ["line 1", "line 3"]),
        (json.dumps(RECORDS, indent=1), ["item 1", "item 2"]),
        ('id,text\na," ""Oh"",\nno; né"\nb,\n', ["line 2", "line 4"]),
        ('id, text\na, " ""Oh"",\nno; né"\nb, \n', ["line 2", "line 4"]),
        ('id\ttext\na\t" ""Oh"",\nno; né"\nb\t\n', ["line 2", "line 4"]),
        ('Notes;\n\nID;Text\na;" ""Oh"",\nno; né"\n;\nb;', ["line 4", "line 7"]),
    ],
)
def test_every_text_format_gives_the_same_records_with_their_places(read, text, places, save):
    assert read(save(text)) == list(zip(places, RECORDS, strict=True))


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
@pytest.mark.parametrize("form", COLUMNAR)
def test_nested_columns_come_as_json_would_and_in_order(read, form, wrap):
    rows = [{"id": at, "answers": {"text": ["a"], "start": [at]}, "note": None} for at in range(700)]
    assert read(wrap(COLUMNAR[form](rows))) == [(f"row {at}", record) for at, record in enumerate(rows, 1)]


def test_json_and_maps_in_parquet_are_objects(read):
    tool = pa.array(['{"default": null, "step": 1.0}'], pa.json_())
    counts = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))
    ((_, record),) = read(parquet(pa.table({"tool": tool, "counts": counts})))
    assert json.dumps(record) == '{"tool": {"default": null, "step": 1.0}, "counts": {"a": 1}}'


@pytest.mark.parametrize("form", ["gz", "zst", "bz2", "xz"])
def test_a_compressed_file_is_known_by_its_content_and_refused_if_damaged(read, tmp_path, form):
    with xopen(tmp_path / "made", "wt", format=form, threads=0) as out:
        out.write("\n".join(map(json.dumps, RECORDS)))
    stored = (tmp_path / "made").read_bytes()
    assert [record for _, record in read(stored)] == RECORDS
    for damaged in (stored[:-9], stored[:8] + bytes(reversed(stored[8:]))):
        with pytest.raises(ValueError, match="file: the compressed data is damaged"):
            read(damaged)
    (plain := tmp_path / f"unpacked.{form}").write_text("as it is")
    with opened(plain) as stream:
        assert stream.read() == b"as it is"


def test_lines_of_lists_are_records_and_a_list_of_lists_is_too(read):
    assert read("[1]\n\n[2]\n") == [("line 1", [1]), ("line 3", [2])]
    assert read("[[1]\n,[2]]\n") == [("item 1", [1]), ("item 2", [2])]


def test_a_cell_is_kept_whole_and_the_limit_of_csv_is_put_back(read):
    limit = csv.field_size_limit()
    assert read("id,text\na, " + "b" * limit) == [("line 2", {"id": "a", "text": " " + "b" * limit})]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{"text": "b"\n', ", line 3: this is not valid JSON"),
        ("text\na\nb, c\n", ", line 3: the row has 2 cells, and the table 1"),
        ('id,text\na,"b\nc,d\n', ", line 2: the row's quoting is broken"),
        ("\nid,body\na,b\n", ", line 2: .* no header names 'text'"),
        (b"PAR1\x15 cut short", ": the Parquet data is damaged"),
        (b"ARROW1\0\0 cut short", ": the Arrow data is damaged"),
        ("text\nab".encode("utf-16")[:-1], ": the text is not valid UTF-16"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=f"file{message}"):
        read(content)


def test_a_quoted_tab_in_a_loose_table_stays_in_its_cell():
    lines = ["path\tsentence\tvotes\n", 'a\t"one\ttwo"\t1\n', 'b\t"unclosed\t2\t\n']
    assert [row["sentence"] for _, row in csv_records(iter(lines), ["path"], loose=True)] == ["one\ttwo", '"unclosed']


@pytest.mark.parametrize("block", [1, 2, 7, 50])
@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_list_gives_the_same_items_wherever_its_reads_end(read, monkeypatch, block, indent):
    monkeypatch.setattr(records, "BLOCK", block)
    items = [*RECORDS, 1234567890.125e-7, -float("inf"), None, True, "\U0001f600" * 9, [[], {}], 10**30] * 3
    assert [item for _, item in read(json.dumps(items, indent=indent))] == items


def test_a_json_list_is_not_held_whole(tmp_path):
    (tmp_path / "file").write_text(json.dumps([{"text": "word " * 2000}] * 3000))
    tracemalloc.start()
    with opened(tmp_path / "file") as stream:
        count = sum(1 for _ in records_in(stream, []))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < (tmp_path / "file").stat().st_size / 3


@pytest.mark.parametrize(
    ("text", "line"), [("[1,\n2\n3]", 3), ("[1,\n2,\n]", 3), ('[\n{"a": 1},\n{"a": "b', 3), ("[1,\n2]\nmore", 3)]
)
def test_a_broken_json_list_names_its_line(read, monkeypatch, text, line):
    monkeypatch.setattr(records, "BLOCK", 2)
    with pytest.raises(ValueError, match=f"line {line}: this is not valid JSON"):
        read(text)


def test_one_indented_object_is_one_record(read):
    assert read(json.dumps(RECORDS[0], indent=1)) == [("line 1", RECORDS[0])]
