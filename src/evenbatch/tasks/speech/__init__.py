"""Speech: manifests, and CTC training, evaluation and transcription that batching cannot change."""

from evenbatch._support.extras import require

require("speech", "torch", "accelerate", "transformers", "av", "soundfile", "soxr", "jiwer")

from evenbatch.tasks.speech._augmentation import Augmentation
from evenbatch.tasks.speech._corpora import Found, make_manifest, read_utterances
from evenbatch.tasks.speech._labelling import pseudo_label
from evenbatch.tasks.speech._model import load
from evenbatch.tasks.speech._subtitles import subtitles
from evenbatch.tasks.speech._task import SpeechTask
from evenbatch.tasks.speech._transcribe import Transcript, TranscriptionTask, Word, transcribe, transcribe_words
from evenbatch.tasks.speech._utterance import Utterance

__all__ = [
    "Augmentation",
    "Found",
    "SpeechTask",
    "Transcript",
    "TranscriptionTask",
    "Utterance",
    "Word",
    "load",
    "make_manifest",
    "pseudo_label",
    "read_utterances",
    "subtitles",
    "transcribe",
    "transcribe_words",
]
