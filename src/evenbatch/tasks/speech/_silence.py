"""Tell an empty transcript that means silence from one that was never filled in."""

import math
from collections.abc import Sequence

import numpy as np

from evenbatch._support.checks import one_of
from evenbatch.tasks.speech._utterance import Utterance, audio_of, named, without

_RATE, _FRAME, _BLOCK = 16_000, 1600, 30  # samples a second, samples, and seconds that are read at once
_QUIET = 10 ** (-60 / 20)  # of full scale. No frame of a silent recording is louder.


def with_transcripts(utterances: Sequence[Utterance], empty: str) -> list[Utterance]:
    """`empty` says what becomes of an utterance that has sound and no text: "refuse", "silence" or "skip"."""
    if one_of("empty", empty, ("refuse", "silence", "skip")) == "silence":
        return list(utterances)
    untranscribed = [not any(map(str.isalnum, utterance.text)) and _has_sound(utterance) for utterance in utterances]
    if empty == "refuse" and any(untranscribed):
        raise ValueError(
            f"{sum(untranscribed):,} of {len(utterances):,} utterances have sound and an empty transcript. The first "
            f"is {named(utterances[untranscribed.index(True)])}. Fill them in, pass --empty skip to leave them out, "
            'or pass --empty silence if nobody speaks in them. In Python, pass empty="skip" or "silence".'
        )
    return without(utterances, untranscribed, "with sound and an empty transcript")


def _has_sound(utterance: Utterance) -> bool:
    for start in range(0, math.ceil(utterance.duration), _BLOCK):
        samples = audio_of(utterance, _RATE, start, start + _BLOCK)
        frames = np.pad(samples, (0, -len(samples) % _FRAME)).reshape(-1, _FRAME)
        if (frames.std(axis=1) > _QUIET).any():
            return True
    return False
