"""Haystack's tokenizer, processor and silo."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch.utils.data import DataLoader

from evenbatch._support.checks import number, one_of, whole
from evenbatch._support.types import Source
from evenbatch.compat._refuse import refuse
from evenbatch.tasks.qa import Question, Windowing, read_questions
from evenbatch.tasks.qa._internal import (
    Encoded,
    Window,
    farm_folder,
    farm_tokenizer,
    held_out,
    labelled,
    load,
    question_keys,
    with_vocabulary,
)
from evenbatch.tensors import pad

_log = logging.getLogger("evenbatch")
_LABELS = ["start_token", "end_token"]
_HUB = {"use_auth_token": "token", "local_files_only": "local_files_only", "force_download": "force_download"}


def hub_options(owner: str, others: dict[str, object]) -> dict[str, object]:
    """Those of a call's other arguments that say how to reach the hub, under transformers' names. Refuse the rest."""
    refuse(owner, {name: value for name, value in others.items() if name not in _HUB})
    return {_HUB[name]: value for name, value in others.items() if name in _HUB and value is not None}


class Tokenizer:
    """Holds only `load`, which gives a transformers tokenizer."""

    @staticmethod
    def load(
        pretrained_model_name_or_path: Source,
        revision: str | None = None,
        *,
        use_fast: bool = True,
        do_lower_case: bool | None = None,
        **others: object,
    ) -> Any:
        """Load the tokenizer of a hub name, a model's folder, or a folder that Haystack saved."""
        hub = hub_options("Tokenizer.load", others)
        if not use_fast:
            raise ValueError("Tokenizer.load does not support use_fast=False, which gives no offsets. Leave it out.")
        case = {} if do_lower_case is None else {"do_lower_case": do_lower_case}
        if folder := farm_folder(pretrained_model_name_or_path):
            return farm_tokenizer(folder, **case)
        tokenizer = load(transformers.AutoTokenizer, pretrained_model_name_or_path, revision=revision, **case, **hub)
        return with_vocabulary(tokenizer, pretrained_model_name_or_path)


class SquadProcessor:
    """Names the files of questions under `data_dir`, and says how their contexts are cut into windows.

    `max_seq_len` is the tokens in a window. `doc_stride` is the step from one to the next, and not their overlap.
    With `skip_unusable`, training questions whose answer is in no window are left out, and not refused.
    """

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
        max_query_length: int | None = None,
        *,
        skip_unusable: bool = False,
        **others: object,
    ) -> None:
        labels = None if label_list == _LABELS else label_list
        refuse("SquadProcessor", {"label_list": labels, **others})
        one_of("metric", metric, ("squad",))
        self.dev_split = number("dev_split", dev_split or 0, "Pass a share of the questions, from 0 to 1.", least=0)
        self.tasks = {"question_answering": {"label_list": list(_LABELS), "metric": metric}}
        self.tokenizer, self.data_dir = tokenizer, Path(data_dir or ".")
        self.max_seq_len, self.doc_stride, self.max_query_length = max_seq_len, doc_stride, max_query_length
        self.train_filename, self.dev_filename, self.test_filename = train_filename, dev_filename, test_filename
        self.skip_unusable = skip_unusable
        _ = self._windowing  # which checks the three

    @property
    def _windowing(self) -> Windowing:
        return Windowing(length=self.max_seq_len, stride=self.doc_stride, question_length=self.max_query_length)

    def save(self, save_dir: Source) -> None:
        """Save the tokenizer, so that a folder with the model in it too serves `qa evaluate` and `qa ask`."""
        Path(save_dir).mkdir(parents=True, exist_ok=True)  # transformers only logs it when that is a file
        self.tokenizer.save_pretrained(save_dir)


class DataSilo:
    """Reads a processor's files, and holds their questions for `Trainer`.

    Each of `loaders` has Haystack's length, and gives padded inputs. `Trainer` packs the same windows instead.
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
        if processor.dev_split and "dev" in self._questions:
            _log.warning("dev_split is not used, as there is a dev file. Pass dev_filename=None to use it.")
        elif processor.dev_split and "train" in self._questions:
            self._questions["train"], self._questions["dev"] = held_out(self._questions["train"], processor.dev_split)
        self._leave_out_held_out()
        self.loaders = {part: self._loader(part, self._questions.get(part)) for part in names}

    def get_data_loader(self, dataset_name: str) -> DataLoader[Any] | None:
        """The loader of "train", "dev" or "test", or None if there are no such questions."""
        return self.loaders[dataset_name]

    def n_samples(self, dataset_name: str) -> int:
        """The number of windows in "train", "dev" or "test"."""
        loader: Any = self.loaders[dataset_name]
        return 0 if loader is None else len(loader.dataset)

    def _leave_out_held_out(self) -> None:
        training = self._questions.get("train", [])
        held_out_keys = set(question_keys([*self._questions.get("dev", []), *self._questions.get("test", [])]))
        keys = question_keys(training)
        kept = [question for question, key in zip(training, keys, strict=True) if key not in held_out_keys]
        if len(kept) == len(training):
            return
        if not kept:
            raise ValueError("Every training question is in the dev or test file too. Name files with other questions.")
        _log.warning("Left out %d training questions that are in the dev or test file too.", len(training) - len(kept))
        self._questions["train"] = kept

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
