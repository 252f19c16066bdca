import csv
import gzip
import json

import duckdb
import pytest

from evenbatch._support.reading.csv import csv_records
from evenbatch._support.reading.records import records_in
from evenbatch._support.reading.text import opened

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
def test_nested_parquet_comes_as_json_would_and_in_order(read, tmp_path, wrap):
    query = "SELECT range AS id, {'text': ['a'], 'start': [range]} AS answers, NULL AS note FROM range(5000)"
    duckdb.sql(query).write_parquet(str(tmp_path / "made"), row_group_size=2048)
    assert read(wrap((tmp_path / "made").read_bytes())) == [
        (f"row {at + 1}", {"id": at, "answers": {"text": ["a"], "start": [at]}, "note": None}) for at in range(5000)
    ]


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
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=f"file{message}"):
        read(content)


def test_a_quoted_tab_in_a_loose_table_stays_in_its_cell():
    lines = ["path\tsentence\tvotes\n", 'a\t"one\ttwo"\t1\n', 'b\t"unclosed\t2\t\n']
    assert [row["sentence"] for _, row in csv_records(iter(lines), ["path"], loose=True)] == ["one\ttwo", '"unclosed']
