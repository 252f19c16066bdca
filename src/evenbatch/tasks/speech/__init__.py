"""Speech: manifests, and CTC training, evaluation and transcription that batching cannot change."""

from evenbatch._support.extras import require

require("speech", "torch", "accelerate", "transformers", "soundfile", "soxr", "jiwer")

from evenbatch.tasks.speech._folder import Found, make_manifest
from evenbatch.tasks.speech._manifest import Utterance, read_utterances
from evenbatch.tasks.speech._model import load
from evenbatch.tasks.speech._task import SpeechTask
from evenbatch.tasks.speech._transcribe import TranscriptionTask, transcribe

__all__ = [
    "Found",
    "SpeechTask",
    "TranscriptionTask",
    "Utterance",
    "load",
    "make_manifest",
    "read_utterances",
    "transcribe",
]
