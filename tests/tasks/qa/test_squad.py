import gzip
import json

import duckdb
import pytest

from evenbatch.tasks import qa

CONTEXT = "😀 ten cats,\r\nten dogs"
FLAT = [
    {"id": 1, "question": "Who?", "context": CONTEXT, "answers": {"text": ["cats"], "answer_start": [6]}},
    {"id": "b", "question": "Why?", "context": CONTEXT, "answers": {"text": [], "answer_start": []}},
]
QAS = [
    {"id": 1, "Question": "Who?", "answers": [{"text": "cats", "answer_start": "6"}]},
    {"id": "b", "question": "Why?", "is_impossible": True, "plausible_answers": [{"text": "ten", "answer_start": 2}]},
]
NESTED = {"version": "v2.0", "data": [{"title": "a", "paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return qa.read_questions(tmp_path / "file")

    return read


@pytest.mark.parametrize(
    "save", [str.encode, lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig"))]
)
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(NESTED),
        json.dumps(NESTED, indent=1),
        json.dumps(FLAT),
        json.dumps({"data": FLAT}),
        "\n\n".join(map(json.dumps, FLAT)),
    ],
)
def test_every_form_gives_the_same_questions(read, text, save):
    assert read(save(text)) == [
        qa.Question("1", "Who?", CONTEXT, ("cats",), (6, 10)),
        qa.Question("b", "Why?", CONTEXT),
    ]


def test_parquet_gives_the_questions_of_json_lines(read, tmp_path):
    expected = read("\n".join(json.dumps(record | {"id": "a"}) for record in FLAT))
    duckdb.read_json(str(tmp_path / "file")).write_parquet(str(tmp_path / "made"))
    assert read((tmp_path / "made").read_bytes()) == expected


@pytest.mark.parametrize(
    ("text", "start", "span", "logged"),
    [
        (" cats", 5, (6, 10), ""),
        ("ten", 3, (2, 5), "moved to the nearest occurrence of their text: 1"),
        ("ten", 12, (13, 16), "moved"),
        ("ten", 10**30, (13, 16), "moved"),
        ("cats,\nten", 6, (6, 16), ""),
        ("birds", 6, None, "not in their context: 1 (id '1')"),
    ],
)
def test_an_offset_is_mended_or_the_question_named(read, caplog, text, start, span, logged):
    (question,) = read(json.dumps(FLAT[0] | {"answers": [{"text": text, "answer_start": start}]}))
    assert (question.answers, question.span) == ((text,), span)
    assert logged in caplog.text and bool(logged) == bool(caplog.text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no questions"),
        (json.dumps(NESTED)[:-9], "line 1: this is not valid JSON"),
        (json.dumps(FLAT[0]) + "\n" + json.dumps(FLAT[0] | {"context": None}), 'line 2: "context" is None'),
        (json.dumps(FLAT[0] | {"answers": "cats"}), "\"answers\" is 'cats'"),
        (json.dumps(FLAT[0] | {"answers": {"text": ["a"], "answer_start": []}}), "1 answers and 0 offsets"),
        (json.dumps(NESTED).replace('"6"', '"six"'), "article 1, paragraph 1, question 1: \"answer_start\" is 'six'"),
        (json.dumps(NESTED).replace("qas", "questions"), 'paragraph 1: "qas" is None'),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)
