"""Train a tiny model with some options at one entry point, and watch what it learns from.

Each sample has one character that no other has. A sample counts as served when that character's embedding gets a
gradient, so fillers and trial passes do not count.
"""

import logging
import re
import string
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property

import datasets
import lightning
import torch
import transformers as hf
import trl
from accelerate import Accelerator
from pictures import picture
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, IterableDataset
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

import evenbatch as eb
from evenbatch import distributed, tensors, training
from evenbatch.distributed._collectives import gathered
from evenbatch.integrations import accelerate as on_accelerate
from evenbatch.integrations import lightning as on_lightning
from evenbatch.integrations.transformers import attach, measure

from support import processors

OPTIONS = (
    *("Padded", "Packed", "Mixture", "Stream", '"auto"'),
    *("step_budget", "buckets", "context_parallel", "Multimodal"),
)
MARKS = string.ascii_uppercase[:24]
SOURCES = {"first": slice(0, 12), "second": slice(12, 24)}
BUDGET, STEP_BUDGET, MIXTURE_STEPS = 128, 256, 2
_WIDTH = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_processor = cache(processors.gemma)


class Refused(Exception):
    """The product raised an error at the call that asks for the options."""


@contextmanager
def _asking():
    try:
        yield
    except (TypeError, ValueError) as error:
        raise Refused(str(error)) from error


class _Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(dict, self.samples)


@dataclass
class Case:
    """The data, the model and the arguments for a set of options. Each has the name that it has in the tables."""

    options: frozenset[str]
    folder: str

    def __contains__(self, option):
        return option in self.options

    @property
    def layout(self):
        needs_packing = "context_parallel" in self and "Padded" not in self
        return "packed" if "Packed" in self or needs_packing else "padded"

    @property
    def budget(self):
        return "auto" if '"auto"' in self else BUDGET

    @property
    def plan(self):
        """The keywords that every entry point has in common."""
        # In a longer window, the passes over such small sources would mix.
        window = {"window": 1} if self.steps else {}
        given = {
            "Mixture": {"weights": {"first": 1, "second": 1}} | window,
            '"auto"': {"max_samples": 2},  # or the whole dataset would be one batch
            "step_budget": {"step_budget": STEP_BUDGET},
            "buckets": {"buckets": [number % 2 for number in range(len(MARKS))]},
            "context_parallel": {"context_parallel": 2},
        }
        return {"layout": self.layout} | {
            name: value for option in self.options for name, value in given.get(option, {}).items()
        }

    @property
    def memory(self):
        return {"memory": "64GiB"} if '"auto"' in self else {}

    @property
    def steps(self):
        """Of a mixture that is no stream. Any other run lasts one epoch."""
        return {"steps": MIXTURE_STEPS} if "Mixture" in self and "Stream" not in self else {}

    def model(self):
        torch.manual_seed(0)
        tokenizer = _processor().tokenizer
        text = _WIDTH | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
        text |= {"eos_token_id": 1, "bos_token_id": None}
        if "Multimodal" not in self:
            return hf.LlamaForCausalLM(hf.LlamaConfig(**text))
        config = hf.Gemma3Config(
            text_config=text,
            vision_config=_WIDTH | {"image_size": 32, "patch_size": 8},
            mm_tokens_per_image=4,
            boi_token_index=tokenizer.boi_token_id,
            eoi_token_index=tokenizer.eoi_token_id,
            image_token_index=tokenizer.image_token_id,
        )
        return hf.Gemma3ForConditionalGeneration(config)

    @cached_property
    def texts(self):
        texts = [mark + "abcdefg"[number % 7] * (2 + number * 7 % 19) for number, mark in enumerate(MARKS)]
        if "context_parallel" in self:  # one that no rank can hold
            texts[0] += "z" * BUDGET
        return texts

    @cached_property
    def samples(self):
        if "Multimodal" in self:
            return [{"messages": _turn("user", "a") + _turn("assistant", text)} | _image() for text in self.texts]
        return [{"input_ids": ids, "labels": ids} for ids in _processor().tokenizer(self.texts)["input_ids"]]

    @cached_property
    def pairs(self):
        if "Multimodal" not in self:
            return [{"prompt": "ask ", "chosen": text, "rejected": "no"} for text in self.texts]
        rest = {"prompt": _turn("user", "a"), "rejected": _turn("assistant", "no")}
        return [{"chosen": _turn("assistant", text)} | rest | _image() for text in self.texts]

    @cached_property
    def sizes(self):
        return [self.size_of(sample) for sample in self.samples]

    def size_of(self, sample):
        return int(measure([sample], _processor())[0]) if "Multimodal" in self else len(sample["input_ids"])

    def by_source(self, values, wrapped=list):
        if "Mixture" not in self:
            return wrapped(values)
        return {name: wrapped(values[part]) for name, part in SOURCES.items()}

    def collate_padded(self, samples):
        if "Multimodal" not in self:
            return tensors.pad(samples)
        return dict(DataCollatorForVisionLanguageModeling(_processor())([dict(sample) for sample in samples]))

    def collate(self, samples):
        is_flat = self.layout == "packed" and "Multimodal" not in self
        return tensors.concat(samples) if is_flat else self.collate_padded(samples)

    def for_layout(self, model):
        """Outside `attach`, it is the user who makes the model ready for packed batches."""
        if self.layout == "padded":
            return model
        return tensors.unpad(model) if "Multimodal" in self else tensors.padding_free(model)


def _turn(role, text):
    return [{"role": role, "content": text}]


def _image():
    return {"images": [picture(32, 32)]}


def _descent(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def _own_loop(case, model, _watch):
    with _asking():
        if "Stream" in case:
            streams = case.by_source(case.samples)
            sampler = eb.Stream(streams, case.budget, size=case.size_of, collate=case.collate, **case.plan)
        else:
            kind = eb.MixtureSampler if "Mixture" in case else eb.BatchSampler
            sampler = kind(case.by_source(case.sizes), case.budget, **case.plan, **case.steps)
        if "context_parallel" in case:
            distributed.context_parallel(model, sampler)
        if "context_parallel" in case and "Multimodal" in case:  # no earlier call has seen the data
            model(**case.collate(case.samples[1:2]))
    case.for_layout(model)
    if "Stream" in case:
        steps = sampler.steps()
    else:
        steps = sampler.steps(DataLoader(case.samples, batch_sampler=sampler, collate_fn=case.collate))
    optimizer = _descent(model)
    for step in steps:
        for batch, real in zip(step.batches, step.real, strict=True):
            (model(**batch).loss * real).backward()
        optimizer.step()
        optimizer.zero_grad()


def _prepared(case, prepare, owner):
    if "Stream" in case:
        dataset, sizes = case.by_source(case.samples, _Streamed), case.size_of
    else:
        dataset, sizes = case.samples, case.by_source(case.sizes)
    loader = DataLoader(dataset, collate_fn=case.collate)
    with _asking():
        return prepare(owner, loader, sizes, case.budget, **case.plan, **case.steps)


def _accelerate(case, model, _watch):
    accelerator = Accelerator(cpu=True)
    loader = _prepared(case, on_accelerate.prepare, accelerator)
    model, optimizer = accelerator.prepare(case.for_layout(model), _descent(model))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


class _Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return _descent(self)


def _lightning(case, model, _watch):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=1, max_epochs=1, **quiet)
    loader = _prepared(case, on_lightning.prepare, trainer)
    trainer.fit(_Module(case.for_layout(model)), loader)


class _Task(training.Task):
    def __init__(self, case, model):
        self.case, self.model, self.layout = case, case.for_layout(model), case.layout
        self.sizes = iter(case.sizes) if "Stream" in case else torch.tensor(case.sizes).numpy()
        self.sources = {name: len(MARKS[part]) for name, part in SOURCES.items()}

    def batch(self, indices, rng):
        return self.case.collate([self.case.samples[index] for index in indices])

    def loss(self, batch):
        targets = (batch["labels"][:, 1:] != -100).sum()
        try:
            return self.model(**batch).loss * targets, targets
        except (TypeError, ValueError) as error:
            raise AssertionError("fit was refused in a step, and not before the first") from error


def _fit(case, model, _watch):
    task, steps = _Task(case, model), {"steps": MIXTURE_STEPS} if "Mixture" in case else {}
    with _asking():
        training.fit(task, training.Settings(budget=case.budget, **case.plan, **case.memory, **steps))


class _UntilAllAreServed(hf.TrainerCallback):
    """A trainer reads a stream again and again."""

    def __init__(self, watch):
        self.watch = watch

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= len(self.watch.served()) >= len(MARKS)


def _arguments(case, kind, **own):
    steps = 99 if "Stream" in case else case.steps.get("steps", -1)
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return kind(case.folder, use_cpu=True, bf16=False, optim="sgd", num_train_epochs=1, max_steps=steps, **quiet, **own)


def _with_sources(case, rows):
    if not case.steps:
        return rows
    return [row | {"source": name} for name, part in SOURCES.items() for row in rows[part]]


def _table(case, rows):
    table = datasets.Dataset.from_list(_with_sources(case, rows))
    return table.to_iterable_dataset() if "Stream" in case else table


def _attached(case, trainer, watch):
    if "Stream" in case:
        trainer.add_callback(_UntilAllAreServed(watch))
    with _asking():
        attach(trainer, case.budget, **case.plan, **case.memory, sources="source" if case.steps else None)
    trainer.train()


def _trainer(case, model, watch):
    dataset = case.by_source(case.samples, _Streamed) if "Stream" in case else _with_sources(case, case.samples)
    arguments = _arguments(case, hf.TrainingArguments, remove_unused_columns="Multimodal" not in case)
    _attached(case, hf.Trainer(model, arguments, case.collate_padded, dataset), watch)


def _trl_trainer(case, kind, rows, **parts):
    """TRL's constructors take no dict of streams, so that is set afterwards."""
    processor = _processor() if "Multimodal" in case else _processor().tokenizer
    trainer = kind(train_dataset=_table(case, rows), processing_class=processor, **parts)
    if "Stream" in case and "Mixture" in case:
        trainer.train_dataset = case.by_source(rows, lambda part: _table(case, part))
    return trainer


def _sft(case, model, watch):
    arguments = _arguments(case, trl.SFTConfig, max_length=None)
    _attached(case, _trl_trainer(case, trl.SFTTrainer, case.samples, model=model, args=arguments), watch)


def _dpo(case, model, watch):
    parts = {"model": model, "ref_model": case.model(), "args": _arguments(case, trl.DPOConfig, max_length=None)}
    _attached(case, _trl_trainer(case, trl.DPOTrainer, case.pairs, **parts), watch)


ENTRY_POINTS = {
    "Own loop": _own_loop,
    "Trainer": _trainer,
    "SFTTrainer": _sft,
    "DPOTrainer": _dpo,
    "Accelerate": _accelerate,
    "Lightning": _lightning,
    "fit": _fit,
}


@dataclass
class _Batch:
    rows: int
    tokens: int
    samples: list[int]


class _Watch(logging.Handler):
    """This rank's batches in each step, and the budget that they must keep."""

    def __init__(self, case):
        super().__init__()
        self.steps, self.batches = [], []
        self.budget = float("inf") if case.budget == "auto" else case.budget
        marks = _processor().tokenizer.convert_tokens_to_ids(list(MARKS))
        self._samples = {token: number for number, token in enumerate(marks)}

    @contextmanager
    def on(self, model):
        log, embedding = logging.getLogger("evenbatch"), model.get_input_embeddings()
        level = log.level
        log.addHandler(self)
        log.setLevel(logging.INFO)
        try:
            with embedding.register_forward_hook(self._embedded), register_optimizer_step_post_hook(self._stepped):
                yield
        finally:
            log.removeHandler(self)
            log.setLevel(level)

    def emit(self, record):
        """What ran before a budget was found belongs to the search."""
        if found := re.match(r"The budget is ([\d,]+)", record.getMessage()):
            self.budget = min(self.budget, int(found[1].replace(",", "")))
            self.steps, self.batches = [], []

    def served(self):
        return [sample for step in self.steps for batch in step for sample in batch.samples]

    def _embedded(self, _module, inputs, output):
        ids = inputs[0]

        def note(gradient):
            learnt = ids[gradient.any(-1)].tolist()
            samples = [self._samples[token] for token in learnt if token in self._samples]
            self.batches.append(_Batch(len(ids), ids.numel(), samples))

        if output.requires_grad:
            output.register_hook(note)

    def _stepped(self, *_):
        self.steps.append(self.batches)
        self.batches = []


def _check_training(case, watch):
    by_rank = gathered(watch.steps)
    steps = [[batch for batches in of_ranks for batch in batches] for of_ranks in zip(*by_rank, strict=True)]
    batches = [batch for step in steps for batch in step]
    served = Counter(sample for batch in batches for sample in batch.samples)
    assert len(steps) >= 2 or (steps and "step_budget" in case), steps
    if case.steps:  # each pass over a source serves a sample once
        for part in SOURCES.values():
            counts = [served[sample] for sample in range(len(MARKS))[part]]
            assert 0 < max(counts) <= min(counts) + 1, served
        assert len(steps) == MIXTURE_STEPS
    else:
        assert served == Counter(range(len(MARKS))), served
    assert max(batch.tokens for batch in batches) <= watch.budget < float("inf"), batches
    if case.layout == "packed":
        assert {batch.rows for batch in batches} == {1}, batches
    if "step_budget" in case:
        assert BUDGET < max(sum(batch.tokens for batch in step) for step in steps) <= STEP_BUDGET, steps
    if "buckets" in case:
        assert all(len({sample % 2 for sample in batch.samples}) == 1 for batch in batches), batches


def refusal_of(entry_point, options, folder):
    """None if the options train as they should, and the message if the call refuses them. Anything else raises."""
    case = Case(frozenset(options), str(folder))
    model, watch = case.model(), _Watch(case)
    try:
        with watch.on(model):
            ENTRY_POINTS[entry_point](case, model, watch)
    except Refused as refusal:
        assert not watch.steps, f"it was refused after a step: {refusal}"
        return str(refusal)
    _check_training(case, watch)
    return None


def refusals_of(cells, folder):
    """A job for several ranks. A cell is an entry point and its options."""
    torch.distributed.init_process_group("gloo")
    return [refusal_of(*cell, folder) for cell in cells]
