"""Write a model's transcripts as a manifest, which can then be trained on."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from evenbatch._support.outputs import OutputFile, guard_file
from evenbatch._support.types import Source
from evenbatch.tasks import _defaults
from evenbatch.tasks.speech._corpora import files_of, json_lines, manifest_path
from evenbatch.tasks.speech._inputs import expand, utterances_of
from evenbatch.tasks.speech._transcribe import Transcript, transcripts_of
from evenbatch.tasks.speech._utterance import Utterance


def pseudo_label(
    paths: Source | Sequence[Source],
    out: Source,
    model: Any,
    extractor: Any,
    tokenizer: Any,
    *,
    timestamps: bool = False,
    budget: float = _defaults.SECONDS,
    device: str = "auto",
    channel: int | None = None,
    allow_damage: bool = False,
    overwrite: bool = False,
) -> list[Transcript]:
    """Transcribe corpora, recordings and folders, write a manifest of them, and return the transcripts.

    Audio that cannot be decoded is left out of the manifest, and then named in a `ValueError`.

    Args:
        paths: A corpus needs no transcripts.
        out: The manifest to write.
        model: A transformers CTC model. It, `extractor` and `tokenizer` are as from `load`.
        timestamps: Also write each line's `words`.
        overwrite: Replace a file that is not an earlier result, or has been edited since.
    """
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    audio, corpora = expand(names, channel, allow_damage, prefer_corpus=True)
    output = guard_file(
        out, "speech transcribe", inputs=inputs_of(audio, corpora, channel, model.name_or_path), overwrite=overwrite
    )
    utterances = list(utterances_of(audio, channel, allow_damage))
    transcripts = transcripts_of(utterances, (model, extractor, tokenizer), budget, device)
    if os.environ.get("RANK", "0") == "0":
        write_labels(output, utterances, transcripts, timestamps)
    raise_failures(transcripts)
    return transcripts


def inputs_of(
    audio: Iterable[str | Utterance], corpora: Sequence[str], channel: int | None, model: str
) -> Iterator[Source]:
    yield Path(model)
    yield from (item for item in audio if isinstance(item, str))
    yield from files_of(corpora, channel, need_texts=False)


def write_labels(
    output: OutputFile, utterances: Sequence[Utterance | str], transcripts: Sequence[Transcript], timestamps: bool
) -> None:
    """If nothing was transcribed, an earlier manifest stays."""
    records = [
        _record(utterance, transcript, output.path, timestamps)
        for utterance, transcript in zip(utterances, transcripts, strict=True)
        if isinstance(utterance, Utterance) and not transcript.error
    ]
    if records:
        output.write(json_lines(output.path, records))


def raise_failures(transcripts: Sequence[Transcript]) -> None:
    if errors := [transcript.error for transcript in transcripts if transcript.error]:
        raise ValueError("\n".join([f"{len(errors):,} of {len(transcripts):,} files were not transcribed.", *errors]))


def _record(utterance: Utterance, transcript: Transcript, manifest: Path, timestamps: bool) -> dict[str, Any]:
    confidences = [word.confidence for word in transcript.words]
    record: dict[str, Any] = {
        "audio_filepath": manifest_path(utterance.path, manifest),
        "offset": utterance.offset,
        "duration": utterance.duration,
        "text": transcript.text,
        "confidence": round(fmean(confidences), 3) if confidences else 0.0,
    }
    if utterance._channel is not None:
        record["channel"] = utterance._channel
    notes = {name: value for name, value in (utterance._notes or {}).items() if value == value}  # NaN is no JSON
    if original := notes.get("original_text") or utterance.text:  # a second round keeps the first's
        record["original_text"] = original
    if timestamps:
        record["words"] = list(map(asdict, transcript.words))
    return record | {name: value for name, value in notes.items() if name.casefold() not in record}
