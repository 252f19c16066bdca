"""Haystack 1's names for training a reader. docs/migrating.md lists what differs."""

import evenbatch.tasks.qa  # noqa: F401  # isort: skip - first, so that a missing package names its extra

from evenbatch.compat.haystack._data import DataSilo, SquadProcessor, Tokenizer
from evenbatch.compat.haystack._model import AdaptiveModel, LanguageModel, QuestionAnsweringHead
from evenbatch.compat.haystack._training import Trainer, initialize_device_settings, initialize_optimizer, set_all_seeds

__all__ = [
    "AdaptiveModel",
    "DataSilo",
    "LanguageModel",
    "QuestionAnsweringHead",
    "SquadProcessor",
    "Tokenizer",
    "Trainer",
    "initialize_device_settings",
    "initialize_optimizer",
    "set_all_seeds",
]
