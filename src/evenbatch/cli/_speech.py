"""`evenbatch speech`. Each command imports the task itself, as that takes seconds and may not be installed."""

import math
from collections.abc import Callable, Iterator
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
from evenbatch.cli._train import TrainingFlags, budget_flag, fixed_budget, with_training_flags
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
        metavar="CORPUS...",
        help="NeMo manifests, Lhotse cuts, Parquet files, or Kaldi, datasets or metadata.csv folders.",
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
    budget: Annotated[Any, budget_flag("Seconds of audio in a batch.", whole=False)] = defaults.TRAINING_SECONDS,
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
    speeds: Annotated[
        str, typer.Option(metavar="S,S...", help="Train on each utterance at each of these, such as 0.9,1,1.1.")
    ] = "1",
    noise: Annotated[
        str | None, typer.Option(metavar="PATH", help="Add noise from a recording, a folder or a corpus, or white.")
    ] = None,
    snr: Annotated[
        str | None, typer.Option(metavar="LOW,HIGH", help="Speech over noise, in dB. By default 10,30.")
    ] = None,
    noise_probability: Annotated[
        float | None, typer.Option(metavar="P", help="The chance that an utterance gets noise. By default 0.5.")
    ] = None,
    empty: _EmptyOption = _Empty.refuse,
    channel: _Channel = None,
    allow_damage: _AllowDamage = False,
) -> None:
    """Fine-tune a CTC model."""
    from evenbatch.tasks import speech  # isort: skip - first, so that a missing package names this extra
    from evenbatch import training
    from evenbatch.tasks.speech._internal import StoredRunTask, load_for_stored_run
    from evenbatch.training._internal import stored_identity

    quieten()
    shares = None if weights is None else weights_of(weights, manifests)
    settings = flags.settings(budget=budget, lr=lr, weights=shares)
    augmentation = speech.Augmentation(**_augmentation_options(speeds, noise, snr, noise_probability))
    seconds = fixed_budget(budget) or math.inf
    read = partial(speech.read_utterances, channel=channel, allow_damage=allow_damage)
    sources = {name: read(path) for name, path in zip(shares or (), manifests, strict=False)}
    utterances = list(chain.from_iterable(sources.values())) or read(manifests)
    held_out = flags.validation and read(flags.validation)
    kind = speech.SpeechTask
    load: Callable[..., tuple[Any, Any, Any]] = speech.load
    if (stored := stored_identity(flags.out)) and not stored.get("spelt in full"):  # an earlier release began the run
        kind, load, skip_unusable = StoredRunTask, load_for_stored_run, True
        empty = _Empty.silence if empty is _Empty.refuse else empty
        max_duration = min(max_duration or seconds, seconds)
    _check_budget(utterances, seconds, max_duration, min(augmentation.speeds))
    _check_noise(augmentation._recordings, held_out or [])
    texts = [utterance.text for utterance in utterances]
    loaded = load(model, texts=texts, vocabulary=vocabulary.value, seed=flags.seed)
    task = kind(
        sources or utterances,
        *loaded,
        min_duration=min_duration,
        max_duration=max_duration,
        train_convolutions=train_convolutions,
        empty=empty.value,
        skip_unusable=skip_unusable,
        augmentation=augmentation,
    )
    scoring = speech.TranscriptionTask(held_out, *loaded, empty=empty.value) if held_out else None
    result = training.fit(task, settings, validation=scoring)
    hours = (
        sum(utterance.duration for utterance in utterances) - sum(utterance.duration for utterance in task.utterances)
    ) / 3600
    left_out = {"utterances": len(utterances) - len(task.utterances), "hours": round(abs(hours), 9)}
    report({**asdict(result), "left_out": left_out}, flags.as_json)


def _augmentation_options(speeds: str, noise: str | None, snr: str | None, probability: float | None) -> dict[str, Any]:
    chosen: dict[str, Any] = {"speeds": _numbers("--speeds", speeds), "noise": noise}
    if noise is None and (snr, probability) != (None, None):
        raise ValueError("--snr and --noise-probability set how --noise is added. Pass that too, or leave them out.")
    if snr is not None:
        levels = _numbers("--snr", snr)
        chosen["snr"] = levels * 2 if len(levels) == 1 else levels
    if probability is not None:
        chosen["noise_probability"] = probability
    return chosen


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag} is {text!r}. Pass numbers with commas between them.") from None


def _check_budget(utterances: list[Any], budget: float, max_duration: float | None, slowest: float) -> None:
    from evenbatch.tasks.speech._internal import named

    slowest = min(slowest, 1)  # an utterance may have to keep its own speed
    kept = [utterance for utterance in utterances if utterance.duration <= (max_duration or math.inf)]
    if oversize := [utterance for utterance in kept if 0 < budget < utterance.duration / slowest]:
        longest = max(oversize, key=lambda utterance: utterance.duration)
        slowed = f" at a speed of {slowest:g}" * (slowest < 1)
        limit = budget if slowest == 1 else (math.ceil(1000 * budget * slowest) - 1) / 1000
        raise ValueError(
            f"{len(oversize):,} of {len(utterances):,} utterances are longer than the budget of {budget:g} s{slowed}. "
            f"The longest is {named(longest)}. Pass --budget {math.ceil(longest.duration / slowest)} to train on "
            f"them, or --max-duration {limit:g} to leave them out."
        )


def _check_noise(noise: list[Any], held_out: list[Any]) -> None:
    from evenbatch.tasks.speech._internal import audio_key

    held_out_keys = set(map(audio_key, held_out)) if noise else set()
    if shared := [recording for recording in noise if held_out_keys and audio_key(recording) in held_out_keys]:
        raise ValueError(f"--noise has {shared[0].path}, which is in --validation too. Remove it from the noise.")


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
    audio: Annotated[list[str], typer.Argument(metavar="PATH...", help="Audio or video, folders, or corpora.")],
    model: options.ModelOption,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a manifest with the transcripts.")] = None,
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
    """Print each file's or utterance's transcript, in the order given, or write them as a manifest."""
    from evenbatch.tasks import speech
    from evenbatch.tasks.speech import _internal as internal

    quieten()
    items, corpora = internal.expand(audio, channel, allow_damage, prefer_corpus=out is not None)
    labels = list(map(internal.label_of, items))
    inputs = partial(internal.inputs_of, items, corpora, channel, model)
    output = out and guard_file(out, "speech transcribe", inputs=inputs(), overwrite=overwrite)
    if subtitles:
        if corpora:
            raise ValueError(f"{corpora[0]} is a corpus, and --subtitles are of whole files. Name the recordings.")
        names = dict(zip(labels, map(Path.as_posix, internal.subtitle_names(labels, subtitle_format)), strict=True))
        folder = guard_folder(subtitles, "speech transcribe", names.values(), inputs=inputs(), overwrite=overwrite)
    utterances = list(internal.utterances_of(items, channel, allow_damage))
    transcripts = internal.transcripts_of(utterances, speech.load(model), budget, device)
    labelled = list(zip(labels, transcripts, strict=True))
    heard = [(label, transcript) for label, transcript in labelled if not transcript.error]
    failed = {label: transcript.error for label, transcript in labelled if transcript.error}
    if output:
        if is_first_rank():
            internal.write_labels(output, utterances, transcripts, timestamps)
        counts = {"utterances": len(heard), "empty": sum(not transcript.text for _, transcript in heard)}
        report({**counts, "failed": failed} if as_json else counts, as_json)
    elif heard or as_json:
        result: dict[str, Any] = {"transcripts": {label: transcript.text for label, transcript in heard}}
        if timestamps or subtitles:
            result["words"] = {label: list(map(asdict, transcript.words)) for label, transcript in heard}
        report({**result, "failed": failed}, as_json, "\n".join(_transcript_lines(heard, timestamps)))
    if subtitles and is_first_rank():
        cues = {names[label]: speech.subtitles(transcript, subtitle_format.value) for label, transcript in heard}
        folder.write((name, text.encode()) for name, text in cues.items())
    internal.raise_failures(transcripts)


def _transcript_lines(heard: list[tuple[str, Any]], timestamps: bool) -> Iterator[str]:
    for label, transcript in heard:
        yield f"{label}\t{transcript.text}"
        for word in transcript.words if timestamps else ():
            yield f"\t{word.start:.2f}\t{word.end:.2f}\t{word.confidence:.2f}\t{word.word}"
