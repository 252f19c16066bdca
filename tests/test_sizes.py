import gzip
import io
import json

import numpy as np
import pytest

from evenbatch.sizes import read_sizes

from support.chats import chat
from support.columnar import COLUMNAR, parquet

SIZES = [1.5, 20.0, 3.25]
TEXTS = {
    "list": "1.5\n20\n3.25\n",
    "list with a header": "duration\n1.5\n20\n3.25",
    "list with comments and gaps": "# made in May 2024\n\n 1.5 \n  \n2e1\n3.25\n\n",
    "list with decimal commas": 'duration\n"1,5"\n20\n"3,25"\n',
    "one line": "1.5, 20, 3.25\n",
    "one spaced line": "1.5 20 3.25",
    "json list": "[1.5,\n 20, 3.25]",
    "csv": 'id,text,seconds\n1,"a, b",1.5\n2,"two\nlines",20\n3,c,3.25\n',
    "csv from pandas": ",0\n0,1.5\n1,20.0\n2,3.25\n",
    "csv with a title and empty rows": "Durations of 2024,\n,\nfile,Duration\na,1.5\n,\nb,20\nc,3.25\n",
    "semicolons": "file;Dauer\na;1,5\nb;20\nc;3,25\n",
    "tsv with a stray quote": 'path\tsentence\tduration\na\t"Oh\t1.5\nb\tno\t20\nc\tyes\t3.25\n',
    "pipes": "a|text|1.5\nb|more text|20\nc|x|3.25\n",
    "spaces": "a 1.5\nb   20\nc 3.25\n",
    "json lines": '{"id": 7, "size": 1.5}\n\n{"id": 8, "Size": "20"}\n{"id": 9, "size": 3.25}\n',
    "nemo": "".join(json.dumps({"audio_filepath": "a.wav", "snr": 9, "duration": size}) + "\n" for size in SIZES),
}
SAVED = {
    "plain": lambda text: text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, column=None, name="sizes", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_sizes(tmp_path / name, column, **options).tolist()

    return read


def npy(array):
    np.save(stored := io.BytesIO(), array)
    return stored.getvalue()


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("text", TEXTS)
def test_text_gives_the_same_sizes_however_it_was_saved(read, text, saved):
    assert read(SAVED[saved](TEXTS[text])) == SIZES


@pytest.mark.parametrize("sizes", [[1.844, 2.975], [1.844, 3], [1.844, 957, 0.125], [1.844, 957, 2.5], [1.844, 1957]])
def test_three_decimals_are_decimals_where_the_column_shows_it(read, sizes):
    assert read("\n".join(map(str, sizes))) == sizes


def test_kaldi_ids_may_be_numbers(read):
    assert read("101 1.5\n102\t20\n103 3.25\n", name="utt2dur") == SIZES


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
def test_npy_and_parquet(read, wrap):
    assert read(wrap(npy(np.array(SIZES, ">f4")))) == SIZES
    assert read(wrap(npy(np.column_stack([[7, 8, 9], SIZES]))), "2") == SIZES
    for save in COLUMNAR.values():
        assert read(wrap(save([{"id": 1, "text": "a", "seconds": size} for size in SIZES * 200]))) == SIZES * 200


def test_a_files_name_is_no_pattern(read):
    read(parquet([{"size": 9}]), name="s1.parquet")
    for name in ("s[1].parquet", "s\\[1].parquet", "s*.parquet"):
        assert read(parquet([{'a"; b.c': 2}]), 'a"; b.c', name=name) == [2]


def saved_as(records):
    names = list(records[0])
    table = [",".join(names), *(",".join(str(record[name]) for name in names) for record in records)]
    return ["\n".join(table), "\n".join(map(json.dumps, records)), parquet(records)]


SIZE_NAMES = "size length Lengths len seq_len seqlen n_tokens numTokens token_count duration_s num_frames audio_length"
OTHER_NAMES = "stars version score year points count value batch_size shoe_size max_length prompt_tokens start_seconds"


@pytest.mark.parametrize("name", [*SIZE_NAMES.split(), "Duration (s)", "length in tokens"])
def test_a_column_that_is_plainly_a_size_is_taken_from_among_others(read, name):
    for content in saved_as([{"text": "a", "stars": 5, name: size} for size in (7, 9)]):
        assert read(content) == [7, 9]


@pytest.mark.parametrize("name", OTHER_NAMES.split())
@pytest.mark.parametrize("others", [{}, {"text": "a"}])
def test_any_other_column_is_taken_only_when_named(read, name, others):
    for content in saved_as([others | {name: size} for size in (7, 9)]):
        with pytest.raises(ValueError, match=f"no column looks like sizes.*'{name}', say so with --column"):
            read(content)
        assert read(content, name) == [7, 9]


def test_a_number_beside_a_sentence_is_taken_only_when_named(read):
    reviews = "It was very good\t5\nNot for me\t1\n"
    with pytest.raises(ValueError, match="no column looks like sizes"):
        read(reviews)
    assert read(reviews, "2") == [5, 1]


def test_the_turns_of_a_chat_are_never_advised_or_taken(read):
    records = [{"messages": chat("a", "b")}]
    for content in (json.dumps(records), parquet(records)):
        with pytest.raises(ValueError, match="Add a column named length") as refusal:
            read(content)
        assert "--column" not in str(refusal.value)
        with pytest.raises(ValueError, match="a count of turns is no size"):
            read(content, "messages")


def test_a_list_of_tokens_gives_its_length(read):
    assert read('{"input_ids": [5, 6]}\n{"input_ids": []}\n') == [2, 0]
    assert read(parquet([{"input_ids": ids, "stars": 4, "prompt_length": 1} for ids in ([5, 6], [])])) == [2, 0]


def test_any_other_list_gives_its_length_only_when_named(read):
    for content in ('{"id": 1, "tags": [5, 6]}\n', '{"tags": [5, 6]}', parquet([{"tags": [5, 6]}])):
        with pytest.raises(ValueError, match="lengths of 'tags', say so with --column"):
            read(content)
        assert read(content, "tags") == [2]
    assert read('{"id": 1, "input_ids": [5, 6, 7], "tags": [1]}') == [3]
    with pytest.raises(ValueError, match="holds lists of sizes"):
        read('{"shape": [812, 80]}', "shape")
    with pytest.raises(ValueError, match=r"line 2: .* is not a number"):
        read('{"size": 4}\n{"size": [812, 80]}\n{"size": 5}')


def mixed(*tracks):
    return {"id": "m", "tracks": [{"cut": cut, "offset": offset} for offset, cut in tracks], "type": "MixedCut"}


MONO = {"id": "c", "start": 7, "duration": 3.0, "channel": 0, "supervisions": [], "type": "MonoCut"}
PADDING = {"id": "p", "duration": 2.1, "sampling_rate": 16000, "feat_value": -23, "num_samples": 33600}
PADDED = mixed((0, MONO), (3.0, PADDING))
TOOLKITS = [
    ("speech_shape", "a 812,80\nb 344,80\n", [812, 344]),
    ("text_shape.bpe", "1 12,5000\n\n2 7,5000\n", [12, 7]),
    ("speech_shape", "1 48000\n2 16000\n", [48000, 16000]),
    ("sizes", "a 812,2,80\nb 344,2,80\nc 9,2,80\n", [812, 344, 9]),
    ("sizes", "take 1,80\ntake 2,80\ntake 3,80\n", [80, 80, 80]),
    ("sizes", "name,size\na 1,80\nb 2,80\nc 3,80\n", [80, 80, 80]),
    ("train.tsv", "/my corpus/v1.2\na b.flac\t48000\n2.flac\t16000\n", [48000, 16000]),
    ("train.tsv", ".\nall.zip:0:99\t48000\n", [48000]),
    ("train.tsv", "id\taudio\tn_frames\ttgt_text\tspeaker\n1\ta.npy\t812\thi\t7\n", [812]),
    ("segments", "u0 r0 0.00 1.50\n1 2 3.00 4.60 1\nu2\tr1\t6 7.7\n", [1.5, 1.6, 1.7]),
    ("segments.txt", "3\n4\n", [3, 4]),
    ("cuts.jsonl", [PADDED, mixed((0, MONO), (0.5, PADDING)), mixed((1, PADDED))], [5.1, 3, 6.1]),
    ("cuts.jsonl", [MONO] * 300 + [PADDED, PADDING], [3] * 300 + [5.1, 2.1]),
    ("recordings.jsonl", [{"id": "r", "sources": [{}], "num_samples": 48000, "duration": 3.0}], [3]),
]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "content", "sizes"), TOOLKITS)
def test_speech_toolkits_files(read, name, content, sizes, saved):
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    assert read(SAVED[saved](text), name=name) == sizes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sizes", "a 1,5\nb 3,25\nc 2,5\n", "more than one way"),
        ("speech_shape", "a 812,80\nb 3,80\nc\n", "line 3: 'c' is not an id and a shape"),
        ("segments", "u0 r0 0 1.5\nu1 r0 3 -1\n", "line 2: the segment runs from 3 to -1"),
        ("sizes", "u0 r0 0 1.5\nu1 r0 3 4\n", "name the file segments"),
        ("train.tsv", "a.flac\nb.flac\t4\nc.flac\t5\n", "line 1: the size is missing"),
        ("cuts", json.dumps(mixed((0, {}))), "line 1: the size is missing"),
    ],
)
def test_a_toolkits_file_that_is_unclear_is_refused(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name=name)


@pytest.mark.parametrize("column", ["num_tokens", "Num Tokens", "2"])
def test_a_column_is_chosen_by_name_or_number(read, column):
    assert read("seconds,num_tokens\n1.5,7\n2.5,9\n", column) == [7, 9]


def test_a_histogram_is_expanded(read):
    assert read("size,count\n5,2\n6,0\n7,1\n", counts="count") == [5, 5, 7]


def test_whole_sizes_are_int64(tmp_path):
    (tmp_path / "sizes").write_text("200\n100.0\n")
    assert read_sizes(str(tmp_path / "sizes")).dtype == np.int64


def test_a_long_file_loses_no_row_and_names_a_late_line(read):
    text = "id,size\n" + "".join(f"sample{row},{row % 97}\n" for row in range(150_000))
    assert read(text) == [row % 97 for row in range(150_000)]
    with pytest.raises(ValueError, match="line 150002: 'x' is not a number"):
        read(text + "last,x\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no sizes in it"),
        (" \n\n", "no sizes in it"),
        ("duration\n", "no sizes in it"),
        ("id,length\n", "no sizes in it"),
        ("[]", "no sizes in it"),
        ("1\n\nNaN\n", "line 3: the size is nan.*Correct it"),
        ("nan\n1\n2\n", "line 1: the size is nan"),
        ("size\n1\n-2\n", "line 3: the size is -2"),
        ("1\n2\ninf\n", "line 3: the size is inf"),
        ("1\nabc\n3\n", "line 2: 'abc' is not a number. Replace it"),
        ("12x\n1\n2\n3\n", "line 1: '12x' is not a number"),
        ("size\noops\n1\n2\n", "line 2: 'oops' is not a number"),
        ('text,size\n"a\nb",1\nc,\n', "line 4: the size is missing"),
        ("text,size\na,1\nb,c,2\nd,3\n", "line 3: the row has 3 cells"),
        ('text,size\na,1\n"b,2\nc,3\n', "line 3: the row's quoting is broken"),
        ("file;size\na;1,200\nb;800\n", "line 2: '1,200' can be read in more than one way"),
        ("file;size\na;800\nb;1.200\n", "line 3: '1.200' can be read in more than one way"),
        ('size\n1\n""\n2\n', "line 3: the size is missing"),
        ('# A manifest\n{"duration": 1, "text": "a"}\n', "line 1: this is not valid JSON"),
        ("duration\n1,5\n3,25\n", "If the commas are decimal marks"),
        ("1,5\n3,25\n", "If the commas are decimal marks"),
        ("file,size\na,1\nb,2\nTotal,3\n", "line 4: this row is a total"),
        ("seconds,tokens\n1,2\n", "could be in column 'seconds' or 'tokens'. Choose one with --column"),
        ("size,count\n1,2\n", "--counts 'count'"),
        ("name,text\na,b\n", "no column looks like sizes"),
        ('{"duration": 1}\n{"duration": 2\n', "line 2: this is not valid JSON"),
        ('{"duration": 1}\n{"text": "a"}\n', "line 2: the size is missing"),
        ('{"duration": 1}\n{"duration": true}\n', "line 2: 'true' is not a number"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        (b"PK\x03\x04\0\0", "not text, Parquet, Arrow or .npy"),
        (b"PAR1\x15 cut short", "Parquet data is damaged"),
        pytest.param(gzip.compress(b"1\n2\n" * 999)[:-12], "compressed data is damaged", id="cut gzip"),
        pytest.param(npy([1, np.nan]), "row 2: the size is nan", id="npy nan"),
        pytest.param(npy(np.arange(99))[:-9], "NumPy cannot read it", id="cut npy"),
        pytest.param(npy(np.array([{}, 1], object)), "NumPy cannot read it", id="pickle"),
    ],
)
def test_bad_input_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=f"sizes[:,].*{message}"):
        read(content)


def test_a_null_in_parquet_is_named(read):
    with pytest.raises(ValueError, match="row 2: the size is missing"):
        read(parquet([{"size": size} for size in (1, None, 3)]))


@pytest.mark.parametrize(("count", "message"), [("1.5", "line 2: the count is 1.5"), ("1e12", "more than the limit")])
def test_bad_counts_are_refused(read, count, message):
    with pytest.raises(ValueError, match=message):
        read(f"size,count\n5,{count}\n", counts="count")


@pytest.mark.parametrize("count", ["#REF!", "about 48000"])
def test_a_bad_first_count_in_a_fairseq_manifest_is_not_taken_for_a_header(tmp_path, count):
    (path := tmp_path / "train.tsv").write_text(f"corpus/audio\na.flac\t{count}\nb.flac\t16000\nc.flac\t32000\n")
    with pytest.raises(ValueError, match=r"line 2.*not a number"):
        read_sizes(path)


def test_a_segment_that_ends_at_minus_one_lasts_to_the_end_of_its_recording(read, tmp_path):
    (tmp_path / "reco2dur").write_text("r0 10.5\n")
    assert read("u0 r0 0 1.5\nu1 r0 3 -1\n", name="segments") == [1.5, 7.5]


def test_the_total_of_wc_is_no_sample(read):
    with pytest.raises(ValueError, match="line 3: this row is a total"):
        read("  12 a.txt\n  30 b.txt\n  42 total\n")
