import copy

import pytest
import torch
import transformers

from evenbatch.tasks import qa
from evenbatch.tasks.qa._task import labelled
from evenbatch.tasks.qa._windows import Encoded
from evenbatch.training import Settings, evaluate, fit

from support import synthetic_qa
from support.launch import on_ranks
from support.synthetic_qa import SHORT, encoder, reader, squad


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.long),
    ],
)
def test_windows_are_the_tokenizers_pairs_and_labels_hold_every_gold_answer(data, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for file in ("xquad.en", "xquad.zh", "squad2-small"):
        questions = qa.read_questions(data / f"qa/{file}.json.gz")
        encoded = Encoded(questions, tokenizer, qa.Windowing(question_length=200))
        windows, labels, left_out, _ = labelled(encoded, None)
        answered = set()
        for window, label in zip(windows, labels, strict=True):
            if label:
                start, end = encoded.characters_of(window.question, *label)
                one = questions[window.question]
                assert start <= one.span[0] and one.span[1] <= end and one.answers[0].strip() in one.context[start:end]
                assert window.start <= label[0] <= label[1] < window.stop
                answered.add(window.question)
        assert (left_out, len(answered)) == ([], sum(bool(one.answers) for one in questions))
        for number, one in list(enumerate(questions))[::20]:
            pair = tokenizer(one.question.strip(), one.context, truncation="only_second", max_length=384)
            assert encoded.sample(encoded.windows(number)[0])[0]["input_ids"].tolist() == pair.input_ids


@pytest.mark.parametrize(("family", "layout"), [("bert", "packed"), ("mpnet", "padded")])
def test_the_loss_and_gradient_are_the_models_own_on_each_window_alone(tmp_path, family, layout):
    model, tokenizer = qa.load(encoder(tmp_path, family))
    plain, questions = copy.deepcopy(model), qa.read_questions(squad(tmp_path / "file.json", 12))
    expected = 0
    for one in questions:
        inputs = tokenizer(one.question, one.context, return_tensors="pt")
        place = torch.tensor([inputs.char_to_token(one.span[0], sequence_index=1) if one.span else 0])
        expected += plain(**inputs, start_positions=place, end_positions=place).loss
    task = qa.QuestionTask(questions, model, tokenizer)
    loss, count = task.loss(task.batch(list(range(12)), None))
    assert (task.layout, count) == (layout, 12)
    (loss + expected).backward()
    torch.testing.assert_close(
        [loss, *(p.grad for p in model.parameters())],
        [expected, *(p.grad for p in plain.parameters())],
        atol=1e-4,
        rtol=1e-4,
    )


def test_answerless_windows_are_capped_and_no_answer_is_lost_between_windows(tmp_path, caplog):
    context = "one " * 30 + "red " * 10 + "two " * 30
    questions = [
        qa.Question("across", "what?", context, ("red",), (120, 159)),
        qa.Question("none", "what?", context),
        qa.Question("too long", "what?", context, ("one",), (0, 119)),
        qa.Question("absent", "what?", context, ("blue",)),
    ]
    model, tokenizer = qa.load(encoder(tmp_path))
    with pytest.raises(ValueError, match=r"2 questions .*'too long', 'absent'.* --skip-unusable"):
        qa.QuestionTask(questions, model, tokenizer, SHORT)
    with pytest.raises(ValueError, match="never to answer"):
        qa.QuestionTask(questions[1:2], model, tokenizer, SHORT)
    for cap, windows in ((None, 16 + 1 + 16), (3, 3 + 1 + 3), (0, 1 + 1)):
        task = qa.QuestionTask(questions, model, tokenizer, SHORT, answerless=cap, skip_unusable=True)
        assert (len(task.sizes), task.left_out) == (windows, ["too long", "absent"])
    batch = task.batch([0], None)
    first, last = batch["places"][0]
    assert tokenizer.decode(batch["inputs"]["input_ids"][0, first : last + 1]).split() == ["red"] * 10
    assert "Left out 2 of 4 questions" in caplog.text


def test_a_question_that_is_not_labelled_is_never_learnt_as_unanswerable(tmp_path):
    with pytest.raises(ValueError, match="'a' is not labelled"):
        qa.QuestionTask([qa.Question("a", "what?", "red", labelled=False)], *qa.load(encoder(tmp_path)))


def test_a_validation_question_is_not_trained_on_but_others_of_its_context_are(tmp_path):
    loaded, context = qa.load(encoder(tmp_path)), "one red " * 9
    questions = [qa.Question("", text, context, ("red",), (4, 7)) for text in ("what?", "one?")]
    task = qa.QuestionTask(questions, *loaded, SHORT)
    scoring = qa.AnswerTask([qa.Question("", " What?", context.strip(), ("red",))], *loaded, SHORT)
    result = fit(task, Settings(budget=64), validation=scoring)
    assert result.held_out == result.samples == len(task.sizes) / 2


def test_each_question_counts_once_on_any_ranks(tmp_path):
    arguments = squad(tmp_path / "file.json", 21, longest=40), reader(tmp_path / "model")
    alone, _ = found = synthetic_qa.answered(*arguments)
    assert [alone["questions"], alone["answerable"]["questions"], alone["unanswerable"]["questions"]] == [21, 15, 6]
    assert on_ranks(2, synthetic_qa.answered, *arguments) == [found] * 2


def test_a_real_reader_answers_real_questions(data):
    """The first few. benchmarks/ scores them all."""
    loaded = qa.load("distilbert/distilbert-base-cased-distilled-squad")
    assert evaluate(qa.AnswerTask(qa.read_questions(data / "qa/xquad.en.json.gz")[::100], *loaded), 1024)["f1"] > 65
    (best,) = qa.ask("Where does Zoë live?", "😀 Zoë lives in Kraków, with two cats.", *loaded, top=1)
    assert (best.answer, best.start, best.end) == ("Kraków", 15, 21)

    texts = {"fruit": "Bananas.", "deal": "After long talks, Maria Lopez and her lawyer signed the contract in May."}
    (wrong,) = qa.ask("Who signed the contract?", texts["fruit"], *loaded, top=1)
    found = qa.ask("Who signed the contract?", texts, *loaded, top=20)
    assert (found[0].document, found[0].answer[:11]) == ("deal", "Maria Lopez")
    assert wrong.confidence < 0.1 and found[0].confidence > 0.8 and wrong.score > 0.9
    assert next(one.confidence for one in found if one.document == "fruit") == pytest.approx(wrong.confidence, abs=1e-4)
