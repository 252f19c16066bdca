"""What other layers need of this package, and users do not."""

from evenbatch.tasks._pretrained import load, load_model, local_folder
from evenbatch.tasks.qa._answer import answers_and_metric
from evenbatch.tasks.qa._farm import farm_folder, farm_model, farm_tokenizer, supersede_farm
from evenbatch.tasks.qa._model import with_vocabulary
from evenbatch.tasks.qa._score import language_in, language_of, matched
from evenbatch.tasks.qa._spans import Logits, ScoredWindow, Span, SpanTask, scored_windows
from evenbatch.tasks.qa._squad import has_unanswerable, question_keys, questions_in
from evenbatch.tasks.qa._task import held_out, labelled
from evenbatch.tasks.qa._windows import Encoded, Window
