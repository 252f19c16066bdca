"""`lm prepare` on chats, against the chat template and the tokenizer alone. It yields a heading, then rows."""

import gzip
import json
import os
import tempfile
from importlib.resources import files
from pathlib import Path

import corpora
import transformers
from clock import spread, timed
from quick import amount

from evenbatch.tasks import lm

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
BATCH = 256  # conversations that the peer tokenizes at a time


def _chats():
    """Some million characters of each kind."""
    with gzip.open(corpora.folder().parent / "text/preference-pairs.json.gz") as stored:
        turns = [[*pair["conversations"], pair["chosen"]] for pair in json.load(stored)]
    long = [[{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in chat] for chat in turns]
    short = [[message | {"content": message["content"][:200]} for message in chat] for chat in long]
    return {"whole": amount(long * 4, long[:20]), "200 characters a turn": amount(short * 12, short[:20])}


def chats():
    """The peer reads the same file and keeps nothing. It finds no targets, and writes no file."""
    yield "chats", "template", "one core: time ÷ theirs", f"{len(os.sched_getaffinity(0))} cores: time ÷ theirs"
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    qwen3 = files("trl").joinpath("chat_templates/qwen3.jinja").read_text(encoding="utf-8")
    for (name, conversations), template in zip(_chats().items(), ("SmolLM2", "Qwen3"), strict=True):
        tokenizer.chat_template = qwen3 if template == "Qwen3" else tokenizer.chat_template
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(Path(folder, "tokenizer"))
            Path(folder, "chats").write_text("\n".join(json.dumps({"messages": chat}) for chat in conversations))
            yield name, template, *(_ratio(Path(folder), workers) for workers in (1, None))


def _ratio(folder, workers):
    os.environ["TOKENIZERS_PARALLELISM"] = "false" if workers == 1 else "true"

    def theirs():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
        conversations = [json.loads(line)["messages"] for line in (folder / "chats").read_text().splitlines()]
        for start in range(0, len(conversations), BATCH):
            tokenizer.apply_chat_template(conversations[start : start + BATCH], return_dict=False)

    def ours():
        lm.prepare(folder / "chats", folder / "tokenizer", folder / "tokens", workers=workers)

    our_times, their_times = timed(ours, theirs)
    return spread(our_times / their_times)
