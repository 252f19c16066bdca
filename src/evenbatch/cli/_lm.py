"""`evenbatch lm`. Each command imports the task itself, as that takes seconds and may not be installed."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from evenbatch.cli import _options as options
from evenbatch.cli._common import printable, quieten, report
from evenbatch.cli._mixtures import WeightsOption, sources_of, weights_by_name
from evenbatch.cli._reading import ChatOption, IgnoreOption, SeparatorOption, unescaped
from evenbatch.cli._sharing import ContextParallelOption, block_of
from evenbatch.cli._show import counting
from evenbatch.cli._train import TrainingFlags, budget_flag, fixed_budget, with_training_flags
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="Language models.", no_args_is_help=True)

_Tokens = Annotated[
    Path,
    typer.Argument(metavar="TOKENS", help="A file from lm prepare, Megatron, llm.c or nanoGPT, a .npy, or a folder."),
]
_Model = Annotated[str, typer.Option(metavar="M", help="A hub name, a folder, a finished run, or tiny.")]
_Tokenizer = Annotated[
    str | None, typer.Option(metavar="NAME", help="For a model that has no tokenizer: a hub name, a folder or bytes.")
]
_Context = Annotated[
    int | None,
    typer.Option(metavar="N", help="Longer texts are split, and chats lose turns. By default texts are split at 2048."),
]


@app.command()
def prepare(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Text, or records as JSON, Parquet, Arrow or CSV, or a folder of such."),
    ],
    tokenizer: Annotated[str, typer.Option(metavar="NAME", help="A hub name, a folder or bytes.")],
    out: Annotated[Path, typer.Option(metavar="TOKENS", help="The token file to write.")],
    column: Annotated[str | None, typer.Option(metavar="C", help="The field with the text, if not text.")] = None,
    separator: SeparatorOption = None,
    chat: ChatOption = False,
    ignore: IgnoreOption = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Processes that tokenize. By default one for each core.")
    ] = None,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Tokenize documents into a token file."""
    from evenbatch.tasks import lm

    quieten()
    with counting("Tokenizing") as count:
        prepared = lm.prepare(
            files,
            tokenizer,
            out,
            column=column,
            separator=unescaped(separator),
            chat=chat,
            ignore=ignore or (),
            overwrite=overwrite,
            workers=workers,
            progress=lambda documents, tokens: count(f"{documents:,} documents, {tokens:,} tokens"),
        )
    report(asdict(prepared), as_json)


@app.command()
def show(
    tokens: _Tokens,
    documents: Annotated[int, typer.Option(metavar="N", min=1, help="How many to show, from the first.")] = 3,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most to show of each.")] = 2048,
    tokenizer: Annotated[str | None, typer.Option(metavar="NAME", help="By default the one that made them.")] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Print a few documents, with what will be learnt between ⟦ and ⟧."""
    from evenbatch.tasks.lm._internal import documents_of

    quieten()
    shown, pages = documents_of(tokens, tokenizer, documents, max_tokens), []
    for number, document in enumerate(shown, 1):
        text = "".join(f"⟦{part['text']}⟧" if part["target"] else part["text"] for part in document["parts"])
        cut = f", of which {document['shown']:,} are shown" * (document["shown"] < document["tokens"])
        lines = map(printable, text.expandtabs().rstrip("\n").split("\n"))
        pages.append("\n".join([f"--- Document {number}: {document['tokens']:,} tokens{cut}", *lines]))
    report({"documents": shown}, as_json, "\n\n".join(pages))


@app.command()
@with_training_flags
def train(
    flags: TrainingFlags,
    tokens: Annotated[
        list[Path],
        typer.Argument(
            metavar="TOKENS...", help="Files from lm prepare, Megatron, llm.c or nanoGPT, .npy, or folders."
        ),
    ],
    model: _Model,
    context: _Context = None,
    budget: Annotated[Any, budget_flag("Tokens in a batch. By default 4096, or the longest chat.", whole=True)] = None,
    context_parallel: ContextParallelOption = "1",
    weights: WeightsOption = None,
    lr: Annotated[float | None, typer.Option(metavar="X", help="The peak learning rate.")] = None,
    lora: Annotated[
        int | None, typer.Option(metavar="RANK", min=1, help="Train a LoRA adapter of this rank, and not the model.")
    ] = None,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Save memory by computing activations again in the backward pass.")
    ] = False,
    tokenizer: _Tokenizer = None,
) -> None:
    """Train on whole documents, packed with no padding. --lr is 0.00005, 0.0002 for LoRA and 0.002 for tiny."""
    from evenbatch.tasks import lm  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training
    from evenbatch.tasks.lm._internal import check_can_split, cutting_of
    from evenbatch.training._internal import device_named, is_bf16, stored_identity

    quieten()
    block, given_budget = block_of(context_parallel), fixed_budget(budget)
    sharing_ranks = int(os.environ.get("WORLD_SIZE", "1")) if block == "all" else block
    if given_budget and context and context > given_budget * sharing_ranks:
        on_ranks = f" on {sharing_ranks} ranks" * (sharing_ranks > 1)
        raise ValueError(
            f"--context {context} does not fit --budget {budget}{on_ranks}. Lower the one or raise the other, or let "
            "more ranks share a sample with --context-parallel."
        )
    sources = sources_of(tokens, weights, grouped=weights is not None)
    settings = flags.settings(
        weights=None if weights is None else weights_by_name(weights, sources),
        budget=budget or max(defaults.TOKENS, -(-(context or 0) // sharing_ranks)),
        context_parallel=block,
        lr=(2e-3 if model == "tiny" else 2e-4 if lora else 5e-5) if lr is None else lr,
    )
    frozen_in_bf16 = lora and is_bf16(device_named(flags.device), flags.precision)
    dtype = "auto" if flags.shard else "bfloat16" if frozen_in_bf16 else "float32"
    first = next(iter(sources.values()))
    loaded = lm.load(model, tokenizer=tokenizer, tokens=first, seed=flags.seed, lora=lora, dtype=dtype)
    begun = stored_identity(flags.out) or {}
    cutting = cutting_of(begun, loaded[0], context, given_budget)
    files = first if len(sources) == 1 and weights is None else sources
    task = lm.LanguageTask(files, *loaded, recompute=recompute, **cutting)
    if block != 1:
        check_can_split(task)
    longest = int(task.sizes.max())
    needed = -(-longest // sharing_ranks)
    if given_budget and needed > given_budget:
        shorten = "" if begun else f", or --context {given_budget * sharing_ranks} to keep only the turns that fit"
        raise ValueError(
            f"{'A sample of this run' if begun else 'A chat'} has {longest:,} tokens, and --budget is {budget:,}. Pass "
            f"--budget {needed}{shorten}. Or let more ranks share a sample, with --context-parallel."
        )
    if budget is None:
        settings = replace(settings, budget=max(needed, fixed_budget(settings.budget)))
    held_out = (
        lm.LanguageTask(flags.validation, *loaded, **cutting | {"whole_turns": True}) if flags.validation else None
    )
    report(asdict(training.fit(task, settings, validation=held_out)) | _long_chats(task), flags.as_json)


@app.command()
def evaluate(
    tokens: _Tokens,
    model: _Model,
    context: _Context = None,
    budget: Annotated[int, typer.Option(metavar="B", min=1, help="Tokens in a batch.")] = defaults.TOKENS,
    tokenizer: _Tokenizer = None,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Give the mean loss over all targets."""
    from evenbatch.tasks import lm  # isort: skip
    from evenbatch import training

    quieten()
    task = lm.LanguageTask(tokens, *lm.load(model, tokenizer=tokenizer, tokens=tokens, seed=seed), context=context)
    report(training.evaluate(task, budget, device=device) | _long_chats(task), as_json)


def _long_chats(task: Any) -> dict[str, int]:
    return {"shortened": task.shortened, "left_out": task.left_out}


@app.command()
def generate(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    model: _Model,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The most tokens to add.")] = 100,
    temperature: Annotated[float, typer.Option(metavar="X", help="0 takes the likeliest token each time.")] = 0,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    tokenizer: _Tokenizer = None,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Continue a prompt."""
    from evenbatch.tasks import lm

    quieten()
    choices = {"max_tokens": max_tokens, "temperature": temperature, "chat": chat, "seed": seed, "device": device}
    completion = lm.generate(*lm.load(model, tokenizer=tokenizer, seed=seed), prompt, **choices)  # type: ignore[arg-type]
    text = completion if chat else prompt + completion
    report({"text": text, "completion": completion}, as_json, text)
