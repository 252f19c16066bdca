"""`evenbatch qa`. Each command imports the task itself, as that takes seconds and may not be installed."""

import json
import logging
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from evenbatch._support.files import whole_file
from evenbatch.cli import _options as options
from evenbatch.cli._common import is_first_rank, printable, quieten, report, settings_of
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="Extractive question answering.", no_args_is_help=True)

_File = Annotated[Path, typer.Argument(metavar="FILE", help="SQuAD's JSON, JSON Lines, Parquet or CSV.")]
_Budget = Annotated[int, typer.Option(metavar="B", min=1, help="Tokens in a batch.")]
_Window = Annotated[int, typer.Option(metavar="N", min=8, help="Tokens in a window, with its question.")]
_Stride = Annotated[int, typer.Option(metavar="N", help="Tokens from one window's start to the next's.")]
_AnswerLength = Annotated[int, typer.Option(metavar="N", help="The most tokens in an answer.")]
_Language = Annotated[
    str | None,
    typer.Option(metavar="L", help="Score by MLQA's rule, not SQuAD's: ar, de, en, es, hi, ja, th, vi, zh or other."),
]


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
    language: _Language = None,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Fine-tune an encoder, packed with no padding."""
    from evenbatch.tasks import qa  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training

    quieten()
    if language and not validation:
        raise ValueError("--language sets how --validation is scored. Pass that too, or leave --language out.")
    settings = settings_of(command.params)
    questions, held = qa.read_questions(file), validation and qa.read_questions(validation)
    loaded, windowing = qa.load(model, seed=seed), qa.Windowing(**_windowing(window, stride))
    task = qa.QuestionTask(questions, *loaded, windowing, answerless=answerless)
    if task.sizes.max(initial=0) > budget:
        raise ValueError(
            f"A window has {task.sizes.max()} tokens, and --budget is {budget}. Raise it, or lower --window."
        )
    scoring = qa.AnswerTask(held, *loaded, windowing, language=language) if held else None
    result = training.fit(task, settings, validation=scoring)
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
    language: _Language = None,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each id's answer, in SQuAD's form. The questions need no answers."),
    ] = None,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Give exact match and F1, from 0 to 100, and the answers themselves."""
    from evenbatch.tasks import qa
    from evenbatch.tasks.qa._internal import has_unanswerable, language_of

    quieten()
    language, windowing = language_of(language), qa.Windowing(**_windowing(window, stride))
    questions = qa.read_questions(file, need_answers=predictions is None)
    if predictions:
        if predictions.exists() and predictions.samefile(file):
            raise ValueError(f"--predictions would overwrite the questions in {file}. Name another file.")
        ((name, count),) = Counter(one.id for one in questions).most_common(1)
        if count > 1:
            raise ValueError(f"{file}: {count} questions have the id {name!r}. For --predictions, give each its own.")
    # It is opened first, so that a bad path fails before the model has run.
    with whole_file(predictions) if predictions and is_first_rank() else nullcontext() as out:
        found = qa.predict(
            questions,
            *qa.load(model),
            windowing,
            answer_length=answer_length,
            unanswerable=has_unanswerable(questions) if unanswerable is None else unanswerable,
            budget=budget,
            device=device,
        )
        answers = [one.answer for one in found]
        if out:
            by_id = {one.id: answer for one, answer in zip(questions, answers, strict=True)}
            out.write(f"{json.dumps(by_id, indent=1)}\n".encode())
    report(qa.scores(questions, answers, language=language), as_json)


@app.command(context_settings={"allow_extra_args": True})  # which are the paths after the first of --context
def ask(
    command: typer.Context,
    question: Annotated[str, typer.Argument(metavar="QUESTION", help="What to find.")],
    context: Annotated[list[Path], typer.Option(metavar="PATH...", help="Text files, and folders of them.")],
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
    """Print the best answers, each with its score, its offsets in characters, its confidence and its document."""
    from evenbatch.tasks import qa

    quieten()
    if os.path.exists(question):  # noqa: PTH110 - pathlib fails on a question that is too long for a name
        logging.getLogger("evenbatch").warning(
            "The question is %r, which is also a path. If you meant a document, put a question before --context.",
            question,
        )
    answers = qa.ask(
        question,
        qa.read_documents([*context, *command.args]),
        *qa.load(model),
        qa.Windowing(**_windowing(window, stride)),
        top=top,
        answer_length=answer_length,
        unanswerable=unanswerable,
        budget=budget,
        device=device,
    )
    lines = [
        f"{one.score:.3f}\t{one.start}:{one.end}\t{' '.join(one.answer.split()) or '(no answer)'}"
        f"\t{one.confidence:.3f}\t{printable(str(one.document or ''))}"
        for one in answers
    ]
    report({**asdict(answers[0]), "answers": list(map(asdict, answers))}, as_json, "\n".join(lines))
