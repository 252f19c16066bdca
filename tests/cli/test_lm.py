import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
import transformers
from fine_tuning import with_tools_as_text
from peft import AutoPeftModelForCausalLM, PeftModel

from evenbatch.tasks import lm
from evenbatch.training import Settings, fit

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
    Path("held.jsonl").write_text(
        json.dumps([{"role": "user", "content": "Peru?"}, {"role": "assistant", "content": "Lima"}])
    )
    lm.prepare("held.jsonl", "bytes", "held")


@pytest.mark.usefixtures("device")
def test_tiny_learns_its_answers_and_loads_with_transformers(cli):
    trained = cli(*TRAIN, "--out", "run", "--steps", 90, "--validation", "held").result
    validated = cli("lm", "evaluate", "held", "--model", "run", "--json").result
    evaluated = cli("lm", "evaluate", "tokens", "--model", "run", "--json").result
    assert (trained["steps"], len(losses("run")), evaluated["targets"]) == (90, 90, 12 * (6 + 5 + 12))
    assert trained["validation"]["loss"] == pytest.approx(validated["loss"], abs=1e-5) and evaluated["loss"] < 0.2
    assert cli("lm", "generate", "Burkina Faso", "--chat", "--model", "run").out == "Ouagadougou\n"
    model, tokenizer = (
        kind.from_pretrained("run") for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    prompt = "user:\nPeru\nassistant:\n"
    plain = tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"))[0], skip_special_tokens=True)
    assert plain == prompt + "Lima" == cli("lm", "generate", prompt, "--model", "run", "--json").result["text"]
    assert cli("lm", "train", "tokens", "--model", "run", "--out", "more", "--json").result["loss"] < 0.2


def test_show_marks_the_targets(cli):
    assert cli("lm", "show", "tokens", "--documents", 1).out.splitlines() == [
        "--- Document 1: 31 tokens",
        "user:",
        "France",
        "assistant:",
        "⟦Paris<|endoftext|>⟧",
    ]
    Path("text.txt").write_text("猫\x1b[2J and more", encoding="utf-8")
    cli("lm", "prepare", "text.txt", "--tokenizer", "bytes", "--out", "text")
    assert cli("lm", "show", "text", "--max-tokens", 7).out.endswith("of which 7 are shown\n⟦猫?[2J⟧\n")
    Path("text.txt").write_text(typed := "10\u00a0km, \u0645\u06cc\u200c\u0631\u0648\u0645", encoding="utf-8")
    cli("lm", "prepare", "text.txt", "--tokenizer", "bytes", "--out", "text")
    assert typed[1:] in cli("lm", "show", "text").out


def test_held_out_chats_are_left_out_of_training(cli):
    Path("held.jsonl").write_text(Path("chat.jsonl").read_text().splitlines()[1])
    cli("lm", "prepare", "held.jsonl", "--tokenizer", "bytes", "--out", "held")
    result = cli(*TRAIN, "--out", "run", "--validation", "held").result
    assert (result["samples"], result["held_out"]) == (24, 12)


def test_a_long_chat_is_whole_unless_a_stored_run_cut_it(cli):
    Path("long.jsonl").write_text(
        "\n".join(json.dumps({"prompt": "q" * size, "completion": "a"}) for size in (9, 4200))
    )
    cli("lm", "prepare", "long.jsonl", "--tokenizer", "bytes", "--out", "long")
    train = ("lm", "train", "long", "--model", "tiny", "--json")
    assert cli(*train, "--out", "run").result["samples"] == 2
    assert "Pass --budget 4201, or --context 4096" in cli(*train, "--out", "small", "--budget", 4096).status
    task = lm.LanguageTask("long", *lm.load("tiny"), context=2048)
    identity = {name: value for name, value in task.identity().items() if name != "chats cut"}
    task.identity = lambda: identity
    fit(task, Settings(budget=4096, lr=0.002, out="old"))
    assert [cli(*train, "--out", "old", "--epochs", epochs).result["left_out"] for epochs in (2, 3)] == [1, 1]


@pytest.mark.parametrize("base", ["tiny", "base"])
def test_an_adapter_is_trained_resumed_and_loaded(cli, base):
    cli(*TRAIN, "--out", "base", "--steps", 2)
    train = (*TRAIN[:4], base, *TRAIN[5:], "--lora", 4, "--lr", 0.01, "--recompute", "--validation", "held")
    cli(*train, "--out", "run", "--steps", 2)
    trained = cli(*train, "--out", "run", "--steps", 6, "--keep-best").result
    assert trained["best"]["step"] == 6 and losses("run")[-1] < losses("run")[0] - 0.1
    assert not Path("run/model.safetensors").exists()
    evaluated = cli("lm", "evaluate", "held", "--model", "run", "--json").result
    assert evaluated["loss"] == pytest.approx(trained["validation"]["loss"], abs=1e-5)
    assert cli("lm", "train", "tokens", "--model", "run", "--out", "more", "--steps", 1).status == 0
    assert cli("lm", "evaluate", "held", "--model", "more", "--json").result["loss"] < evaluated["loss"]
    assert "of rank 4, not 8" in cli("lm", "train", "tokens", "--model", "run", "--out", "x", "--lora", 8).status

    plain = transformers.AutoModelForCausalLM.from_pretrained({"tiny": "run/base", "base": "base"}[base])
    model, tokenizer = PeftModel.from_pretrained(plain, "run"), transformers.AutoTokenizer.from_pretrained("run")
    text = tokenizer.decode(model.generate(**tokenizer("user", return_tensors="pt"), max_new_tokens=5)[0], True)
    assert cli("lm", "generate", "user", "--model", "run", "--max-tokens", 5, "--json").result["text"] == text
    cli(*TRAIN, "--out", "base", "--steps", 4)
    assert "other base weights" in cli(*train, "--out", "run", "--seed", 1).status


def test_long_chats_are_counted_but_a_run_that_split_them_goes_on(cli):
    result = cli(*TRAIN, "--out", "run", "--context", 32, "--steps", 1).result
    assert (result["shortened"], result["left_out"]) == (0, 12)
    task = lm.LanguageTask("tokens", *lm.load("tiny"), context=32, whole_turns=False)
    identity = {name: value for name, value in task.identity().items() if name not in ("whole_turns", "chats cut")}
    task.identity = lambda: identity
    fit(task, Settings(budget=256, steps=1, out="old"))
    assert cli(*TRAIN, "--out", "old", "--context", 32).result["samples"] == 48


@pytest.mark.long
def test_compiled_training_has_the_same_losses(cli):
    for out, flags in {"plain": [], "compiled": ["--compile"]}.items():
        cli(*TRAIN, "--out", out, "--epochs", 2, "--recompute", *flags)
    assert losses("compiled") == pytest.approx(losses("plain"), abs=1e-4)


@pytest.mark.long
def test_a_real_chat_model_learns_tool_calls_with_lora(cli, data):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    records = json.loads(gzip.decompress((data / "text/tool-calls.sharegpt.json.gz").read_bytes()))
    for part, own in {"train": records[:24], "held": records[90:]}.items():
        Path(f"{part}.json").write_text(json.dumps(list(map(with_tools_as_text, own))))
        cli("lm", "prepare", f"{part}.json", "--tokenizer", name, "--out", part)
    before = cli("lm", "evaluate", "held", "--model", name, "--context", 512, "--json").result["loss"]
    flags = ("--lora", 8, "--lr", 0.001, "--budget", 512, "--context", 512)
    cli("lm", "train", "train", "--model", name, *flags, "--out", "run")
    assert cli("lm", "evaluate", "held", "--model", "run", "--context", 512, "--json").result["loss"] < 0.9 * before
    assert any(
        one.any() for key, one in AutoPeftModelForCausalLM.from_pretrained("run").named_parameters() if "lora_B" in key
    )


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
        ("train tokens --model tiny --out tokens", "is a file, and a run is a folder"),
        ("train tokens --model tiny --out x --keep-best", "Pass validation data"),
        ("train tokens --model tiny --out x --context 8", "Raise the context"),
        ("show chat.jsonl", "run lm prepare"),
        ("generate a --model tiny --temperature -1", "temperature is -1"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, arguments, message):
    assert message in cli("lm", *arguments.split()).status
    assert sorted(os.listdir()) == ["chat.jsonl", "held", "held.jsonl", "tokens"]  # noqa: PTH208


def test_without_torch_the_message_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; from evenbatch.cli import main; main()"
    assert python("-c", script, *TRAIN, "--out", "x", check=False).stderr.endswith('pip install "evenbatch[lm]"\n')
    assert "evenbatch[lm]" in (done := python("-c", script, "demo")).stderr and "step efficiency" in done.stdout


@pytest.mark.usefixtures("device")
def test_weights_blend_token_files_and_each_has_its_loss(cli):
    Path("digits.jsonl").write_text("\n".join(json.dumps({"text": str(7**power)}) for power in range(1, 60)))
    cli("lm", "prepare", "digits.jsonl", "--tokenizer", "bytes", "--out", "digits")
    train = ("lm", "train", "tokens", "digits", *TRAIN[3:], "--out", "run")
    sources = cli(*train, "--weights", "3,1", "--steps", 40).result["sources"]
    assert [one["share"] for one in sources.values()] == pytest.approx([0.75, 0.25], abs=0.01)
    assert sources["tokens"]["loss"] < sources["digits"]["loss"]

    resumed = cli(*train, "--weights", "0,1", "--steps", 43).result
    assert resumed["sources"]["tokens"]["passes"] == sources["tokens"]["passes"]
    assert resumed["sources"]["digits"]["loss"] == pytest.approx(resumed["loss"])
    assert "Pass steps" in cli(*train, "--weights", "3,1").status


def test_a_run_resumes_with_another_budget_on_the_samples_that_it_began_with(cli):
    Path("long.txt").write_text("Even batches out. " * 200)
    cli("lm", "prepare", "long.txt", "--tokenizer", "bytes", "--out", "long")
    train = ("lm", "train", "long", "--model", "tiny", "--out", "run", "--json")
    assert cli(*train, "--budget", 64, "--steps", 1).status == 0
    assert cli(*train, "--budget", 256, "--steps", 2).status == 0
    assert "--budget is 32. Pass --budget 64." in cli(*train, "--budget", 32, "--steps", 3).status
    assert cli(*train, "--budget", 64, "--steps", 3).result["steps"] == 3


def test_numbered_shards_and_a_folder_are_each_one_source_of_a_mixture(cli):
    Path("code").mkdir()
    for name in ("web-00", "web-01", "code/a", "code/b"):
        Path(name).write_bytes(Path("tokens").read_bytes())
    mixed = ("--weights", "3,1", "--steps", 2, "--out", "run")
    assert cli("lm", "train", "web-00", "web-01", "code", *TRAIN[3:], *mixed).status == 0
    assert json.loads(Path("run/settings.json").read_text())["settings"]["weights"].keys() == {"web-*", "code"}


@pytest.mark.long
def test_two_processes_share_a_text_that_is_over_the_budget(cli):
    Path("long.txt").write_text("Even batches out. " * 6)
    cli("lm", "prepare", "long.txt", "--tokenizer", "bytes", "--out", "long")
    train = ("lm", "train", "long", "--model", "tiny", "--context", 128, "--epochs", 3, "--json")
    assert "--context-parallel" in cli(*train, "--budget", 64, "--out", "refused").status
    cli(*train, "--budget", 128, "--out", "whole")
    split = (*train, "--budget", 64, "--context-parallel", "all", "--validation", "tokens", "--out", "split")
    torchrun(2, "-m", "evenbatch", *map(str, split))
    assert len(losses("whole")) == 3 and losses("split") == pytest.approx(losses("whole"), abs=1e-4)


def test_a_mixture_of_experts_is_not_split(cli):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=257, num_key_value_heads=2, num_local_experts=2, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained("experts")
    done = cli("lm", "train", "tokens", "--model", "experts", "--context-parallel", "all", "--out", "run")
    assert "Leave --context-parallel out" in done.status


@pytest.mark.long
def test_a_run_that_had_no_tokenizer_is_a_model_too(cli):
    np.save("ids.npy", np.arange(40))
    assert cli("lm", "train", "ids.npy", "--model", "tiny", "--out", "run").status == 0
    assert cli("lm", "evaluate", "ids.npy", "--model", "run", "--json").result["targets"] == 39
    assert "--tokenizer" in cli("lm", "generate", "Even", "--model", "run").status
