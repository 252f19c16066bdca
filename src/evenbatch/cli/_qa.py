"""`evenbatch qa`. Each command imports the task itself, as that takes seconds and may not be installed."""

import json
import logging
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from evenbatch._support.outputs import guard_file
from evenbatch._support.reading.text import lines_in
from evenbatch.cli import _options as options
from evenbatch.cli._common import is_first_rank, printable, quieten, report
from evenbatch.cli._train import TrainingFlags, budget_flag, fixed_budget, with_training_flags
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="Extractive question answering.", no_args_is_help=True)

_File = Annotated[Path, typer.Argument(metavar="FILE", help="SQuAD's JSON, JSON Lines, Parquet or CSV.")]
_Budget = Annotated[int, typer.Option(metavar="B", min=1, help="Tokens in a batch.")]
_Window = Annotated[int, typer.Option(metavar="N", min=8, help="Tokens in a window, with its question.")]
_Stride = Annotated[int, typer.Option(metavar="N", help="Tokens from one window's start to the next's.")]
_AnswerLength = Annotated[int, typer.Option(metavar="N", help="The most tokens in an answer.")]
_Language = Annotated[
    str | None,
    typer.Option(
        metavar="L",
        help="Score by the rule of ar, de, en, es, hi, ja, th, vi, zh, other or squad. By default the script decides.",
    ),
]
_Threshold = Annotated[
    float | None,
    typer.Option(metavar="T", help="Give no answer where its logit beats the best span's by more. By default 0."),
]
_QuestionLength = Annotated[
    int | None, typer.Option(metavar="N", help="Cut questions to this many tokens. By default they are read whole.")
]


@app.command()
@with_training_flags
def train(
    flags: TrainingFlags,
    file: _File,
    model: options.ModelOption,
    budget: Annotated[Any, budget_flag("Tokens in a batch.", whole=True)] = defaults.TOKENS,
    lr: options.LrOption = 5e-5,
    window: _Window = 384,
    stride: _Stride = 128,
    question_length: _QuestionLength = None,
    answerless: Annotated[int, typer.Option(metavar="N", help="The most windows without the answer, a question.")] = 2,
    skip_unusable: Annotated[
        bool, typer.Option("--skip-unusable", help="Leave out questions whose answer is in no window of the context.")
    ] = False,
    language: _Language = None,
) -> None:
    """Fine-tune an encoder, packed with no padding."""
    from evenbatch.tasks import qa  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training
    from evenbatch.tasks.qa._internal import questions_in
    from evenbatch.training._internal import stored_identity

    quieten()
    if language and not flags.validation:
        raise ValueError("--language sets how --validation is scored. Pass that too, or leave --language out.")
    settings = flags.settings(budget=budget, lr=lr)
    stored = stored_identity(flags.out)
    whole_words = not stored or stored.get("whole words", False)
    if stored and not whole_words:  # an earlier release began the run, and it resumes on the samples that it had
        question_length, skip_unusable = question_length or min(64, window // 2), True
    questions = questions_in(file, whole_words=whole_words)
    held_out = flags.validation and qa.read_questions(flags.validation)
    loaded = qa.load(model, seed=flags.seed)
    windowing = qa.Windowing(length=window, stride=stride, question_length=question_length)
    task = qa.QuestionTask(questions, *loaded, windowing, answerless=answerless, skip_unusable=skip_unusable)
    task._whole_words = whole_words
    if (tokens := fixed_budget(budget)) and task.sizes.max(initial=0) > tokens:
        raise ValueError(
            f"A window has {task.sizes.max()} tokens, and --budget is {budget}. Raise it, or lower --window."
        )
    scoring = qa.AnswerTask(held_out, *loaded, windowing, language=language) if held_out else None
    result = training.fit(task, settings, validation=scoring)
    report(
        {**asdict(result), "questions": len(questions) - len(task.left_out), "left_out": len(task.left_out)},
        flags.as_json,
    )


@app.command()
def evaluate(
    file: _File,
    model: options.ModelOption,
    budget: _Budget = defaults.TOKENS,
    window: _Window = 384,
    stride: _Stride = 128,
    question_length: _QuestionLength = None,
    answer_length: _AnswerLength = 30,
    unanswerable: Annotated[
        bool | None,
        typer.Option(help="Whether the model may give no answer. By default, if the file has such questions."),
    ] = None,
    no_answer_threshold: _Threshold = None,
    language: _Language = None,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each id's answer, in SQuAD's form. The questions need no answers."),
    ] = None,
    with_scores: Annotated[
        bool, typer.Option("--with-scores", help="Write each prediction with its place and its scores.")
    ] = False,
    overwrite: options.OverwriteOption = False,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Give exact match and F1, from 0 to 100, and the answers themselves."""
    from evenbatch.tasks import qa
    from evenbatch.tasks.qa._internal import answers_and_metric, language_of

    quieten()
    language, windowing = (
        language_of(language),
        qa.Windowing(length=window, stride=stride, question_length=question_length),
    )
    if with_scores and not predictions:
        raise ValueError("--with-scores sets what --predictions holds. Pass that too, or leave --with-scores out.")
    output = predictions and guard_file(predictions, "qa evaluate", inputs=[file, model], overwrite=overwrite)
    questions = qa.read_questions(file, need_answers=predictions is None)
    if predictions:
        ((name, count),) = Counter(one.id for one in questions).most_common(1)
        if count > 1:
            raise ValueError(f"{file}: {count} questions have the id {name!r}. For --predictions, give each its own.")
    task = qa.AnswerTask(
        questions,
        *qa.load(model),
        windowing,
        answer_length=answer_length,
        unanswerable=unanswerable,
        no_answer_threshold=no_answer_threshold,
        language=language,
    )
    answers, metric = answers_and_metric(task, budget, device)
    if output and is_first_rank():
        written = (_scored(answer) if with_scores else answer.answer for answer in answers)
        by_id = {question.id: answer for question, answer in zip(questions, written, strict=True)}
        output.write(f"{json.dumps(by_id, indent=1)}\n".encode())
    report(metric, as_json)


def _scored(answer: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(answer).items() if name not in ("document", "page")}


@app.command(context_settings={"allow_extra_args": True})  # which are the paths after the first of --context
def ask(
    command: typer.Context,
    context: Annotated[list[Path], typer.Option(metavar="PATH...", help="Text, HTML, PDF or DOCX files, and folders.")],
    model: options.ModelOption,
    question: Annotated[str | None, typer.Argument(metavar="[QUESTION]", help="What to find.")] = None,
    questions: Annotated[Path | None, typer.Option(metavar="FILE", help="Ask each line of this file instead.")] = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many answers to give.")] = 3,
    budget: _Budget = defaults.TOKENS,
    window: _Window = 384,
    stride: _Stride = 128,
    question_length: _QuestionLength = None,
    answer_length: _AnswerLength = 30,
    unanswerable: Annotated[
        bool | None, typer.Option(help="Whether the model may give no answer. By default, only with a threshold.")
    ] = None,
    no_answer_threshold: _Threshold = None,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Leave out a folder's documents that cannot be read.")
    ] = False,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Print the best answers, each with its score, its offsets in characters, its confidence and its document."""
    from evenbatch.tasks import qa

    quieten()
    paths: list[Path | str] = [*context, *command.args]
    if questions is None:
        asked = [_checked_question(question)]
    else:
        if question is not None:  # with no question to take, the second path of --context lands there
            if not os.path.exists(question):  # noqa: PTH110
                raise ValueError(f"{question!r} is no file or folder. If it is a question, put it in {questions}.")
            paths.insert(len(context), question)
        if not (asked := [line for _, line in lines_in(questions)]):
            raise ValueError(f"{questions} has no questions. Write one on each line.")
    documents = qa.read_documents(paths, skip_unreadable=skip_unreadable)
    answers = qa.ask(
        asked,
        {path: text for path, text in documents.items() if not (questions and questions.samefile(path))},
        *qa.load(model),
        qa.Windowing(length=window, stride=stride, question_length=question_length),
        top=top,
        answer_length=answer_length,
        unanswerable=unanswerable,
        no_answer_threshold=no_answer_threshold,
        budget=budget,
        device=device,
    )
    results = [{**asdict(best[0]), "answers": list(map(asdict, best))} for best in answers]
    tables = ["\n".join(map(_answer_line, best)) for best in answers]
    if questions is None:
        report(results[0], as_json, tables[0])
        return
    listed = [{"question": wording, **result} for wording, result in zip(asked, results, strict=True)]
    blocks = (f"{printable(wording)}\n{table}" for wording, table in zip(asked, tables, strict=True))
    report({"questions": listed}, as_json, "\n\n".join(blocks))


def _checked_question(question: str | None) -> str:
    if question is None:
        raise ValueError("There is no question. Put one before --context, or pass --questions FILE.")
    if not question.strip():
        raise ValueError("The question is empty. Give it some text.")
    if os.path.exists(question):  # noqa: PTH110 - pathlib fails on a question that is too long for a name
        if Path(question).suffix or "/" in question or os.sep in question:
            raise ValueError(
                f"The question is {question!r}, which is a path. Put a question before --context. For a file of "
                "questions, pass --questions."
            )
        logging.getLogger("evenbatch").warning(
            "The question is %r, which is also a path. If you meant a document, put a question before --context.",
            question,
        )
    return question


def _answer_line(answer: Any) -> str:
    text = printable(" ".join(answer.answer.split())) or "(no answer)"
    cells = [f"{answer.score:.3f}", f"{answer.start}:{answer.end}", text, f"{answer.confidence:.3f}"]
    cells.append(printable(str(answer.document or "")))
    return "\t".join([*cells, f"page {answer.page}"] if answer.page else cells)
