"""`evenbatch qa`. Each command imports the task itself, as that takes seconds and may not be installed."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from evenbatch._support.reading.text import checked_text, opened, text_of
from evenbatch.cli import _options as options
from evenbatch.cli._common import quieten, report, settings_of
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="Extractive question answering.", no_args_is_help=True)

_File = Annotated[Path, typer.Argument(metavar="FILE", help="SQuAD's JSON, or flat JSON Lines, gzipped or not.")]
_Budget = Annotated[int, typer.Option(metavar="B", min=1, help="Tokens in a batch.")]
_Window = Annotated[int, typer.Option(metavar="N", min=8, help="Tokens in a window, with its question.")]
_Stride = Annotated[int, typer.Option(metavar="N", help="Tokens from one window's start to the next's.")]
_AnswerLength = Annotated[int, typer.Option(metavar="N", help="The most tokens in an answer.")]


def _windowing(window: int, stride: int) -> dict[str, int]:
    return {"length": window, "stride": stride, "question_length": min(64, window // 2)}


@app.command()
def train(
    command: typer.Context,
    file: _File,
    model: options.ModelOption,
    out: options.RunOption,
    budget: _Budget = defaults.TOKENS,
    max_samples: options.MaxSamplesOption = None,
    accumulate: options.AccumulateOption = 1,
    epochs: options.EpochsOption = None,
    steps: options.StepsOption = None,
    lr: options.LrOption = 5e-5,
    save_every: options.SaveEveryOption = 500,
    validation: options.ValidationOption = None,
    evaluate_every: options.EvaluateEveryOption = None,
    keep_best: options.KeepBestOption = False,
    track: options.TrackOption = None,
    shard: options.ShardOption = False,
    precision: options.PrecisionOption = options.Precision.auto,
    compile: options.CompileOption = False,
    window: _Window = 384,
    stride: _Stride = 128,
    answerless: Annotated[int, typer.Option(metavar="N", help="The most windows without the answer, a question.")] = 2,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Fine-tune an encoder, packed with no padding."""
    from evenbatch.tasks import qa  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training

    quieten()
    settings = settings_of(command.params)
    questions, held = qa.read_questions(file), validation and qa.read_questions(validation)
    loaded, windowing = qa.load(model, seed=seed), qa.Windowing(**_windowing(window, stride))
    task = qa.QuestionTask(questions, *loaded, windowing, answerless=answerless)
    if task.sizes.max(initial=0) > budget:
        raise ValueError(
            f"A window has {task.sizes.max()} tokens, and --budget is {budget}. Raise it, or lower --window."
        )
    result = training.fit(task, settings, validation=qa.AnswerTask(held, *loaded, windowing) if held else None)
    report(
        {**asdict(result), "questions": len(questions) - len(task.left_out), "left_out": len(task.left_out)}, as_json
    )


@app.command()
def evaluate(
    file: _File,
    model: options.ModelOption,
    budget: _Budget = defaults.TOKENS,
    window: _Window = 384,
    stride: _Stride = 128,
    answer_length: _AnswerLength = 30,
    unanswerable: Annotated[
        bool | None,
        typer.Option(help="Whether the model may give no answer. By default, if the file has such questions."),
    ] = None,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Give SQuAD's exact match and F1, from 0 to 100."""
    from evenbatch.tasks import qa  # isort: skip
    from evenbatch import training

    quieten()
    questions, windowing = qa.read_questions(file), qa.Windowing(**_windowing(window, stride))
    task = qa.AnswerTask(questions, *qa.load(model), windowing, answer_length=answer_length, unanswerable=unanswerable)
    report(training.evaluate(task, budget, device=device), as_json)


@app.command()
def ask(
    question: Annotated[str, typer.Argument(metavar="QUESTION", help="What to find.")],
    context: Annotated[Path, typer.Option(metavar="FILE", help="A text file, of up to 16 million characters.")],
    model: options.ModelOption,
    top: Annotated[int, typer.Option(metavar="N", help="How many answers to give.")] = 3,
    budget: _Budget = defaults.TOKENS,
    window: _Window = 384,
    stride: _Stride = 128,
    answer_length: _AnswerLength = 30,
    unanswerable: Annotated[bool, typer.Option(help="Whether the model may give no answer.")] = False,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Print the best answers, each with its score and its offsets in characters."""
    from evenbatch.tasks import qa
    from evenbatch.tasks.qa._internal import LONGEST

    quieten()
    with opened(context) as stream:
        text = checked_text(text_of(stream).read(LONGEST + 1), 1, "lines")
    answers = qa.ask(
        question,
        text,
        *qa.load(model),
        qa.Windowing(**_windowing(window, stride)),
        top=top,
        answer_length=answer_length,
        unanswerable=unanswerable,
        budget=budget,
        device=device,
    )
    lines = [
        f"{one.score:.3f}\t{one.start}:{one.end}\t{' '.join(one.answer.split()) or '(no answer)'}" for one in answers
    ]
    report({**asdict(answers[0]), "answers": list(map(asdict, answers))}, as_json, "\n".join(lines))
