import csv
import io
import json

import pytest

from support.chats import END, chat
from support.columnar import parquet

ALPACA = {"system": "Be brief.", "history": [["Name one.", "Six"]], "instruction": "Add", "input": "1", "output": "7"}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'
TOOL = {"name": "add", "description": "Adds."}


def openai(name="add", arguments='{"a": 2}'):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [*chat("2?"), calling, {"role": "tool", "tool_call_id": "c1", "content": "reply"}, chat("", "Two")[1]]


def as_csv(records, **dialect):
    rows = csv.DictWriter(out := io.StringIO(), list({name: 0 for record in records for name in record}), **dialect)
    rows.writeheader()
    rows.writerows({k: v if isinstance(v, str | bool) else json.dumps(v) for k, v in one.items()} for one in records)
    return out.getvalue()


def test_openais_and_sharegpts_tool_calls_are_the_same_targets(prepared, caplog):
    turns = {"human": "2?", "function_call": CALL.split("\n")[1], "observation": "reply", "gpt": "Two"}
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns.items()]}
    one, other = prepared(
        [
            {"messages": openai(), "tools": [{"type": "function", "function": TOOL}]},
            sharegpt | {"tools": json.dumps([TOOL])},
        ]
    )
    assert one == other and one[1] == f"{CALL}{END}Two{END}"
    assert "reply" in one[0] and "Adds." in one[0]
    assert "not used" not in caplog.text


def test_alpacas_system_and_history_are_kept(prepared, caplog):
    assert prepared([ALPACA]) == [(f"Be brief.\n\nName one.\n\nSix{END}\n\nAdd\n\n1\n\n7{END}", f"Six{END}7{END}")]
    messages = [{"role": "system", "content": "Be brief."}, *chat("Name one.", "Six", "Add\n\n1", "7")]
    assert prepared([ALPACA, {"prompt": "a", "completion": "b"}], chat=True) == prepared(
        [{"messages": messages}, {"messages": chat("a", "b")}]
    )
    assert "not used" not in caplog.text


def test_records_of_ids_keep_their_masks_and_lose_their_padding(prepared):
    records = [
        {"input_ids": [*b"all"]},
        {"input_ids": [*b"qa", 0], "labels": [-100, 97, 0], "attention_mask": [1, 1, 0], "text": "unused"},
        {"input_ids": [*b"qqa"], "completion_mask": [0, 0, 1]},
    ]
    assert prepared(records) == [("all", "all"), ("qa", "a"), ("qqa", "a")]


RECORDS = [
    {"text": 'a, "b"\nc'},
    {"messages": openai()},
    {"messages": openai("other", {"b": "x"}), "label": True},
    {"messages": chat("a", "no"), "label": False},
    {"prompt": "[1]", "completion": "2"},
    ALPACA,
    {"input_ids": [1, 2], "labels": [-100, 2]},
]


@pytest.mark.parametrize(("name", "separator"), [("in.csv", ","), ("in.CSV", ";"), ("in.tsv", "\t"), ("in.txt", ",")])
def test_a_table_gives_the_tokens_of_json_lines(prepared, name, separator):
    assert prepared(as_csv(RECORDS, delimiter=separator).encode("utf-8-sig"), name) == prepared(RECORDS)


def test_a_table_may_have_a_title_and_one_column(prepared):
    assert prepared("My data\n\nText\nfirst\n\nsecond\n", "in.csv") == prepared([{"text": "first"}, {"text": "second"}])


def test_parquet_does_not_give_one_call_the_arguments_of_another(prepared, tmp_path):
    records = [RECORDS[0], {"messages": openai("add", {"a": 2})}, *RECORDS[2:]]
    assert prepared(parquet(records), "in.parquet") == prepared(records)


def test_a_line_or_a_file_may_be_a_bare_list_of_messages(prepared):
    chats = [chat("3+4?", "seven"), chat("2+6?", "eight")]
    expected = prepared([{"messages": messages} for messages in chats])
    assert prepared(chats) == prepared(chats, "in.txt") == prepared(json.dumps(chats, indent=1)) == expected
    assert prepared(chats[:1]) == expected[:1]


def test_parts_of_a_call_and_of_a_reply_are_read_but_a_reply_that_is_data_is_kept_whole(prepared):
    call = {"type": "tool_call", "value": '{"name": "add", "arguments": {"a": 2}}'}
    reply = {"role": "tool", "content": [{"type": "text", "value": "reply"}]}
    assert prepared([[*chat("2?", [call]), reply, chat("", "Two")[1]]]) == prepared([{"messages": openai()}])
    hits = [{"title": "Tides", "text": "High"}]
    assert json.dumps(hits) in prepared([[*chat("2?", [call]), reply | {"content": hits}]])[0][0]


def test_each_unused_field_is_named_once(prepared, caplog):
    messages = [*chat("a"), {"role": "assistant", "content": "b", "model": "m"}]
    prepared([{"messages": messages, "id": number, "rejected": "c", "note": None} for number in range(3)])
    assert caplog.messages == ["These fields were not used: 'messages.model', 'id', 'rejected'."]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, '"weight" is 0.5'),
        ({"messages": openai(arguments="{broken")}, "that are a JSON object"),
        ({"messages": chat("a", "b"), "tools": "none"}, '"tools" is'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "has the type 'image'"),
        ({"messages": chat("a", [{"type": "refusal", "text": "b"}])}, "has the type 'refusal'"),
        ({"messages": chat("a", ["b", {"type": "thinking", "thinking": "c"}])}, "in that order"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "list of pairs"),
        ({"input_ids": [1, 300]}, "has 300, which the tokenizer lacks"),
        ({"input_ids": [[1, 2]]}, "one list of whole numbers"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "not shifted"),
        ({"input_ids": [1, 2], "labels": [1]}, "one for each token"),
    ],
)
def test_a_bad_record_is_named(prepared, record, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        prepared([record])


def test_a_table_of_unknown_columns_is_not_taken_for_text(prepared):
    with pytest.raises(ValueError, match=r"asked,said.*--column"):
        prepared("asked,said\na,b\n", "in.csv")
