"""Haystack's tokenizer, processor and silo."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch.utils.data import DataLoader

from evenbatch._support.checks import one_of, whole
from evenbatch._support.types import Source
from evenbatch.compat._refuse import refuse
from evenbatch.tasks.qa import Question, Windowing, read_questions
from evenbatch.tasks.qa._internal import Encoded, Window, labelled, load
from evenbatch.tensors import pad


class Tokenizer:
    @staticmethod
    def load(
        pretrained_model_name_or_path: Source,
        revision: str | None = None,
        *,
        use_fast: bool = True,
        do_lower_case: bool | None = None,
        **others: object,
    ) -> Any:
        refuse("Tokenizer.load", others)
        if not use_fast:
            raise ValueError("Tokenizer.load does not support use_fast=False, which gives no offsets. Leave it out.")
        case = {} if do_lower_case is None else {"do_lower_case": do_lower_case}
        return load(transformers.AutoTokenizer, pretrained_model_name_or_path, revision=revision, **case)


class SquadProcessor:
    """`doc_stride` is the step from one window to the next, as in Haystack, and not their overlap."""

    def __init__(
        self,
        tokenizer: Any,
        max_seq_len: int,
        data_dir: Source | None,
        label_list: list[str] | None = None,
        metric: str = "squad",
        train_filename: Source | None = "train-v2.0.json",
        dev_filename: Source | None = "dev-v2.0.json",
        test_filename: Source | None = None,
        dev_split: float = 0,
        doc_stride: int = 128,
        max_query_length: int = 64,
        **others: object,
    ) -> None:
        labels = None if label_list == ["start_token", "end_token"] else label_list
        refuse("SquadProcessor", {"label_list": labels, "dev_split": dev_split or None, **others})
        one_of("metric", metric, ("squad",))
        self.tokenizer, self.data_dir = tokenizer, Path(data_dir or ".")
        self.max_seq_len, self.doc_stride, self.max_query_length = max_seq_len, doc_stride, max_query_length
        self.train_filename, self.dev_filename, self.test_filename = train_filename, dev_filename, test_filename
        self._windowing = Windowing(length=max_seq_len, stride=doc_stride, question_length=max_query_length)

    def save(self, save_dir: Source) -> None:
        """Save the tokenizer, so that a folder with the model in it too serves `qa evaluate` and `qa ask`."""
        self.tokenizer.save_pretrained(save_dir)


class DataSilo:
    """Each of `loaders` has Haystack's length, and gives padded inputs. `Trainer` packs the same windows instead.

    `max_processes` is a ceiling, and one process is always enough.
    """

    def __init__(
        self,
        processor: SquadProcessor,
        batch_size: int,
        eval_batch_size: int | None = None,
        *,
        max_processes: int = 128,
        **others: object,
    ) -> None:
        refuse("DataSilo", others)
        self.processor, self.batch_size = processor, whole("batch_size", batch_size, least=1)
        self.eval_batch_size = whole("eval_batch_size", eval_batch_size or batch_size, least=1)
        names = {"train": processor.train_filename, "dev": processor.dev_filename, "test": processor.test_filename}
        self._questions = {part: read_questions(processor.data_dir / name) for part, name in names.items() if name}
        self.loaders = {part: self._loader(part, self._questions.get(part)) for part in names}

    def get_data_loader(self, dataset_name: str) -> DataLoader[Any] | None:
        return self.loaders[dataset_name]

    def n_samples(self, dataset_name: str) -> int:
        loader: Any = self.loaders[dataset_name]
        return 0 if loader is None else len(loader.dataset)

    def _loader(self, part: str, questions: list[Question] | None) -> DataLoader[Any] | None:
        if questions is None:
            return None
        encoded, training = Encoded(questions, self.processor.tokenizer, self.processor._windowing), part == "train"
        windows: Any = labelled(encoded, None)[0] if training else encoded.every_window()
        collate = partial(_padded, encoded, self.processor.tokenizer.pad_token_id or 0)
        size = self.batch_size if training else self.eval_batch_size
        return DataLoader(windows, size, shuffle=training and bool(windows), collate_fn=collate)


def _padded(encoded: Encoded, padding: int, windows: list[Window]) -> Any:
    return pad([encoded.sample(window)[0] for window in windows], values={"input_ids": padding})
