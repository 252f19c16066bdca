"""`evenbatch speech`. Each command imports the task itself, as that takes seconds and may not be installed."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from evenbatch.cli import _options as options
from evenbatch.cli._common import quieten, report, settings_of
from evenbatch.cli._show import progress
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="Speech recognition with CTC models.", no_args_is_help=True)

_Manifests = Annotated[list[Path], typer.Argument(metavar="MANIFEST...", help="NeMo manifests, gzipped or not.")]
_Budget = Annotated[float, typer.Option(metavar="B", help="Seconds of audio in a batch.")]


@app.command()
def manifest(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Audio with .txt, .trans.txt or .tsv transcripts.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The manifest to write.")],
    tsv: Annotated[str | None, typer.Option(metavar="NAME", help="Read only this .tsv, such as train.tsv.")] = None,
    as_json: options.JsonOption = False,
) -> None:
    """List a folder's audio with its transcripts and durations."""
    from evenbatch.tasks import speech

    with progress("Reading the headers."):
        found = speech.make_manifest(folder, out, tsv=tsv)
    report(asdict(found), as_json)


@app.command()
def train(
    command: typer.Context,
    manifests: _Manifests,
    model: options.ModelOption,
    out: options.RunOption,
    budget: _Budget = defaults.TRAINING_SECONDS,
    max_samples: options.MaxSamplesOption = None,
    accumulate: options.AccumulateOption = 1,
    epochs: options.EpochsOption = None,
    steps: options.StepsOption = None,
    lr: options.LrOption = 5e-5,
    save_every: options.SaveEveryOption = 500,
    validation: options.ValidationOption = None,
    evaluate_every: options.EvaluateEveryOption = None,
    min_duration: Annotated[float | None, typer.Option(metavar="S", help="Leave out shorter utterances.")] = None,
    max_duration: Annotated[
        float | None, typer.Option(metavar="S", help="Leave out longer utterances. By default the budget.")
    ] = None,
    train_convolutions: Annotated[bool, typer.Option(help="Also train the layers that read the waveform.")] = False,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Fine-tune a CTC model, with no padding."""
    from evenbatch.tasks import speech  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training

    quieten()
    settings = settings_of(command.params)
    utterances, held = speech.read_utterances(manifests), validation and speech.read_utterances(validation)
    loaded = speech.load(model, texts=[one.text for one in utterances], seed=seed)
    longest = min(max_duration or budget, budget) if budget > 0 else None
    task = speech.SpeechTask(
        utterances, *loaded, min_duration=min_duration, max_duration=longest, train_convolutions=train_convolutions
    )
    result = training.fit(task, settings, validation=speech.TranscriptionTask(held, *loaded) if held else None)
    hours = (sum(one.duration for one in utterances) - float(task.sizes.sum())) / 3600
    left_out = {"utterances": len(utterances) - len(task.sizes), "hours": round(abs(hours), 9)}
    report({**asdict(result), "left_out": left_out}, as_json)


@app.command()
def evaluate(
    manifests: _Manifests,
    model: options.ModelOption,
    budget: _Budget = defaults.SECONDS,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Give the word and character error rates, from 0 to 100."""
    from evenbatch.tasks import speech  # isort: skip
    from evenbatch import training

    quieten()
    task = speech.TranscriptionTask(speech.read_utterances(manifests), *speech.load(model))
    report(training.evaluate(task, budget, device=device), as_json)


@app.command()
def transcribe(
    audio: Annotated[list[str], typer.Argument(metavar="AUDIO...", help="WAV, FLAC, OGG or MP3, of any length.")],
    model: options.ModelOption,
    budget: _Budget = defaults.SECONDS,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Print each file's path and transcript, in the order given."""
    from evenbatch.tasks import speech

    quieten()
    texts = speech.transcribe(audio, *speech.load(model), budget=budget, device=device)
    lines = [f"{path}\t{text}" for path, text in zip(audio, texts, strict=True)]
    report({"transcripts": dict(zip(audio, texts, strict=True))}, as_json, "\n".join(lines))
