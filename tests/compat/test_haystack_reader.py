import json
import re
from pathlib import Path

import pytest

from evenbatch.compat import haystack as hs
from evenbatch.tasks import qa

from support.haystack_fixture import WINDOWS, results
from support.synthetic_qa import READER, encoder, squad


def test_a_folder_that_haystack_saved_gives_haystacks_results():
    expected = json.loads((READER / "results.json").read_text())
    for result in expected:
        result["no_ans_gap"] = pytest.approx(result["no_ans_gap"], abs=1e-4)
        for answer in result["answers"]:
            answer["score"] = pytest.approx(answer["score"], abs=1e-4)
            for name in answer["document_ids"] or ():  # Haystack adds a document's own meta only in `run`
                answer["meta"]["page_number"] = int(name)
    assert results(hs.FARMReader, hs.Document, READER) == expected


def test_the_tutorial_trains_saves_loads_and_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    squad(Path("train.json"), 300)
    squad(Path("test.json"), 20, seed=1)
    reader = hs.FARMReader(model_name_or_path=str(encoder(Path("encoder"))), use_gpu=True, **WINDOWS)
    stopping = hs.EarlyStopping(metric="f1", mode="max", patience=9, save_dir="best")
    more = {"dev_split": 0.1, "evaluate_every": 40, "early_stopping": stopping, "use_amp": True}
    reader.train(data_dir=".", train_filename="train.json", use_gpu=True, n_epochs=4, learning_rate=0.005, **more)
    assert stopping.best_so_far == 1
    reader.save(Path("my_model"))
    for folder in ("my_model", "saved_models/Bert", "best"):
        (answer,) = hs.FARMReader(folder, **WINDOWS).predict_on_texts("what?", ["one two", " ", "up red"], 1)["answers"]
        assert (answer.answer, answer.document_ids) == ("red", [hs.Document("up red").id])
    scores = reader.eval_on_file(".", "test.json")
    assert (scores["EM"], scores["top_n"], scores["Total_text_answer"], scores["Total_no_answer"]) == (100, 4, 15, 5)


def test_the_metrics_count_the_best_answer_and_the_best_few(tmp_path):
    rows = ["what?,one red,red", "what?,one red,one red", "what?,one two,", "what?,blue ten,"]
    (tmp_path / "file").write_text("\n".join(["question,context,answer", *rows]))
    scores = hs.FARMReader(READER, **WINDOWS).eval_on_file(tmp_path, "file")
    expected = {
        "EM": 50,
        "f1": 200 / 3,
        "top_n_accuracy": 100,
        "top_n": 4,
        "Total_text_answer": 2,
        "Total_no_answer": 2,
    }
    expected |= {"EM_text_answer": 50, "f1_text_answer": 250 / 3, "top_n_accuracy_text_answer": 100}
    expected |= {"top_n_EM_text_answer": 50, "top_n_f1_text_answer": 250 / 3}
    assert scores == pytest.approx(expected | {"EM_no_answer": 50, "f1_no_answer": 50, "top_n_accuracy_no_answer": 100})


def test_no_documents_give_no_answer_and_strings_are_not_documents():
    reader = hs.FARMReader(READER, return_no_answer=True, **WINDOWS)
    assert [(one.answer, one.score) for one in reader.predict("what?", [])["answers"]] == [("", 1)]
    with pytest.raises(TypeError, match="predict_on_texts"):
        reader.predict("what?", ["red"])
    document = hs.Document.from_dict({"content": "red", "name": "a", "id": 7})
    assert hs.Document.from_dict(document.to_dict()) == hs.Document("red", id="7", meta={"name": "a"})


@pytest.mark.long
def test_the_manuals_examples_run_with_a_real_model(data, tmp_path, monkeypatch):
    """The page marks them `py`, since the test of all pages must not download."""
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/question-answering.md").read_text(encoding="utf-8")
    Path("train.json").write_text(re.findall(r"```csv\n(.*?)```", page, re.DOTALL)[0])
    first, second = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    exec(first + second, {})
    assert Path("my_model/config.json").exists()


def test_settings_that_a_script_puts_on_the_head_act_as_the_arguments_do():
    arguments = {"no_ans_boost": 3.0, "context_window_size": 6, "top_k_per_sample": 3, "use_confidence_scores": False}
    built, changed = hs.FARMReader(READER, **arguments, **WINDOWS), hs.FARMReader(READER, **WINDOWS)
    asked = "what?", ["one two red six up", "blue ten"]
    assert changed.predict_on_texts(*asked) != built.predict_on_texts(*asked)
    head = changed.inferencer.model.prediction_heads[0]
    head.no_ans_boost, head.context_window_size, head.n_best_per_sample = 3.0, 6, 3
    head.use_confidence_scores_for_ranking = False
    assert changed.predict_on_texts(*asked) == built.predict_on_texts(*asked)
    head.duplicate_filtering = 5
    with pytest.raises(ValueError, match="duplicate_filtering=5"):
        changed.predict_on_texts(*asked)


def test_early_stopping_scores_the_dev_file_as_the_reader_does(tmp_path):
    file, reader = squad(tmp_path / "file", 8), hs.FARMReader(READER, no_ans_boost=1000, **WINDOWS)
    stopping = hs.EarlyStopping(metric="f1", mode="max")
    train = squad(tmp_path / "train", 8, seed=1)
    reader.train(tmp_path, train, file, n_epochs=1, learning_rate=0, save_dir=tmp_path / "out", early_stopping=stopping)
    assert stopping.eval_values == [reader.eval_on_file(tmp_path, file)["f1"] / 100] == [0.25]


@pytest.mark.parametrize("kept", [[], ["tokenizer_config.json"]])
@pytest.mark.parametrize("load", [hs.FARMReader, qa.load])
def test_a_folder_with_no_vocabulary_is_refused(tmp_path, load, kept):
    for path in encoder(tmp_path).iterdir():
        if path.name not in ("config.json", "model.safetensors", *kept):
            path.unlink()
    with pytest.raises(ValueError, match="has no tokenizer"):
        load(tmp_path)


def test_the_reader_refuses_what_the_commands_do_and_scores_chinese_by_its_characters(tmp_path):
    with pytest.raises(ValueError, match="would be random"):
        hs.FARMReader(encoder(tmp_path / "encoder")).predict_on_texts("what?", ["red"])
    reader = hs.FARMReader(READER, **WINDOWS)
    (tmp_path / "zh").write_text("question,context,answer\nwhat?,one red two,red色", "utf-8")
    assert reader.eval_on_file(tmp_path, "zh")["f1"] == pytest.approx(200 / 3)
    (tmp_path / "train").write_text("question,context,answer\nwhat?,one red,red\nwhat?,one two,blue")
    with pytest.raises(ValueError, match="skip_unusable=True"):
        reader.train(tmp_path, "train", save_dir=tmp_path / "out")


def test_training_replaces_neither_the_model_that_it_starts_from_nor_one_that_is_no_reader(tmp_path):
    trained = hs.FARMReader(READER, **WINDOWS)
    trained.save(tmp_path / "start")
    trained, file = hs.FARMReader(tmp_path / "start", **WINDOWS), squad(tmp_path / "file", 4)
    for folder, message in ((tmp_path / "start", "is the model that"), (encoder(tmp_path / "other"), "is no reader")):
        with pytest.raises(ValueError, match=message):
            trained.train(tmp_path, file, save_dir=folder)
    for _ in range(2):
        trained.train(tmp_path, file, n_epochs=1, save_dir=tmp_path / "out")
