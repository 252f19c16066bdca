"""Records that go through `datasets` to Parquet or Arrow give the tokens of their JSON."""

import json
import random

import datasets
import pytest

VALUES = {
    "string": ["Dover", "a/b é 猫", 'say "hi"', ""],
    "date": ["2024-01-05", "2024-03-09T10:30:00"],
    "number": [3, 2.5, -7],
    "boolean": [True, False],
    "array": [[1, 2], []],
    "object": [{"deep": {"n": 1}}, {"other": None}],
    "any": [None, "word", 4],
}
TEXTS = ["Hello", "42", "true", '{"a": 1}', "[1, 2]", " spaced\n", "猫 / é"]


def random_record(rng, variety):
    """With little variety, objects have the same keys, and are stored as structs and not as JSON."""
    kinds = sorted(rng.sample(sorted(VALUES), rng.randint(1, 3))) if variety else ["date", "number"]
    arguments = {kind: rng.choice(VALUES[kind]) for kind in kinds}
    properties = {kind: {"type": kind, "default": None} for kind in kinds}
    tool = {"name": "run", "description": "Runs.", "parameters": {"type": "object", "properties": properties}}
    call = {"name": "run", "arguments": json.dumps(arguments) if variety > 1 and rng.random() < 0.5 else arguments}
    answer = rng.choice(TEXTS)
    if variety > 1 and rng.random() < 0.5:
        answer = [{"type": "reasoning", "text": "so"}, {"type": "text", "text": answer}]
    messages = [{"role": "user", "content": rng.choice(TEXTS)}, {"role": "assistant", "content": answer}]
    if variety and rng.random() < 0.5:
        return {"messages": messages}
    messages[1:1] = [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": rng.choice([*TEXTS, {"ok": [1, "a/b"]}] if variety else TEXTS)},
    ][: 2 if variety else 1]
    if not variety:
        messages = [{"tool_calls": None} | message for message in messages]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}


@pytest.mark.parametrize("seed", range(12))
def test_the_tokens_are_those_of_the_json(prepared, tmp_path, seed):
    rng = random.Random(seed)
    records = [random_record(rng, seed % 3) for _ in range(rng.choice([2, 5, 30]))]
    expected = prepared(records)
    dataset = datasets.Dataset.from_json(str(tmp_path / "in.jsonl"), cache_dir=str(tmp_path / "cache"))
    dataset.to_parquet(tmp_path / "made")
    assert prepared((tmp_path / "made").read_bytes(), "in.parquet") == expected
    dataset.save_to_disk(tmp_path / "saved")
    assert prepared(next((tmp_path / "saved").glob("*.arrow")).read_bytes(), "in.arrow") == expected


def test_plain_messages_whose_contents_differ_in_type(prepared, tmp_path):
    contents = [*TEXTS, [{"type": "text", "text": "parts"}]]
    records = [{"messages": [{"role": role, "content": text} for role in ("user", "assistant")]} for text in contents]
    expected = prepared(records)
    datasets.Dataset.from_list(records, on_mixed_types="use_json").to_parquet(tmp_path / "made")
    assert prepared((tmp_path / "made").read_bytes(), "in.parquet") == expected
