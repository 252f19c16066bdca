"""What toolkits mark as not to be learnt is not, and no part of a prompt goes unread."""

import pytest

from evenbatch.tasks import lm

from support.chats import END, chat

PAIR = {"prompt": "a", "completion": "b"}


def marked(**fields):
    return {"messages": [*chat("a"), {"role": "assistant", "content": "one two", **fields}]}


@pytest.mark.parametrize("mark", ["weight", "loss", "loss_scale", "loss_weight", "train", "training", "Loss"])
@pytest.mark.parametrize(("no", "yes"), [(False, True), (0.0, 1), ("False", None)])
def test_a_marked_turn_is_read_but_not_learnt(prepared, mark, no, yes):
    messages = chat("2+2?", "five", "Again.", "four")
    messages[0][mark], messages[1][mark], messages[3][mark] = no, no, yes
    ((text, targets),) = prepared([{"messages": messages}])
    assert "five" in text and targets == f"four{END}"


def test_xtuners_pairs_and_axolotls_segments(prepared):
    pairs = [{"system": "S", "input": "a", "output": "no", "output_with_loss": False}, {"input": "b", "output": "yes"}]
    segments = [{"label": False, "text": "Q "}, {"label": True, "text": "A"}]
    transcript = {"text": "said", "segments": [{"start": 0, "text": "said"}]}
    assert prepared([{"conversation": pairs}, {"segments": segments}, transcript]) == [
        (f"system:\nS\nuser:\na\nassistant:\nno{END}\nuser:\nb\nassistant:\nyes{END}\n", f"yes{END}"),
        ("Q A", "A"),
        (f"said{END}",) * 2,
    ]


def test_a_marked_stretch_of_an_answer_is_read_but_not_learnt(prepared):
    parts = [{"type": "text", "text": "one ", "train": False}, {"type": "text", "text": "two", "weight": 1}]
    details = [
        {"begin_offset": 0, "end_offset": 1, "train": False},
        {"begin_offset": 4, "end_offset": 6, "train": True},
    ]
    records = [marked(content=parts), marked(train_detail=details), marked(content=parts[:1]), marked(train_detail=[])]
    text = f"user:\na\nassistant:\none two{END}\n"
    assert prepared(records) == [(text, f"two{END}"), (text, f"two{END}"), (text, f"one two{END}")]
    assert "one" not in prepared([marked(content="three", reasoning_content=parts)])[0][1]


def test_a_rejected_answer_is_left_out_and_counted_but_a_texts_class_is_no_mark(prepared, tmp_path, caplog):
    rejected = [
        {"messages": chat("a", "no"), "label": False},
        PAIR | {"Label": "False"},
        PAIR | {"label": 0},
        {"instruction": "a", "output": "no", "kto_tag": False},
        marked(weight=0),
    ]
    kept = [PAIR | {"label": 1}, {"text": "bad", "label": False}, {"text": "dull", "label": 0}]
    assert [targets for _, targets in prepared(rejected + kept)] == [f"b{END}", f"bad{END}", f"dull{END}"]
    assert "no target: 5" in caplog.text
    assert lm.prepare(tmp_path / "in.jsonl", "bytes", tmp_path / "out").left_out == 5
    with pytest.raises(ValueError, match="All 5 records were left out"):
        prepared(rejected)


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"instruction": "Sum", "context": "1 2", "output": "b"}, "Sum\n\n1 2\n\n"),
        ({"instruction": "Sum", "context": "1", "instances": [{"input": "2", "output": "b"}]}, "Sum\n\n1\n\n2\n\n"),
        ({"system_prompt": "Be brief.", "instruction": "Sum", "output": "b"}, "Be brief.\n\nSum\n\n"),
        (PAIR | {"system": "Be brief."}, "Be brief.\n\na"),
        (PAIR | {"prompt": "Add 1 to this", "input": "1"}, "Add 1 to this\n\n1\n\n"),
        (PAIR | {"prompt": "Sum\nInput: 1\nOutput:", "instruction": "Sum", "input": "1"}, "Sum\nInput: 1\nOutput:"),
    ],
)
def test_every_part_of_a_prompt_is_used_once(prepared, record, prompt):
    assert prepared([record]) == [(f"{prompt}b{END}", f"b{END}")]


def test_the_parts_of_a_prompt_are_used_in_a_chat_too(prepared):
    expected = prepared([{"messages": [{"role": "system", "content": "S"}, *chat("a\n\nc", "b")]}])
    for record in (PAIR | {"input": "c"}, {"instruction": "a", "context": "c", "output": "b"}):
        assert prepared([record | {"system": "S"}], chat=True) == expected


@pytest.mark.parametrize("chosen", ["b", {"from": "gpt", "value": "b"}, chat("a", "b")])
def test_a_chat_that_ends_with_a_question_gets_its_chosen_answer(prepared, chosen):
    assert prepared([{"messages": chat("a"), "chosen": chosen, "rejected": "c"}]) == prepared([chat("a", "b")])


def test_ordinary_metadata_and_a_repeated_prompt_are_no_fault(prepared):
    metadata = {"prompt": "a", "prompt_id": "7", "source": "web", "score": 0.5, "split": "train", "images": []}
    assert prepared([marked() | metadata | {"chosen": chat("a", "b"), "constraints": ["x"]}]) == prepared([marked()])


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (marked(loss_scale=2), "loss_scale"),
        (marked(mask=True), "mask"),
        (marked(train_on_turn=False), "train_on_turn"),
        (marked(is_trainable=False), "is_trainable"),
        (marked(content=[{"text": "one two", "masked": True}]), "masked"),
        (marked(images=["a.png"]), "images"),
        (marked() | {"mask": "User"}, "mask"),
        (marked() | {"context": "A passage."}, "context"),
        (marked() | {"documents": [{"text": "A passage."}]}, "documents"),
        (PAIR | {"label": "maths"}, "label"),
        (PAIR | {"tools": [{"name": "add"}]}, "tools"),
        (PAIR | {"history": [["c", "d"]]}, "history"),
        ({"input_ids": [1, 2], "label_mask": [0, 1]}, "label_mask"),
    ],
)
def test_a_mark_or_a_prompt_that_is_not_understood_is_refused_until_it_is_ignored(prepared, record, field):
    with pytest.raises(ValueError, match=f"line 1: .*--ignore '?{field}"):
        prepared([record])
    assert prepared([record], ignore=[field])[0][1] in (f"one two{END}", f"b{END}", "\1\2")


def test_a_question_that_is_marked_to_be_learnt_is_refused(prepared):
    with pytest.raises(ValueError, match="'user' is marked to be learnt"):
        prepared([[{"role": "user", "content": "a", "loss": True}, chat("", "b")[1]]])


def test_splits_are_not_mixed(prepared):
    records = [{"text": "a", "split": split} for split in ("test", "dev", "Train")]
    assert len(prepared(records[:2])) == 2 and len(prepared(records, ignore="split")) == 3
    with pytest.raises(ValueError, match=r"line 3: .*held-out"):
        prepared(records)


@pytest.mark.parametrize(
    ("record", "usual"),
    [
        ({"instruction": "a", "context": "c", "response": "b"}, {"instruction": "a", "context": "c", "output": "b"}),
        (
            {"query": "a", "response": "b", "history": [["c", "d"]]},
            {"instruction": "a", "output": "b", "history": [["c", "d"]]},
        ),
        ({"question": "a", "answer": "b"}, {"instruction": "a", "output": "b"}),
        ({"prompt": "a", "response": "b"}, {"instruction": "a", "output": "b"}),
        ({"prompt": chat("a"), "response": "b"}, {"messages": chat("a", "b")}),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, PAIR),
        ({"chosen": chat("a", "b"), "rejected": chat("a", "c")}, {"messages": chat("a", "b")}),
        ({"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")}, {"messages": chat("a", "b")}),
    ],
)
def test_other_names_for_a_question_and_its_answer(prepared, record, usual):
    assert prepared([record]) == prepared([usual])


def test_a_text_of_no_weight_is_refused_and_a_score_is_not(prepared):
    assert len(prepared([{"text": "a", "weight": 0.7, "loss": 2.5}])) == 1
    with pytest.raises(ValueError, match="--ignore weight"):
        prepared([{"text": "a", "weight": 0}])


def test_a_short_prompt_inside_another_word_is_not_repeated(prepared):
    with pytest.raises(ValueError, match="--ignore 'context'"):
        prepared([marked() | {"context": "on"}])
