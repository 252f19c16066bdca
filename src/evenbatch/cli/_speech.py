"""`evenbatch speech`. Each command imports the task itself, as that takes seconds and may not be installed."""

import math
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from evenbatch._support.outputs import guard_file, guard_folder
from evenbatch.cli import _options as options
from evenbatch.cli._common import is_first_rank, quieten, report
from evenbatch.cli._mixtures import WeightsOption, weights_of
from evenbatch.cli._show import progress
from evenbatch.cli._train import TrainingFlags, with_training_flags
from evenbatch.tasks._internal import defaults

app = typer.Typer(help="Speech recognition with CTC models.", no_args_is_help=True)


class _Vocabulary(StrEnum):
    keep = "keep"
    extend = "extend"
    new = "new"


class _Empty(StrEnum):
    refuse = "refuse"
    silence = "silence"
    skip = "skip"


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
_EmptyOption = Annotated[
    _Empty, typer.Option(case_sensitive=False, help="What becomes of an utterance with sound and an empty transcript.")
]
_AllowDamage = Annotated[
    bool, typer.Option("--allow-damage", help="Use audio that ends abruptly, or has parts that cannot be decoded.")
]
_Budget = Annotated[float, typer.Option(metavar="B", help="Seconds of audio in a batch.")]


@app.command()
def manifest(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Audio with .txt, .trans.txt or .tsv transcripts.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The manifest to write.")],
    tsv: Annotated[str | None, typer.Option(metavar="NAME", help="Read only this .tsv, such as train.tsv.")] = None,
    allow_damage: _AllowDamage = False,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """List a folder's audio with its transcripts and durations."""
    from evenbatch.tasks import speech

    with progress("Measuring the audio."):
        found = speech.make_manifest(folder, out, tsv=tsv, allow_damage=allow_damage, overwrite=overwrite)
    report(asdict(found), as_json)


@app.command()
@with_training_flags
def train(
    flags: TrainingFlags,
    manifests: _Manifests,
    model: options.ModelOption,
    budget: _Budget = defaults.TRAINING_SECONDS,
    weights: WeightsOption = None,
    lr: options.LrOption = 5e-5,
    min_duration: Annotated[float | None, typer.Option(metavar="S", help="Leave out shorter utterances.")] = None,
    max_duration: Annotated[float | None, typer.Option(metavar="S", help="Leave out longer utterances.")] = None,
    train_convolutions: Annotated[bool, typer.Option(help="Also train the layers that read the waveform.")] = False,
    vocabulary: Annotated[
        _Vocabulary,
        typer.Option(case_sensitive=False, help="Keep the model's, add what the text needs, or replace it."),
    ] = _Vocabulary.keep,
    skip_unusable: Annotated[
        bool, typer.Option("--skip-unusable", help="Leave out what the model cannot spell, or has too few frames for.")
    ] = False,
    empty: _EmptyOption = _Empty.refuse,
    channel: _Channel = None,
    allow_damage: _AllowDamage = False,
) -> None:
    """Fine-tune a CTC model."""
    from evenbatch.tasks import speech  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training
    from evenbatch.tasks.speech._internal import StoredRunTask
    from evenbatch.training._internal import stored_identity

    quieten()
    shares = None if weights is None else weights_of(weights, manifests)
    settings = flags.settings(budget=budget, lr=lr, weights=shares)
    read = partial(speech.read_utterances, channel=channel, allow_damage=allow_damage)
    sources = {name: read(path) for name, path in zip(shares or (), manifests, strict=False)}
    utterances = list(chain.from_iterable(sources.values())) or read(manifests)
    held_out = flags.validation and read(flags.validation)
    kind = speech.SpeechTask
    if (stored := stored_identity(flags.out)) and not stored.get("spelt in full"):  # an earlier release began the run
        kind, skip_unusable = StoredRunTask, True
        empty = _Empty.silence if empty is _Empty.refuse else empty
        max_duration = min(max_duration or budget, budget)
    _check_budget(utterances, budget, max_duration)
    texts = [utterance.text for utterance in utterances]
    loaded = speech.load(model, texts=texts, vocabulary=vocabulary.value, seed=flags.seed)
    task = kind(
        sources or utterances,
        *loaded,
        min_duration=min_duration,
        max_duration=max_duration,
        train_convolutions=train_convolutions,
        empty=empty.value,
        skip_unusable=skip_unusable,
    )
    scoring = speech.TranscriptionTask(held_out, *loaded, empty=empty.value) if held_out else None
    result = training.fit(task, settings, validation=scoring)
    hours = (sum(one.duration for one in utterances) - float(task.sizes.sum())) / 3600
    left_out = {"utterances": len(utterances) - len(task.sizes), "hours": round(abs(hours), 9)}
    report({**asdict(result), "left_out": left_out}, flags.as_json)


def _check_budget(utterances: list[Any], budget: float, max_duration: float | None) -> None:
    from evenbatch.tasks.speech._internal import named

    oversize = [utterance for utterance in utterances if 0 < budget < utterance.duration <= (max_duration or math.inf)]
    if oversize:
        longest = max(oversize, key=lambda utterance: utterance.duration)
        raise ValueError(
            f"{len(oversize):,} of {len(utterances):,} utterances are longer than the budget of {budget:g} s. The "
            f"longest is {named(longest)}. Pass --budget {math.ceil(longest.duration)} to train on them, or "
            f"--max-duration {budget:g} to leave them out."
        )


@app.command()
def evaluate(
    manifests: _Manifests,
    model: options.ModelOption,
    budget: _Budget = defaults.SECONDS,
    predictions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each utterance's reference, transcript and errors.")
    ] = None,
    overwrite: options.OverwriteOption = False,
    empty: _EmptyOption = _Empty.refuse,
    channel: _Channel = None,
    allow_damage: _AllowDamage = False,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Give the word and character error rates, from 0 to 100."""
    from evenbatch.tasks import speech  # isort: skip
    from evenbatch.tasks.speech._internal import files_of, json_lines, scored
    from evenbatch.training import _internal as training

    quieten()
    inputs = chain([Path(model)], files_of(manifests, channel))
    output = predictions and guard_file(predictions, "speech evaluate", inputs=inputs, overwrite=overwrite)
    utterances = speech.read_utterances(manifests, channel=channel, allow_damage=allow_damage)
    task = speech.TranscriptionTask(utterances, *speech.load(model), empty=empty.value)
    results = training.predictions(task, budget, None, device)
    if output and is_first_rank():
        output.write(json_lines(output.path, scored(task, results)))
    report(task.metric(results), as_json)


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
    overwrite: options.OverwriteOption = False,
    channel: _Channel = None,
    allow_damage: _AllowDamage = False,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Print each file's path and transcript, in the order given."""
    from evenbatch.tasks import speech
    from evenbatch.tasks.speech._internal import audio_files, subtitle_names

    quieten()
    files = audio_files(audio)
    if subtitles:
        names = dict(zip(files, map(Path.as_posix, subtitle_names(files, subtitle_format.value)), strict=True))
        output = guard_folder(
            subtitles, "speech transcribe", names.values(), inputs=[model, *files], overwrite=overwrite
        )
    found = speech.transcribe_words(
        files, *speech.load(model), budget=budget, device=device, channel=channel, allow_damage=allow_damage
    )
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
        cues = {names[path]: speech.subtitles(transcript, subtitle_format.value) for path, transcript in heard}
        output.write((name, text.encode()) for name, text in cues.items())
    if failed:
        raise ValueError(
            "\n".join([f"{len(failed):,} of {len(set(files)):,} files were not transcribed.", *failed.values()])
        )
