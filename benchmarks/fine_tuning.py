"""Fine-tuning a language model: LoRA beside TRL. Linux only.

Each measurement has a process of its own, which runs this file, so that its peak memory is its own.
"""

import gzip
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import corpora
import torch
import transformers
from clock import spread
from quick import ROUNDS, amount
from racing import arguments, epoch_of

from evenbatch.tasks import lm
from evenbatch.training import Settings, evaluate, fit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, LR = 8, 1e-3
CONTEXT, CHATS = amount((1024, 10), (256, 1))
WAYS = {
    "evenbatch": ("ours", {}),
    "`SFTTrainer`, `packing=True`": ("trl", {"size": 1, "packing": True}),
    "`SFTTrainer`, 2 batches of 1": ("trl", {"size": 2, "parts": 2}),
}


def chat():
    """One epoch of LoRA. Both get the same tokens and targets, in rows of up to `CONTEXT`."""
    yield "trainer", "useful tokens a second", "peak memory, MB", "held-out loss before", "after"
    records = json.loads(gzip.decompress((corpora.folder().parent / "text/tool-calls.sharegpt.json.gz").read_bytes()))
    with tempfile.TemporaryDirectory() as folder:
        for name, own in {"train": records[:CHATS], "held": records[-amount(6, 1) :]}.items():
            Path(folder, "chats.json").write_text(json.dumps(list(map(with_tools_as_text, own))))
            lm.prepare(Path(folder, "chats.json"), MODEL, Path(folder, name))
        before = _held_out_loss(folder, lm.load(MODEL)[0])
        runs = [[_measured(*way, folder, not turn) for way in WAYS.values()] for turn in range(ROUNDS)]
    for name, own in zip(WAYS, zip(*runs, strict=True), strict=True):
        yield name, _spread(own, "speed"), _spread(own, "peak"), f"{before:.3f}", f"{own[0]['loss']:.3f}"


def _spread(runs, name):
    return spread([run[name] for run in runs], ",.0f")


def _measured(*job):
    command = [sys.executable, __file__, json.dumps(job)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(re.search(r"measured (\{.*?\})", printed)[1])


def _peak():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def with_tools_as_text(record):
    """SmolLM2's template cannot write tools or calls, so they go into the messages, in Hermes's tags."""
    tools = [{"type": "function", "function": tool} for tool in json.loads(record["tools"] or "[]")]
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    turns = [{"from": "system", "value": f"You may call these tools:\n<tools>\n{listed}\n</tools>"}] if tools else []
    for turn in record["conversations"]:
        if turn["from"] == "function_call":
            call = json.dumps(json.loads(turn["value"]), ensure_ascii=False)
            turn = {"from": "gpt", "value": f"<tool_call>\n{call}\n</tool_call>"}
        turns.append(turn)
    return {"conversations": turns}


def _held_out_loss(folder, model):
    return evaluate(lm.LanguageTask(Path(folder, "held"), model, context=CONTEXT), CONTEXT)["loss"]


def _ours(folder, scored):
    model, tokenizer = lm.load(MODEL, lora=RANK)
    task = lm.LanguageTask(Path(folder, "train"), model, tokenizer, context=CONTEXT)
    samples = []
    for index in range(len(task.sizes)):  # for the other trainer, which runs next
        batch = task.batch([index], None)
        ids = batch["inputs"]["input_ids"][0]
        labels = torch.full((len(ids) + 1,), -100).index_copy(0, batch["places"] + 1, batch["targets"])
        samples.append(
            {"input_ids": [*ids.tolist(), max(int(labels[-1]), 0)][:CONTEXT], "labels": labels.tolist()[:CONTEXT]}
        )
    Path(folder, "samples.json").write_text(json.dumps(samples))
    seconds = fit(task, Settings(budget=CONTEXT, lr=LR)).seconds
    return {"speed": task.sizes.sum() / seconds, "peak": _peak(), "loss": scored and _held_out_loss(folder, model)}


def _trl(folder, scored, **options):
    import datasets
    import peft
    import trl

    samples = json.loads(Path(folder, "samples.json").read_text())
    config = trl.SFTConfig(**arguments(folder, learning_rate=LR, max_length=CONTEXT, **options))
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        config,
        train_dataset=datasets.Dataset.from_list(samples),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    _, seconds = epoch_of(trainer)
    result = {"speed": sum(len(one["input_ids"]) - 1 for one in samples) / seconds, "peak": _peak()}
    trainer.model.save_pretrained(Path(folder, "adapter"))
    return result | {"loss": scored and _held_out_loss(folder, lm.load(Path(folder, "adapter"))[0])}


if __name__ == "__main__":
    job, options, *given = json.loads(sys.argv[1])
    print("measured", json.dumps({"ours": _ours, "trl": _trl}[job](*given, **options)))
