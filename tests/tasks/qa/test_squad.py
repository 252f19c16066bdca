import gzip
import json

import datasets
import pytest

from evenbatch.tasks import qa

from support.columnar import parquet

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
        json.dumps({"data": FLAT}).replace("}}, ", "}},\n"),
        json.dumps({"data": FLAT}).replace("}}, ", "}}\n,"),
        "\n".join(json.dumps({"paragraphs": [{"context": CONTEXT, "qas": [one]}]}) for one in QAS),
        "\n".join(json.dumps(one | {"data": [1]}) for one in FLAT),
        "\n\n".join(map(json.dumps, FLAT)),
    ],
)
def test_every_form_gives_the_same_questions(read, text, save):
    assert read(save(text)) == [
        qa.Question("1", "Who?", CONTEXT, ("cats",), (6, 10)),
        qa.Question("b", "Why?", CONTEXT),
    ]


def test_parquet_gives_the_questions_of_json_lines(read):
    records = [record | {"id": "a"} for record in FLAT]
    assert read(parquet(records)) == read("\n".join(map(json.dumps, records)))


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
        (json.dumps(FLAT[0] | {"answers": True}), '"answers" is True'),
        ("question,context\na,b", 'line 2: the question has no "answers".*--predictions'),
        ("question,context,answers\na,b,\"{'text': array(['b', ..., 'c'])}\"", "line 2: .* not a whole list"),
        ("question,context,answers\na,b,\"['b', 'c\"", "line 2: .* not a whole list"),
        (r"question,context,answers" "\n" r"a,b,['\q']", "line 2: .* not a whole list"),
        (json.dumps(FLAT[0] | {"answers": {"text": ["a"], "answer_start": []}}), "1 answers and 0 offsets"),
        (json.dumps(NESTED).replace('"6"', '"six"'), "article 1, paragraph 1, question 1: \"answer_start\" is 'six'"),
        (json.dumps(NESTED).replace("qas", "questions"), 'paragraph 1: "qas" is None'),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("method", ["to_csv", "to_parquet", "to_json"])
def test_what_datasets_writes_gives_its_questions(tmp_path, method, flatten):
    awkward = ["it's", '"so"', "both ' and \"", "a\\b\nc", "1990", "...", "dtype=x)", "图书馆", "k': [1]"] * 3
    context = " [] ".join(awkward)
    rows = [
        {"id": f"q{at}", "question": "Who?", "context": context}
        | {"answers": {"text": texts, "answer_start": [context.find(text) for text in texts]}}
        for at, texts in enumerate([awkward, [], *([text] for text in awkward[:9])])
    ]
    (tmp_path / "lines").write_text("\n".join(map(json.dumps, rows)))
    table = datasets.Dataset.from_list(rows)
    getattr(table.flatten() if flatten else table, method)(tmp_path / "made")
    found = qa.read_questions(tmp_path / "made")
    assert found == qa.read_questions(tmp_path / "lines")
    assert [list(one.answers) for one in found] == [row["answers"]["text"] for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "id,question,context,answer,answer_start\n1,Who?,['a'] b ['a'],['a'],8.0\n2,Why?,c,,\n",
        "My questions;;\r\n\r\nID;Question;Context;Answer Text;Answer Start\r\n"
        "1;Who?;['a'] b ['a'];['a'];8\r\n;;\r\n2;Why?;c;;",
        "id\tquestion\tcontext\tanswers\n"
        "1\tWho?\t['a'] b ['a']\t[{'text': \"['a']\", 'answer_start': 8}]\n2\tWhy?\tc\t[]",
    ],
)
def test_a_spreadsheet_has_an_answer_in_a_cell(read, text):
    assert read(text) == [qa.Question("1", "Who?", "['a'] b ['a']", ("['a']",), (8, 13)), qa.Question("2", "Why?", "c")]


def test_an_answer_with_no_offset_that_could_be_in_two_places_is_reported(read, caplog):
    assert [one.span for one in read("question,context,answer\na,b c b,c\na,b c b,b")] == [(2, 3), (0, 1)]
    assert "first of several occurrences: 1 (id 'line 3')" in caplog.text


@pytest.mark.parametrize("record", [FLAT[0], NESTED["data"][0], NESTED], ids=["flat", "article", "file"])
@pytest.mark.parametrize("line", [1, 2, 5])
@pytest.mark.parametrize("broken", [lambda text: text[:-1], lambda text: text[:30], lambda text: text + ","])
def test_a_json_error_names_its_line(read, record, line, broken):
    lines = [json.dumps(record)] * 5
    lines[line - 1] = broken(lines[line - 1])
    with pytest.raises(ValueError, match=f"line {line}: this is not valid JSON"):
        read("\n".join(lines))


def test_a_json_error_names_its_line_in_an_indented_file_and_after_a_very_long_line(read):
    lines = json.dumps(NESTED, indent=1).replace('"Why?"', "Why?").splitlines()
    with pytest.raises(ValueError, match=f"line {1 + ['Why?' in one for one in lines].index(True)}: this is not"):
        read("\n".join(lines))
    with pytest.raises(ValueError, match="line 3: this is not"):
        read("\n".join([json.dumps(FLAT[1] | {"context": "a" * 2**21}), json.dumps(FLAT[0]), "{"]))


@pytest.mark.parametrize(
    ("text", "labelled"),
    [
        ("question,context\na,b", [False]),
        ("question,context,answer\na,b,\nc,d,", [False, False]),
        ("question,context,answer\na,b,\nc,d,d", [True, True]),
        ("question,context,is_impossible\na,b,TRUE\nc,d,FALSE", [True, False]),
    ],
)
def test_a_question_whose_answers_are_not_given_is_not_taken_for_unanswerable(tmp_path, text, labelled):
    (tmp_path / "file").write_text(text)
    assert [one.labelled for one in qa.read_questions(tmp_path / "file", need_answers=False)] == labelled


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,context,answer\na,b,b\nc,,", 'line 3: "context" is empty.* merged'),
        ("question,context,answer\na,b,\nc,d,", "no question has an answer"),
        ("question,context,answer,is_impossible\na,b,b,false\nc,d,,false", 'line 3: .* is not "is_impossible"'),
        ("question,context,answer,split\na,b,b,train\nc,d,d,validation", "mixes train, validation"),
    ],
)
def test_a_table_that_would_teach_something_wrong_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_file_may_say_that_no_question_has_an_answer(read):
    assert read("question,context,answer,is_impossible\nWho?,Nobody.,,true")[0].labelled


@pytest.mark.parametrize(
    ("context", "answer", "start", "span"),
    [
        ("patented ten", "ten", "", (9, 12)),
        ("patented ten", "ten", 1, (9, 12)),
        ("patented ten", "ten", 2, (2, 5)),
        ("Ten patented", "ten", "", (0, 3)),
        ("Ten or ten", "ten", "", (7, 10)),
        ("patented", "ten", "", (2, 5)),
        ("1990 or 90", "90", "", (8, 10)),
        ("在图书馆 图书", "图书", "", (1, 3)),
    ],
)
def test_an_answer_is_sought_in_whole_words_first(read, context, answer, start, span):
    assert read(f"question,context,answer,answer_start\nq,{context},{answer},{start}")[0].span == span


def test_real_answers_with_no_offsets_are_inside_a_word_only_where_their_labellers_put_them(read, data):
    def is_inside(question):
        edges = (question.context[max(at - 1, 0) : at + 1] for at in question.span)
        return any(len(pair) == 2 and pair.isalnum() for pair in edges)

    labelled = qa.read_questions(data / "qa/squad1-train.json.gz")
    bare = read(json.dumps([{"question": q.question, "context": q.context, "answer": q.answers[0]} for q in labelled]))
    assert all(is_inside(gold) for gold, guessed in zip(labelled, bare, strict=True) if is_inside(guessed))
