import numpy as np
import pytest
from torchmetrics.functional.text import squad as squad_score

from evenbatch.tasks import qa


def scored(gold, answer, language=None):
    found = qa.scores([qa.Question("", "", "", tuple(gold))], [answer], language=language)
    return found["exact_match"], found["f1"]


def test_scores_are_those_of_torchmetrics():
    rng, pieces = np.random.default_rng(0), ["The cat", "a cat,", "dog's", "an-ant", "猫", "theatre"]
    for _ in range(300):
        answer, *gold = (" ".join(rng.choice(pieces, rng.integers(1, 4))) for _ in range(rng.integers(2, 5)))
        expected = squad_score({"id": "", "prediction_text": answer}, {"id": "", "answers": {"text": gold}})
        assert scored(gold, answer, "squad") == pytest.approx((expected["exact_match"].item(), expected["f1"].item()))


@pytest.mark.parametrize(
    ("gold", "answer", "score"),
    [((), "", 100), ((), "the", 100), ((), "cat", 0), (("cat",), "", 0), (("cat", "a"), "", 0)],
)
def test_no_answer_is_scored_as_in_squad_2(gold, answer, score):
    assert scored(gold, answer) == (score, score)


@pytest.mark.parametrize(
    ("language", "gold", "answer", "exact", "f1"),
    [
        ("squad", "图书馆", "图书馆。", 0, 0),
        ("zh", "图书馆", "图书馆。", 100, 100),
        ("ZH-cn", "图书馆", "在图书馆", 0, 85.71),
        ("zh", "1990年", "1990", 0, 66.67),
        ("ja", "としょかん", "「としょかんで」", 0, 90.91),
        ("th", "แมว", "แมวดำ", 0, 75),
        ("de", "„der Hund“", "einem Hund", 100, 100),
        ("es", "¿el gato?", "the gato", 0, 66.67),
        ("vi", "cái bàn", "bàn", 100, 100),
        ("ar", "الكتاب", "كتاب", 100, 100),
        ("hi", "किताब।", "किताब", 100, 100),
        ("en", "the", "a", 100, 0),
        ("other", "«a été»", "été", 0, 66.67),
    ],
)
def test_a_language_is_scored_as_in_mlqa(language, gold, answer, exact, f1):
    assert scored([gold], answer, language) == pytest.approx((exact, f1), abs=0.01)


@pytest.mark.parametrize(
    ("question", "gold", "language"),
    [
        ("哪里", ["图书馆", "1990"], "zh"),
        ("", ["図書館で"], "ja"),
        ("どこ", ["図書館"], "ja"),
        ("", ["แมว"], "th"),
        ("", ["الكتاب"], "ar"),
        ("", ["किताब"], "hi"),
        ("", ["«chat»"], "other"),
        ("", ["café", "1990\u201391"], None),
        ("", ["北京", *["Beijing"] * 4], None),
    ],
)
def test_the_answers_script_picks_the_rule_and_the_result_names_it(question, gold, language):
    result = qa.scores([qa.Question("", question, "", (text,)) for text in gold], gold)
    assert (result["rule"], result.get("language")) == ("MLQA" if language else "SQuAD", language)


def test_an_unknown_language_is_refused():
    with pytest.raises(ValueError, match=r"'cn'\. Pass one of .* zh"):
        scored(["a"], "a", "cn")


def test_real_chinese_answers_with_other_edges_are_scored_by_their_characters(data):
    questions = qa.read_questions(data / "qa/xquad.zh.json.gz")
    plain = [one for one in questions if all("\u4e00" <= letter <= "\u9fa5" for letter in one.answers[0])]
    answers = [one.answers[0][1:] + "。" for one in plain]
    expected = [200 * (len(one.answers[0]) - 1) / (2 * len(one.answers[0]) - 1) for one in plain]
    assert len(plain) > 500 and qa.scores(plain, answers, language="zh")["f1"] == pytest.approx(np.mean(expected))
    assert qa.scores(questions, [one.answers[0] + "。" for one in questions])["exact_match"] == 100
    for name in ("xquad.en", "squad1-train", "squad2-small"):
        english = qa.read_questions(data / f"qa/{name}.json.gz")
        assert qa.scores(english, [""] * len(english))["rule"] == "SQuAD"


def test_answers_of_the_wrong_type_are_refused():
    with pytest.raises(TypeError, match="tuple of strings"):
        qa.Question("1", "Where?", "In Paris.", "Paris")
    with pytest.raises(TypeError, match="Pass texts"):
        qa.scores([qa.Question("1", "Where?", "In Paris.", ("Paris",))], [qa.Answer("Paris", 3, 8, 1.0)])
