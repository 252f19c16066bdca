import numpy as np
import pytest
import torch

from evenbatch.tasks import qa
from evenbatch.tasks.qa import _answer
from evenbatch.tasks.qa._thresholds import best_thresholds
from evenbatch.training import evaluate

from support.synthetic_qa import READER, SHORT, reader, squad


@pytest.fixture(scope="module")
def loaded():
    return qa.load(READER)


def test_the_score_is_the_logit_of_no_answer_less_the_best_spans_and_the_threshold_cuts_there(loaded):
    with torch.no_grad():
        output = loaded[0](**loaded[1]("what?", "one red two", return_tensors="pt"))
    sums = output.start_logits[0, :, None] + output.end_logits[0]
    expected = float(sums[0, 0] - max(sums[first, last] for first in range(4, 7) for last in range(first, 7)))
    (best,) = qa.ask("what?", "one red two", *loaded, SHORT, top=1)
    assert best.no_answer_score == pytest.approx(expected, abs=1e-4)
    question = [qa.Question("q", "what?", "one red two")]
    for threshold, text in ((expected + 0.01, "red"), (best.no_answer_score, "red"), (expected - 0.01, "")):
        assert qa.ask("what?", "one red two", *loaded, SHORT, no_answer_threshold=threshold)[0].answer == text
        assert qa.predict(question, *loaded, SHORT, no_answer_threshold=threshold)[0].answer == text
    for options in ({"no_answer_threshold": float("nan")}, {"no_answer_threshold": 1, "unanswerable": False}):
        with pytest.raises(ValueError, match="threshold"):
            qa.predict(question, *loaded, SHORT, **options)


def test_the_best_threshold_is_the_first_that_scores_best_when_each_is_tried():
    rng = np.random.default_rng(0)
    for _ in range(8):
        gold = [("red one",) if rng.random() < 0.7 else () for _ in range(60)]
        texts = dict(enumerate(rng.choice(["red one", "red one", "red", "blue"], 60).tolist()))
        levels = {at: rng.normal(0 if answers else 3, 2) for at, answers in enumerate(gold)}
        questions = [qa.Question(str(at), "what?", "", answers) for at, answers in enumerate(gold)]
        spans = [qa.Answer(texts[at], 0, 1, 1, no_answer_score=levels[at]) for at in texts]
        result = best_thresholds(questions, spans, "squad")
        tried = {
            threshold: qa.scores(questions, [text * (levels[at] <= threshold) for at, text in texts.items()])
            for threshold in sorted(levels.values())
        }
        for name in ("exact_match", "f1"):
            best = max(tried, key=lambda threshold: round(tried[threshold][name], 9))
            assert result[f"best_{name}"] == pytest.approx(tried[best][name])
            assert best <= result[f"best_{name}_threshold"] < best + 2e-4


@pytest.mark.parametrize("trained", [True, False])
def test_the_best_threshold_as_it_is_printed_gives_the_best_f1(tmp_path, loaded, trained):
    """An untrained reader is best off never answering, and equal questions tie."""
    loaded = loaded if trained else qa.load(reader(tmp_path / "model"))
    questions = qa.read_questions(squad(tmp_path / "file", 24)) * 2
    first = evaluate(qa.AnswerTask(questions, *loaded, SHORT, no_answer_threshold=50), 64)
    tuned = qa.AnswerTask(questions, *loaded, SHORT, no_answer_threshold=round(first["best_f1_threshold"], 4))
    assert evaluate(tuned, 200)["f1"] == pytest.approx(first["best_f1"]) and first["best_f1"] > first["f1"]


def test_many_questions_go_through_one_plan_and_get_the_answers_that_each_gets_alone(loaded, monkeypatch):
    questions, texts = ["what?", "one up?", "what?"], {"a": "ten " * 20 + "red", "b": "", "c": "blue six"}
    alone = [qa.ask(question, texts, *loaded, SHORT, unanswerable=True) for question in questions]
    plans, predictions = [], _answer.predictions
    monkeypatch.setattr(_answer, "predictions", lambda *given: plans.append(1) or predictions(*given))
    at_once = qa.ask(iter(questions), texts, *loaded, SHORT, unanswerable=True)
    assert [[vars(answer) for answer in best] for best in at_once] == [
        [pytest.approx(vars(answer), abs=1e-4) for answer in best] for best in alone
    ]
    assert plans == [1] and qa.ask([], texts, *loaded, SHORT) == []
    with pytest.raises(ValueError, match=r"question\[1\] is empty"):
        qa.ask(["what?", " "], texts, *loaded, SHORT)
