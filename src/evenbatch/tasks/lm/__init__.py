"""Language models: token files, training on whole documents, evaluation and generation."""

from evenbatch._support.extras import require

require("lm", "torch", "accelerate", "transformers")

from evenbatch.tasks.lm._generate import generate
from evenbatch.tasks.lm._model import load
from evenbatch.tasks.lm._prepare import Prepared, prepare
from evenbatch.tasks.lm._task import LanguageTask
from evenbatch.tasks.lm._windows import get_batch

__all__ = ["LanguageTask", "Prepared", "generate", "get_batch", "load", "prepare"]
