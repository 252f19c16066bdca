"""Haystack's `FARMReader`."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from evenbatch._support.checks import whole
from evenbatch._support.types import Source
from evenbatch.compat._refuse import refuse
from evenbatch.compat.haystack._data import DataSilo, SquadProcessor, Tokenizer
from evenbatch.compat.haystack._model import AdaptiveModel, QuestionAnsweringHead, one_device
from evenbatch.compat.haystack._pipelines import as_node, schema_in_use
from evenbatch.compat.haystack._results import ANSWER_LENGTH, Candidate, Ranking, without_duplicates
from evenbatch.compat.haystack._schema import Answer, Document
from evenbatch.compat.haystack._stopping import EarlyStopping
from evenbatch.compat.haystack._training import Trainer, initialize_device_settings, initialize_optimizer, set_all_seeds
from evenbatch.tasks._internal import defaults
from evenbatch.tasks.qa import Question, read_questions
from evenbatch.tasks.qa._internal import ScoredWindow, SpanTask, local_folder, scored_windows
from evenbatch.training._internal import predictions

_EDGE = "output_1"  # by which a result leaves a node
_NO_DOCUMENTS = 1024.0  # Haystack's logit for no answer, and its gap, when there is nothing to read


@dataclass(eq=False)
class QAInferencer:
    """The parts of a reader that scripts reach through `reader.inferencer`."""

    model: AdaptiveModel
    processor: SquadProcessor
    batch_size: int


class FARMReader:
    """Find the words in some documents that answer a question, and fine-tune the model that does so.

    The arguments are Haystack's. `inferencer` holds only the `model`, the `processor` and the `batch_size`.
    `num_processes` and `preprocessing_batch_size` are ceilings, which one process always keeps under.

    In a program that has imported Haystack, a reader is a node for its pipelines, and gives its own `Answer`s.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        return object.__new__(as_node(cls))

    def __init__(
        self,
        model_name_or_path: Source,
        model_version: str | None = None,
        context_window_size: int = 150,
        batch_size: int = 50,
        use_gpu: bool = True,
        devices: Sequence[Any] | None = None,
        no_ans_boost: float = 0.0,
        return_no_answer: bool = False,
        top_k: int = 10,
        top_k_per_candidate: int = 3,
        top_k_per_sample: int = 1,
        num_processes: int | None = None,
        max_seq_len: int = 256,
        doc_stride: int = 128,
        progress_bar: bool = True,
        duplicate_filtering: int = 0,
        use_confidence_scores: bool = True,
        confidence_threshold: float | None = None,
        *,
        local_files_only: bool = False,
        force_download: bool = False,
        use_auth_token: str | bool | None = None,
        max_query_length: int | None = None,
        preprocessing_batch_size: int | None = None,
        **others: object,
    ) -> None:
        refuse("FARMReader", {"duplicate_filtering": duplicate_filtering > 0 and duplicate_filtering, **others})
        self.model_name_or_path, self.top_k = model_name_or_path, whole("top_k", top_k, least=1)
        self.top_k_per_candidate = whole("top_k_per_candidate", top_k_per_candidate, least=1)
        self.return_no_answers, self.confidence_threshold = return_no_answer, confidence_threshold
        whole("batch_size", batch_size, least=1)
        whole("context_window_size", context_window_size, least=0)
        whole("top_k_per_sample", top_k_per_sample, least=1)
        self.devices = [_device(use_gpu, devices)]
        hub: dict[str, Any] = {"local_files_only": local_files_only, "force_download": force_download}
        hub |= {"revision": model_version, "use_auth_token": use_auth_token}
        model = AdaptiveModel.convert_from_transformers(model_name_or_path, self.devices[0], **hub)
        windows: dict[str, Any] = {"doc_stride": doc_stride, "max_query_length": max_query_length}
        processor = SquadProcessor(Tokenizer.load(model_name_or_path, **hub), max_seq_len, None, **windows)
        self.inferencer = QAInferencer(model.eval(), processor, batch_size)
        head = self._head
        head.n_best, head.n_best_per_sample = top_k_per_candidate + 1, top_k_per_sample
        head.no_ans_boost, head.duplicate_filtering = no_ans_boost, duplicate_filtering
        head.use_confidence_scores_for_ranking, head.context_window_size = use_confidence_scores, context_window_size

    def train(
        self,
        data_dir: Source,
        train_filename: Source,
        dev_filename: Source | None = None,
        test_filename: Source | None = None,
        use_gpu: bool | None = None,
        devices: Sequence[Any] | None = None,
        batch_size: int = 10,
        n_epochs: int = 2,
        learning_rate: float = 1e-5,
        max_seq_len: int | None = None,
        warmup_proportion: float = 0.2,
        dev_split: float = 0,
        evaluate_every: int = 300,
        save_dir: Source | None = None,
        num_processes: int | None = None,
        use_amp: bool | str = False,
        checkpoint_root_dir: Source = "model_checkpoints",
        checkpoint_every: int | None = None,
        *,
        grad_acc_steps: int = 1,
        early_stopping: EarlyStopping | None = None,
        max_query_length: int | None = None,
        skip_unusable: bool = False,
        **others: object,
    ) -> None:
        """Fine-tune the reader, and save it in `save_dir`, which is by default under saved_models."""
        refuse("FARMReader.train", others)
        set_all_seeds(42)
        model, own = self.inferencer.model, self.inferencer.processor
        folder = Path(save_dir or Path("saved_models", type(model.model.base_model).__name__.removesuffix("Model")))
        for target in filter(None, [folder, early_stopping.save_dir if early_stopping else None]):
            _check_replaceable(Path(target), self.model_name_or_path)
        device = self.devices[0] if use_gpu is None and not devices else _device(use_gpu, devices)
        processor = SquadProcessor(
            own.tokenizer,
            max_seq_len or own.max_seq_len,
            data_dir,
            train_filename=train_filename,
            dev_filename=dev_filename,
            test_filename=test_filename,
            dev_split=dev_split,
            doc_stride=own.doc_stride,
            max_query_length=max_query_length or own.max_query_length,
            skip_unusable=skip_unusable,
        )
        silo = DataSilo(processor, batch_size)
        _, optimizer, schedule = initialize_optimizer(
            model,
            -(-silo.n_samples("train") // batch_size),
            n_epochs,
            device,
            learning_rate,
            {"name": "AdamW", "weight_decay": 0.01, "fused": True},
            {"name": "LinearWarmup", "warmup_proportion": warmup_proportion},
            grad_acc_steps=grad_acc_steps,
        )
        trainer = Trainer(
            *(model, optimizer, silo, n_epochs, 0, device, schedule, evaluate_every),
            use_amp=use_amp,
            grad_acc_steps=grad_acc_steps,
            early_stopping=early_stopping,
            checkpoint_every=checkpoint_every,
            checkpoint_root_dir=checkpoint_root_dir if checkpoint_every else None,
        )
        folder.mkdir(parents=True, exist_ok=True)  # a bad path must not cost the training
        trainer.train()
        self.save(folder)

    def save(self, directory: Source) -> None:
        """Write one transformers model with its tokenizer."""
        self.inferencer.model.save(directory)
        self.inferencer.processor.save(directory)

    def predict(self, query: str, documents: Sequence[Document], top_k: int | None = None) -> dict[str, Any]:
        """Return the `query`, the best `answers` in all the documents, and `no_ans_gap`."""
        ((answers, gap),) = self._answer_all([(query, documents)], top_k)
        return {"query": query, "no_ans_gap": gap, "answers": answers}

    def predict_batch(
        self,
        queries: Sequence[str],
        documents: Sequence[Document] | Sequence[Sequence[Document]],
        top_k: int | None = None,
        batch_size: int | None = None,
    ) -> dict[str, Any]:
        """Return the `queries`, their `answers` and the `no_ans_gaps`. All the windows go through one plan.

        With a list of documents for each query, or with one query for several lists, `answers` has a list for each.
        With one list of documents, each query is asked of each document alone. `answers` then has a list for each
        document, and those are grouped by query if there are several.
        """
        if isinstance(queries, str):
            raise TypeError("queries is one string. Pass a list of them.")
        lists: list[Any] = list(documents)
        is_flat = bool(lists) and not isinstance(lists[0], list | tuple)
        if is_flat:
            jobs = [(query, [document]) for query in queries for document in lists]
        elif len(queries) in (1, len(lists)) or not lists:
            jobs = list(zip(list(queries) * len(lists) if len(queries) == 1 else queries, lists, strict=False))
        else:
            raise ValueError(f"There are {len(queries)} queries and {len(lists)} lists of documents. Give each one.")
        results = self._answer_all(jobs, top_k, batch_size)
        answers: list[Any] = [answers for answers, _ in results]
        if is_flat and len(queries) > 1:
            answers = [answers[start : start + len(lists)] for start in range(0, len(answers), len(lists))]
        return {"queries": queries, "answers": answers, "no_ans_gaps": [gap for _, gap in results]}

    def run(
        self,
        query: str,
        documents: Sequence[Document],
        top_k: int | None = None,
        labels: Any = None,
        add_isolated_node_eval: bool = False,
    ) -> tuple[dict[str, Any], str]:
        """As `predict`, for a pipeline. The last two arguments add `answers_isolated`, from the labels' documents."""
        result = self.predict(query, documents, top_k)
        if add_isolated_node_eval and labels is not None:
            result["answers_isolated"] = self.predict(query, _documents_of(labels), top_k)["answers"]
        return result, _EDGE

    def run_batch(
        self,
        queries: Sequence[str],
        documents: Sequence[Document] | Sequence[Sequence[Document]],
        top_k: int | None = None,
        batch_size: int | None = None,
        labels: Sequence[Any] | None = None,
        add_isolated_node_eval: bool = False,
    ) -> tuple[dict[str, Any], str]:
        """As `predict_batch`, for a pipeline. `labels` has an entry for each query."""
        result = self.predict_batch(queries, documents, top_k, batch_size)
        if add_isolated_node_eval and labels is not None:
            isolated = self.predict_batch(queries, list(map(_documents_of, labels)), top_k, batch_size)
            result["answers_isolated"] = isolated["answers"]
        return result, _EDGE

    def predict_on_texts(self, question: str, texts: Sequence[str], top_k: int | None = None) -> dict[str, Any]:
        """As `predict`, for plain strings."""
        if isinstance(texts, str):
            raise TypeError("texts is one string. Pass a list of them.")
        return self.predict(question, [Document(text) for text in texts], top_k)

    def eval_on_file(
        self, data_dir: Source, test_filename: Source, device: Any = None, **others: object
    ) -> dict[str, Any]:
        """Score the reader on a file of questions. The result has Haystack's keys, such as "EM" and "f1", up to 100.

        Answers are compared as `qa.scores` does, where Haystack compares positions.
        """
        refuse("FARMReader.eval_on_file", others)
        questions = read_questions(Path(data_dir, test_filename))
        ranking = Ranking.of(self._head)
        metrics = ranking.metrics(questions, self._read(questions, device or self.devices[0]))
        scaled = {name: value * (1 if name.startswith("Total") else 100) for name, value in metrics.items()}
        return scaled | {"top_n": ranking.n_best}

    @property
    def _head(self) -> QuestionAnsweringHead:
        return self.inferencer.model.prediction_heads[0]

    def _answer_all(
        self, jobs: Sequence[tuple[str, Sequence[Document]]], top_k: int | None, batch_size: int | None = None
    ) -> list[tuple[list[Answer], float]]:
        """For each query and its documents, the answers, and by how much the best span beats no answer."""
        top = whole("top_k", self.top_k if top_k is None else top_k, least=1)
        jobs = [(query, _with_text(documents)) for query, documents in jobs]
        asked = [
            Question(str(document.id), query, document.content) for query, documents in jobs for document in documents
        ]
        windows = iter(self._read(asked, self.devices[0], batch_size))
        return [self._best(documents, [next(windows) for _ in documents], top) for _, documents in jobs]

    def _best(
        self, documents: Sequence[Document], windows: list[list[ScoredWindow]], top: int
    ) -> tuple[list[Answer], float]:
        ranking = Ranking.of(self._head)
        rankings = list(map(ranking.candidates, windows))
        gap = max((gap for _, gap in rankings), default=_NO_DOCUMENTS)
        spans = without_duplicates(documents, [[span for span in ranked if span.end] for ranked, _ in rankings])
        answers = [
            self._answer(document, span)
            for document, candidates in zip(documents, spans, strict=True)
            for span in candidates[: self.top_k_per_candidate]
        ]
        if self.return_no_answers:
            best = max([0.0, *(span.logit for candidates in spans for span in candidates)])
            score = ranking.no_answer(best - gap if documents else _NO_DOCUMENTS).score
            schema = schema_in_use()
            nowhere = {name: [schema.Span(0, 0)] for name in ("offsets_in_document", "offsets_in_context")}
            answers.append(schema.Answer("", score=score, meta={}, **nowhere))
        least = self.confidence_threshold
        ordered = sorted(answers, reverse=True)[:top]
        return [answer for answer in ordered if least is None or (answer.score or 0) >= least], gap

    def _read(self, questions: list[Question], device: Any, batch_size: int | None = None) -> list[list[ScoredWindow]]:
        if not questions:
            return []
        model, processor = self.inferencer.model.model, self.inferencer.processor
        task = SpanTask(questions, model, processor.tokenizer, processor._windowing, ANSWER_LENGTH)
        most = self.inferencer.batch_size if batch_size is None else whole("batch_size", batch_size, least=1)
        results = predictions(task, defaults.TOKENS, most, str(one_device(device)), "fp32")
        return scored_windows(task, results)

    def _answer(self, document: Document, span: Candidate) -> Answer:
        """Its context is centred on it, and slides inwards at the document's ends."""
        text, start, end, meta = document.content, span.start, span.end, document.meta or {}
        half = max(self._head.context_window_size, end - start + 1) // 2
        first = max(min((start + end) // 2 - half, len(text) - 2 * half), 0)
        page = {"answer_page_number": meta["page_number"] + text.count("\f", 0, start)} if "page_number" in meta else {}
        schema = schema_in_use()
        return schema.Answer(
            text[start:end],
            score=span.score,
            context=text[first : first + 2 * half],
            offsets_in_document=[schema.Span(start, end)],
            offsets_in_context=[schema.Span(start - first, end - first)],
            document_ids=[str(document.id)],
            meta=page | deepcopy(meta),
        )


def _with_text(documents: Sequence[Document]) -> list[Document]:
    documents = list(documents)
    if not all(isinstance(getattr(document, "content", None), str) for document in documents):
        raise TypeError("documents must be a list of Documents of text. For strings, call predict_on_texts.")
    return [document for document in documents if document.content.strip()]


def _documents_of(labels: Any) -> list[Document]:
    """Those of Haystack's `MultiLabel`, each once."""
    return list({label.document.id: label.document for label in labels.labels}.values())


def _check_replaceable(folder: Path, start: Source) -> None:
    """Training may replace a reader that was saved earlier, but not the one that it starts from."""
    if not (folder / "config.json").exists():
        return
    remedy = "Pass another save_dir. To replace that model all the same, call save afterwards."
    if (source := local_folder(start)) and source.samefile(folder):
        raise ValueError(f"save_dir is {folder}, which is the model that training starts from. {remedy}")
    if b"ForQuestionAnswering" not in (folder / "config.json").read_bytes():
        raise ValueError(f"save_dir is {folder}, which holds a model that is no reader. {remedy}")


def _device(use_gpu: bool | None, devices: Sequence[Any] | None) -> Any:
    refuse("FARMReader", {"devices": devices if devices and len(devices) > 1 else None})
    return one_device(devices[0]) if devices else initialize_device_settings(use_gpu)[0]
