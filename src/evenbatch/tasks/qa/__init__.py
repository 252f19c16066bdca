"""Extractive question answering: training with no padding, SQuAD's scores, and answers from any length of context."""

from evenbatch._support.extras import require

require("qa", "torch", "accelerate", "transformers")

from evenbatch.tasks.qa._answer import Answer, AnswerTask, ask
from evenbatch.tasks.qa._model import load
from evenbatch.tasks.qa._squad import Question, read_questions
from evenbatch.tasks.qa._task import QuestionTask
from evenbatch.tasks.qa._windows import Windowing

__all__ = ["Answer", "AnswerTask", "Question", "QuestionTask", "Windowing", "ask", "load", "read_questions"]
