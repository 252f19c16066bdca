"""`evenbatch lm`. Each command imports the task itself, as that takes seconds and may not be installed."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from evenbatch.cli import _options as options
from evenbatch.cli._common import quieten, report, settings_of
from evenbatch.cli._show import progress
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="Language models.", no_args_is_help=True)

_Tokens = Annotated[
    Path, typer.Argument(metavar="TOKENS", help="A file from lm prepare, Megatron, llm.c or nanoGPT, or a .npy.")
]
_Model = Annotated[str, typer.Option(metavar="M", help="A hub name, a folder, a finished run, or tiny.")]
_Tokenizer = Annotated[
    str | None, typer.Option(metavar="NAME", help="For a model that has no tokenizer: a hub name, a folder or bytes.")
]
_Budget = Annotated[
    int | None, typer.Option(metavar="B", min=1, help="Tokens in a batch. By default 4096, or the context if more.")
]
_Context = Annotated[
    int | None,
    typer.Option(metavar="N", help="Longer documents are split. By default the model's limit, up to 2048."),
]


@app.command()
def prepare(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Text, or JSON Lines with text, prompt and completion, or messages."),
    ],
    tokenizer: Annotated[str, typer.Option(metavar="NAME", help="A hub name, a folder or bytes.")],
    out: Annotated[Path, typer.Option(metavar="TOKENS", help="The token file to write.")],
    column: Annotated[str | None, typer.Option(metavar="C", help="The field with the text, if not text.")] = None,
    separator: Annotated[
        str | None,
        typer.Option(metavar="S", help=r"Ends a document in a text file, such as '\n\n'. By default a file is one."),
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Tokenize documents into a token file."""
    from evenbatch.tasks import lm

    quieten()
    separator = separator and separator.replace(r"\n", "\n")
    with progress("Tokenizing."):
        prepared = lm.prepare(files, tokenizer, out, column=column, separator=separator)
    report(asdict(prepared), as_json)


@app.command()
def train(
    command: typer.Context,
    tokens: _Tokens,
    model: _Model,
    out: options.RunOption,
    context: _Context = None,
    budget: _Budget = None,
    max_samples: options.MaxSamplesOption = None,
    accumulate: options.AccumulateOption = 1,
    epochs: options.EpochsOption = None,
    steps: options.StepsOption = None,
    lr: Annotated[float | None, typer.Option(metavar="X", help="The peak learning rate.")] = None,
    save_every: options.SaveEveryOption = 500,
    validation: options.ValidationOption = None,
    evaluate_every: options.EvaluateEveryOption = None,
    tokenizer: _Tokenizer = None,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Train on whole documents, packed with no padding. --lr is 0.002 for tiny, and otherwise 0.00005."""
    from evenbatch.tasks import lm  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training
    from evenbatch.tasks.lm._internal import usual_context

    quieten()
    if budget and context and context > budget:
        raise ValueError(f"--context {context} does not fit --budget {budget}. Lower the one, or raise the other.")
    settings = settings_of(
        command.params,
        budget=budget or max(defaults.TOKENS, context or 0),
        lr=(2e-3 if model == "tiny" else 5e-5) if lr is None else lr,
    )
    loaded = lm.load(model, tokenizer=tokenizer, tokens=tokens, seed=seed)
    context = min(usual_context(loaded[0]), budget or defaults.TOKENS) if context is None else context
    task = lm.LanguageTask(tokens, *loaded, context=context)
    held_out = None if validation is None else lm.LanguageTask(validation, *loaded, context=context)
    report(asdict(training.fit(task, settings, validation=held_out)), as_json)


@app.command()
def evaluate(
    tokens: _Tokens,
    model: _Model,
    context: _Context = None,
    budget: _Budget = None,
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
    report(training.evaluate(task, budget or defaults.TOKENS, device=device), as_json)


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
