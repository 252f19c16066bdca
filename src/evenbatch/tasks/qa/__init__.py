"""Extractive question answering: training with no padding, SQuAD's scores, and answers from many documents."""

from evenbatch._support.extras import require

require("qa", "torch", "accelerate", "transformers", takes_transformers_4=True)  # FARMReader runs beside Haystack 1
require("qa", "inscriptis", "mammoth", "pypdfium2", "w3lib")

from evenbatch.tasks.qa._answer import AnswerTask, ask, predict
from evenbatch.tasks.qa._documents import read_documents
from evenbatch.tasks.qa._model import load
from evenbatch.tasks.qa._rank import Answer
from evenbatch.tasks.qa._score import scores
from evenbatch.tasks.qa._squad import Question, read_questions
from evenbatch.tasks.qa._task import QuestionTask
from evenbatch.tasks.qa._windows import Windowing

__all__ = [
    "Answer",
    "AnswerTask",
    "Question",
    "QuestionTask",
    "Windowing",
    "ask",
    "load",
    "predict",
    "read_documents",
    "read_questions",
    "scores",
]
