from pathlib import Path

import transformers

from support.synthetic_qa import encoder, squad


def test_a_model_learns_and_finds_an_answer_a_million_characters_in(cli):
    train, test = squad(Path("train.json"), 400, longest=40), squad(Path("test.json"), 60, seed=1, longest=40)
    model, windows = encoder(Path("model")), ["--window", 32, "--stride", 16, "--json"]
    untrained = cli("qa", "evaluate", test, "--model", model, *windows)
    assert untrained.result["f1"] < 50 and "random until trained" in untrained.err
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
