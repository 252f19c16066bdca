import itertools

import numpy as np
import pytest
import torch

from evenbatch.tasks import qa

from support.synthetic_qa import COLOURS, FILLERS, READER, SHORT, encoder, reader


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    return qa.load(reader(tmp_path_factory.mktemp("encoder")))


def texts(seed, count):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(FILLERS + COLOURS, rng.integers(1, 40))) for _ in range(count)]


@torch.no_grad()
def every_answer(text, model, tokenizer):
    """Try every span of every window, and keep each that overlaps no better one."""
    words, spans, kept = text.split(), [], []
    for start in range(0, max(len(words) - 11, 0) + 4, 4):
        output = model(**tokenizer("what?", " ".join(part := words[start : start + 11]), return_tensors="pt"))
        for a, b in itertools.combinations_with_replacement(range(len(part)), 2):
            if b - a < 3:
                spans.append((float(output.start_logits[0, 4 + a] + output.end_logits[0, 4 + b]), start + a, start + b))
    for _, a, b in sorted(spans, reverse=True):
        if all(b < first or last < a for first, last in kept):
            kept.append((a, b))
    return [(len(" ".join([*words[:a], ""])), len(" ".join(words[: b + 1]))) for a, b in kept]


def test_a_documents_answers_are_the_best_spans_that_do_not_overlap_whatever_is_asked_with_it(untrained):
    documents = texts(0, 8)
    together = qa.ask("what?", documents, *untrained, SHORT, answer_length=3, top=1000, budget=50)
    assert [one.score for one in together] == sorted((one.score for one in together), reverse=True)
    assert 0 < sum(one.score for one in together) <= 1
    leaders = []
    for number, text in enumerate(documents):
        alone = qa.ask("what?", text, *untrained, SHORT, answer_length=3, top=1000)
        own = [one for one in together if one.document == number]
        assert [(one.start, one.end) for one in own] == every_answer(text, *untrained)
        assert all(text[one.start : one.end] == one.answer for one in own)
        assert [one.confidence for one in own] == pytest.approx([one.confidence for one in alone], rel=1e-4)
        leaders.append(alone[0].confidence)
    assert together[0].document == np.argmax(leaders)


def test_no_answer_wins_only_if_it_does_in_every_document():
    loaded, documents = qa.load(READER), {"a": "one two", "b": "", "c": "ten six up"}
    (nothing,) = qa.ask("what?", documents, *loaded, SHORT, top=1, unanswerable=True)
    (forced,) = qa.ask("what?", documents, *loaded, SHORT, top=1)
    assert (nothing.answer, nothing.document) == ("", None) and forced.confidence < 0.01 < 0.99 < nothing.confidence
    (found,) = qa.ask("what?", documents | {"d": "one red"}, *loaded, SHORT, top=1, unanswerable=True)
    assert (found.answer, found.document) == ("red", "d")


def test_questions_are_answered_in_bulk_as_they_are_one_by_one(untrained):
    questions = [qa.Question("", "what?", text) for text in texts(1, 6)]
    alone = [qa.ask("what?", one.context, *untrained, SHORT, top=1)[0].answer for one in questions]
    found = qa.predict([*questions, qa.Question("", "what?", "")], *untrained, SHORT)
    assert [one.answer for one in found] == [*alone, ""]


@pytest.mark.parametrize(
    ("context", "message"),
    [(" ", "is empty"), ([], "is empty"), ({"b": "a" * (2**24 + 1)}, "'b'.* Split it"), (READER, "read_documents")],
    ids=["blank", "none", "huge", "path"],
)
def test_a_context_that_cannot_be_read_is_refused(untrained, context, message):
    with pytest.raises((ValueError, TypeError), match=message):
        qa.ask("what?", context, *untrained)


def test_texts_that_share_a_name_are_refused(untrained):
    series = pytest.importorskip("pandas").Series(["one red", "two", "six"], index=[0, 1, 0])
    with pytest.raises(ValueError, match="2 texts under the name 0"):
        qa.ask("what?", series, *untrained, SHORT)


def test_a_question_that_is_cut_short_is_reported_once(untrained, caplog):
    qa.ask("one two what?", ["red", "blue"], *untrained, SHORT)
    assert "not read" not in caplog.text
    qa.ask("one two six what?", ["red", "blue"], *untrained, SHORT)
    assert "over 4 tokens, whose ends are not read: 1 (id 'one two six what?')" in caplog.text


def test_a_long_question_is_read_whole_or_refused(untrained):
    def size(words, **options):
        questions = [qa.Question("q", "one " * words, "red")]
        return qa.AnswerTask(questions, *untrained, qa.Windowing(**options)).sizes.tolist()

    assert size(192) == [192 + 4] and size(193, question_length=64) == [64 + 4]
    with pytest.raises(ValueError, match="Raise --window to 386, or pass --question-length 192"):
        size(193)
    assert size(193, length=386) == [193 + 4]


def test_an_encoder_with_no_trained_head_gives_no_answer(tmp_path):
    loaded = qa.load(encoder(tmp_path))
    with pytest.raises(ValueError, match="would be random"):
        qa.ask("what?", "red", *loaded)
    with pytest.raises(ValueError, match="would be random"):
        qa.predict([qa.Question("", "what?", "red")], *loaded)
