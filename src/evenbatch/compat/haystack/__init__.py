"""Haystack 1's names for training and using a reader. docs/migrating.md lists what differs."""

import evenbatch.tasks.qa  # noqa: F401  # isort: skip - first, so that a missing package names its extra

from evenbatch.compat._lacking import lacking
from evenbatch.compat.haystack._data import DataSilo, SquadProcessor, Tokenizer
from evenbatch.compat.haystack._model import AdaptiveModel, LanguageModel, QuestionAnsweringHead
from evenbatch.compat.haystack._reader import FARMReader
from evenbatch.compat.haystack._schema import Answer, Document, Span
from evenbatch.compat.haystack._stopping import EarlyStopping
from evenbatch.compat.haystack._training import Trainer, initialize_device_settings, initialize_optimizer, set_all_seeds

__all__ = [
    "AdaptiveModel",
    "Answer",
    "DataSilo",
    "Document",
    "EarlyStopping",
    "FARMReader",
    "LanguageModel",
    "QuestionAnsweringHead",
    "Span",
    "SquadProcessor",
    "Tokenizer",
    "Trainer",
    "initialize_device_settings",
    "initialize_optimizer",
    "set_all_seeds",
]

__getattr__ = lacking(
    __name__,
    "Haystack",
    "For the rest, such as retrievers and document stores, use Haystack, whose pipelines take this FARMReader.",
    {
        "nodes schema utils modeling": "Import them from this module itself, which has no submodules.",
        "TransformersReader Inferencer QAInferencer": "Use FARMReader.",
        "Pipeline ExtractiveQAPipeline": "Import it from Haystack, and give it this FARMReader.",
        "Evaluator": "Use FARMReader.eval_on_file.",
        "Processor": "Use SquadProcessor.",
        "FeatureExtractor": "Use Tokenizer.load.",
        "get_language_model": "Use LanguageModel.load.",
        "PreProcessor": "Use Haystack's. Without a retriever, pass documents whole.",
        "convert_files_to_docs TextConverter": "Use evenbatch.tasks.qa.read_documents.",
        "print_answers": 'Print each of result["answers"].',
        "fetch_archive_from_http": "Use urllib.request.urlretrieve and shutil.unpack_archive.",
    },
)
