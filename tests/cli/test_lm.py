import json
import os
from pathlib import Path

import pytest
import transformers

from support.launch import python, torchrun

TRAIN = ("lm", "train", "tokens", "--model", "tiny", "--budget", 256, "--json")


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def _tokens(cli):
    pairs = [("France", "Paris"), ("Peru", "Lima"), ("Burkina Faso", "Ouagadougou")] * 12
    turns = [[{"role": "user", "content": ask}, {"role": "assistant", "content": answer}] for ask, answer in pairs]
    Path("chat.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in turns))
    assert (
        cli("lm", "prepare", "chat.jsonl", "--tokenizer", "bytes", "--out", "tokens", "--json").result["documents"]
        == 36
    )


def test_tiny_learns_its_answers_and_loads_with_transformers(cli):
    trained = cli(*TRAIN, "--out", "run", "--steps", 90, "--validation", "tokens").result
    evaluated = cli("lm", "evaluate", "tokens", "--model", "run", "--json").result
    assert (trained["steps"], len(losses("run")), evaluated["targets"]) == (90, 90, 12 * (6 + 5 + 12))
    assert trained["validation"]["loss"] == pytest.approx(evaluated["loss"], abs=1e-5) and evaluated["loss"] < 0.2
    assert cli("lm", "generate", "Burkina Faso", "--chat", "--model", "run").out == "Ouagadougou\n"
    model, tokenizer = (
        kind.from_pretrained("run") for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    prompt = "user:\nPeru\nassistant:\n"
    plain = tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"))[0], skip_special_tokens=True)
    assert plain == prompt + "Lima" == cli("lm", "generate", prompt, "--model", "run", "--json").result["text"]
    assert cli("lm", "train", "tokens", "--model", "run", "--out", "more", "--json").result["loss"] < 0.2


def test_two_processes_train_as_one_that_accumulates(cli):
    cli(*TRAIN, "--out", "one", "--epochs", 2, "--accumulate", 2)
    done = torchrun(2, "-m", "evenbatch", *TRAIN, "--out", "two", "--epochs", 2)
    assert json.loads(done.stdout)["steps"] == len(losses("one")) > 4
    assert losses("two") == pytest.approx(losses("one"), abs=1e-4)


def test_a_run_of_other_tokens_with_the_same_sizes_is_refused(cli):
    cli(*TRAIN, "--out", "run", "--steps", 1)
    Path("chat.jsonl").write_text(Path("chat.jsonl").read_text().replace("Lima", "Rome"))
    cli("lm", "prepare", "chat.jsonl", "--tokenizer", "bytes", "--out", "tokens")
    assert "other data" in cli(*TRAIN, "--out", "run").status
    Path("run/config.json").unlink()
    assert "has not finished" in cli("lm", "generate", "a", "--model", "run").status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prepare missing.txt --tokenizer bytes --out x", "missing.txt: No such file"),
        ("prepare chat.jsonl --tokenizer . --out x", "holds no tokenizer"),
        ("prepare chat.jsonl --tokenizer bytes --out missing/x", "cannot be written"),
        ("train missing --model tiny --out x", "missing: No such file"),
        ("train chat.jsonl --model tiny --out x", "run lm prepare"),
        ("train tokens --model ./no/such/folder --out x", "cannot be loaded"),
        ("train tokens --model tiny --out x --context 64 --budget 32", "does not fit --budget"),
        ("train tokens --model tiny --out x --context 99999", "the model takes 8,192"),
        ("train tokens --model tiny --out tokens", "cannot be written"),
        ("generate a --model tiny --temperature -1", "temperature is -1"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, arguments, message):
    assert message in cli("lm", *arguments.split()).status
    assert sorted(os.listdir()) == ["chat.jsonl", "tokens"]  # noqa: PTH208


def test_without_torch_the_message_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; from evenbatch.cli import main; main()"
    assert python("-c", script, *TRAIN, "--out", "x", check=False).stderr.endswith('pip install "evenbatch[lm]"\n')
    assert "evenbatch[lm]" in (done := python("-c", script, "demo")).stderr and "step efficiency" in done.stdout
