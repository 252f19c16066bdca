"""`evenbatch speech`. Each command imports the task itself, as that takes seconds and may not be installed."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from evenbatch._support.files import write_whole
from evenbatch.cli import _options as options
from evenbatch.cli._common import is_first_rank, quieten, report, settings_of
from evenbatch.cli._mixtures import WeightsOption, weights_of
from evenbatch.cli._show import progress
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="Speech recognition with CTC models.", no_args_is_help=True)


class _Vocabulary(StrEnum):
    keep = "keep"
    extend = "extend"
    new = "new"


class _Subtitles(StrEnum):
    srt = "srt"
    vtt = "vtt"


_Manifests = Annotated[
    list[Path],
    typer.Argument(
        metavar="CORPUS...", help="NeMo manifests, tarred or not, Lhotse cuts, Kaldi folders or metadata.csv folders."
    ),
]
_Channel = Annotated[int | None, typer.Option(metavar="N", help="The channel to read, from 0. By default their mean.")]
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

    with progress("Measuring the audio."):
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
    weights: WeightsOption = None,
    lr: options.LrOption = 5e-5,
    save_every: options.SaveEveryOption = 500,
    validation: options.ValidationOption = None,
    evaluate_every: options.EvaluateEveryOption = None,
    keep_best: options.KeepBestOption = False,
    track: options.TrackOption = None,
    shard: options.ShardOption = False,
    precision: options.PrecisionOption = options.Precision.auto,
    compile: options.CompileOption = False,
    min_duration: Annotated[float | None, typer.Option(metavar="S", help="Leave out shorter utterances.")] = None,
    max_duration: Annotated[
        float | None, typer.Option(metavar="S", help="Leave out longer utterances. By default the budget.")
    ] = None,
    train_convolutions: Annotated[bool, typer.Option(help="Also train the layers that read the waveform.")] = False,
    vocabulary: Annotated[
        _Vocabulary,
        typer.Option(case_sensitive=False, help="Keep the model's, add what the text needs, or replace it."),
    ] = _Vocabulary.keep,
    channel: _Channel = None,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Fine-tune a CTC model."""
    from evenbatch.tasks import speech  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training

    quieten()
    shares = None if weights is None else weights_of(weights, manifests)
    settings = settings_of(command.params, weights=shares)
    named = {
        name: speech.read_utterances(path, channel=channel) for name, path in zip(shares or (), manifests, strict=False)
    }
    utterances = [one for own in named.values() for one in own] or speech.read_utterances(manifests, channel=channel)
    held = validation and speech.read_utterances(validation, channel=channel)
    loaded = speech.load(model, texts=[one.text for one in utterances], vocabulary=vocabulary.value, seed=seed)
    longest = min(max_duration or budget, budget) if budget > 0 else None
    task = speech.SpeechTask(
        named or utterances,
        *loaded,
        min_duration=min_duration,
        max_duration=longest,
        train_convolutions=train_convolutions,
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
    predictions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each utterance's reference, transcript and errors.")
    ] = None,
    channel: _Channel = None,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Give the word and character error rates, from 0 to 100."""
    from evenbatch.tasks import speech  # isort: skip
    from evenbatch.tasks.speech._internal import scored, write_records
    from evenbatch.training import _internal as training

    quieten()
    if predictions and (predictions.is_dir() or not predictions.parent.is_dir()):
        raise ValueError(f"--predictions is {predictions}. Name a file in a folder that exists.")
    if predictions and predictions.exists() and _is_read(predictions, manifests):
        raise ValueError(f"{predictions} is part of a corpus to read. Name another file for --predictions.")
    task = speech.TranscriptionTask(speech.read_utterances(manifests, channel=channel), *speech.load(model))
    results = training.predictions(task, budget, None, device)
    if predictions and is_first_rank():
        write_records(predictions, scored(task, results))
    report(task.metric(results), as_json)


def _is_read(file: Path, corpora: list[Path]) -> bool:
    from evenbatch.tasks.speech._internal import LISTS

    read = (path for corpus in corpora for path in (corpus, *(corpus / name for name in (*LISTS, "text", "segments"))))
    return any(path.exists() and file.samefile(path) for path in read)


@app.command()
def transcribe(
    audio: Annotated[list[str], typer.Argument(metavar="PATH...", help="Audio or video of any length, or folders.")],
    model: options.ModelOption,
    budget: _Budget = defaults.SECONDS,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Give each word's times and confidence.")] = False,
    subtitles: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write each file's subtitles here.")] = None,
    subtitle_format: Annotated[
        _Subtitles, typer.Option(case_sensitive=False, help="SubRip or WebVTT.")
    ] = _Subtitles.srt,
    channel: _Channel = None,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Print each file's path and transcript, in the order given."""
    from evenbatch.tasks import speech
    from evenbatch.tasks.speech._internal import audio_files, subtitle_names

    quieten()
    files = audio_files(audio)
    if subtitles:
        subtitles.mkdir(parents=True, exist_ok=True)
    found = speech.transcribe_words(files, *speech.load(model), budget=budget, device=device, channel=channel)
    heard = [(path, one) for path, one in zip(files, found, strict=True) if not one.error]
    failed = {path: one.error for path, one in zip(files, found, strict=True) if one.error}
    result: dict[str, Any] = {"transcripts": {path: one.text for path, one in heard}, "failed": failed}
    if timestamps or subtitles:
        result["words"] = {path: list(map(asdict, one.words)) for path, one in heard}
    lines = []
    for path, one in heard:
        lines.append(f"{path}\t{one.text}")
        lines += [f"\t{w.start:.2f}\t{w.end:.2f}\t{w.confidence:.2f}\t{w.word}" for w in one.words if timestamps]
    if lines or as_json:
        report(result, as_json, "\n".join(lines))
    if subtitles and is_first_rank():
        names = dict(zip(files, subtitle_names(files, subtitle_format.value), strict=True))
        for path, one in heard:
            (target := subtitles / names[path]).parent.mkdir(parents=True, exist_ok=True)
            write_whole(target, speech.subtitles(one, subtitle_format.value).encode())
    if failed:
        raise ValueError(
            "\n".join([f"{len(failed):,} of {len(set(files)):,} files were not transcribed.", *failed.values()])
        )
