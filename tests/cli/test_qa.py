import json
from pathlib import Path

import pytest
import transformers

from evenbatch.tasks import qa
from evenbatch.training import Settings, fit

from support.synthetic_documents import lines, pdf
from support.synthetic_qa import READER, encoder, squad

FLAGS = ["--model", READER, "--window", 16, "--stride", 4]


@pytest.mark.usefixtures("device")
def test_a_model_learns_and_finds_an_answer_a_million_characters_in(cli):
    train, test = squad(Path("train.json"), 400, longest=40), squad(Path("test.json"), 60, seed=1, longest=40)
    model, windows = encoder(Path("model")), ["--window", 32, "--stride", 16, "--json"]
    assert "would be random" in cli("qa", "evaluate", test, "--model", model, *windows).status
    flags = ["--out", "run", "--budget", 256, "--epochs", 4, "--lr", 0.005, "--validation", test]
    trained = cli("qa", "train", train, "--model", model, *flags, *windows).result
    scores = cli("qa", "evaluate", test, "--model", "run", *windows).result
    assert scores == trained["validation"]
    assert (scores["questions"], scores["answerable"]["f1"], scores["unanswerable"]["exact_match"]) == (60, 100, 100)
    assert not transformers.AutoModelForQuestionAnswering.from_pretrained("run", output_loading_info=True)[1][
        "missing_keys"
    ]

    Path("long.txt").write_text(("one" + " " * 37) * 25_000 + "Green two")
    found = cli("qa", "ask", "what?", "--context", "long.txt", "--model", "run", *windows).result
    assert (found["answer"], found["start"], found["end"], len(found["answers"])) == ("Green", 10**6, 10**6 + 5, 3)
    assert "the model takes 512" in cli("qa", "evaluate", test, "--model", "run", "--window", 600).status
    assert "lower --window" in cli("qa", "train", train, "--model", model, "--out", "other", "--budget", 20).status


@pytest.mark.parametrize(
    "paths", [["a.txt", "--context", "notes"], ["a.txt", "notes/b.md", "notes/old/c"], [".", "--context", "a.txt"]]
)
@pytest.mark.usefixtures("device")
def test_every_file_and_folder_is_asked(cli, paths):
    Path("notes/old").mkdir(parents=True)
    for name, text in {"a.txt": "one red two", "notes/b.md": "ten six blue", "notes/old/c": "green up"}.items():
        Path(name).write_text(text)
    found = cli("qa", "ask", "what?", "--context", *paths, *FLAGS, "--json").result["answers"]
    assert {(one["document"], one["answer"]) for one in found} == {
        ("a.txt", "red"),
        ("notes/b.md", "blue"),
        ("notes/old/c", "green"),
    }
    first = cli("qa", "ask", "what?", "--context", *paths, *FLAGS).out.splitlines()[0].split("\t")
    assert first[2:] == [found[0]["answer"], f"{found[0]['confidence']:.3f}", found[0]["document"]]


def test_a_question_that_is_also_a_path_is_answered_with_a_warning(cli):
    Path("what").mkdir()
    Path("a.txt").write_text("one red two")
    done = cli("qa", "ask", "what", "--context", "a.txt", *FLAGS, "--json")
    assert done.result["answer"] == "red" and "put a question before --context" in done.err
    assert "which is a path" in cli("qa", "ask", "--context", "what", "a.txt", *FLAGS).status


def test_a_pdfs_answer_is_printed_with_its_page_and_an_unreadable_document_stops_the_command(cli):
    Path("a.pdf").write_bytes(pdf(lines("one two"), lines("six red ten")))
    Path("b.txt").write_bytes("Renée".encode("cp1252"))
    assert "b.txt" in cli("qa", "ask", "what?", "--context", ".", *FLAGS).status
    columns = cli("qa", "ask", "what?", "--context", ".", "--skip-unreadable", "--top", 1, *FLAGS).out.split("\t")
    assert (columns[2], *columns[4:]) == ("red", "a.pdf", "page 2\n")


def test_a_run_that_was_stored_before_whole_words_were_sought_is_still_the_same_run(cli):
    Path("train.csv").write_text("question,context,answer\nwhat?,bored red,red\nwhat?,one,blue")
    questions = [qa.Question("", "what?", "bored red", ("red",), (2, 5)), qa.Question("", "what?", "one", ("blue",))]
    task = qa.QuestionTask(questions, *qa.load(encoder(Path("model"))), skip_unusable=True)
    stored = {name: task.identity()[name] for name in ("data", "model", "windows")}
    task.identity = lambda: stored
    fit(task, Settings(out="run", budget=4096, lr=5e-5))
    assert cli("qa", "train", "train.csv", "--model", "model", "--out", "run").status == 0
    assert "--skip-unusable" in cli("qa", "train", "train.csv", "--model", "model", "--out", "new").status


def test_predictions_are_written_with_or_without_gold_answers(cli):
    Path("new.csv").write_text("id,question,context\nq1,what?,one red two\nq2,what?,ten six Blue")
    assert "--predictions" in cli("qa", "evaluate", "new.csv", *FLAGS).status
    done = cli("qa", "evaluate", "new.csv", *FLAGS, "--predictions", "out.json", "--json")
    assert done.result == {"questions": 0, "unlabelled": 2}
    assert json.loads(Path("out.json").read_text()) == {"q1": "red", "q2": "Blue"}

    Path("old.csv").write_text("id,question,context,answer\nq1,what?,one red,«red»\nq2,what?,ten six,", "utf-8")
    done = cli("qa", "evaluate", "old.csv", *FLAGS, "--predictions", "out.json", "--language", "es", "--json")
    assert (done.result["exact_match"], done.result["language"]) == (100, "es")
    assert json.loads(Path("out.json").read_text()) == {"q1": "red", "q2": ""}

    Path("twice.csv").write_text("id,question,context\nq,what?,red\nq,what?,blue")
    assert "2 questions have the id 'q'" in cli("qa", "evaluate", "twice.csv", *FLAGS, "--predictions", "x").status
    command = ["qa", "evaluate", "new.csv", *FLAGS, "--predictions"]
    assert "is an input" in cli(*command, "./new.csv", "--overwrite").status
    assert "--overwrite" in cli(*command, "old.csv").status
    assert cli(*command, "old.csv", "--overwrite").status == 0


def test_a_threshold_is_tuned_and_predictions_carry_their_scores(cli):
    command = ["qa", "evaluate", squad(Path("dev.json"), 12), *FLAGS, "--json"]
    eager = cli(*command, "--no-answer-threshold", 99, "--predictions", "p.json", "--with-scores").result
    assert (eager["f1"], eager["best_f1"]) == (75, 100)
    threshold = eager["best_f1_threshold"]
    written = json.loads(Path("p.json").read_text())
    assert [name for name, best in written.items() if best["no_answer_score"] > threshold] == ["q0", "q4", "q8"]
    assert cli(*command, "--no-answer-threshold", threshold).result["f1"] == 100


def test_a_file_of_questions_is_asked_of_every_path_but_itself(cli):
    Path("notes").mkdir()
    for name, text in {"a.txt": "one red", "notes/b.txt": "blue ten", "notes/q.txt": "what?\r\n\r\ngreen?\r\n"}.items():
        Path(name).write_text(text)
    command = ["qa", "ask", "--questions", "notes/q.txt", "--context", "a.txt", "notes", *FLAGS]
    first, second = cli(*command, "--top", 9, "--json").result["questions"]
    assert (first["question"], second["question"]) == ("what?", "green?")
    assert {answer["document"] for answer in first["answers"]} == {"a.txt", "notes/b.txt"}
    lines = cli(*command, "--top", 1, "--no-answer-threshold", -99).out.splitlines()
    assert lines[::3] == ["what?", "green?"] and "(no answer)" in lines[1]
    assert "no question" in cli("qa", "ask", "--context", "a.txt", *FLAGS).status
