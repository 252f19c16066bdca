"""Question answering beside padded windows. Each function yields a table's heading, then its rows."""

from functools import partial

import corpora
import numpy as np
import torch
import transformers
from clock import best_times
from language import plain_epoch

from evenbatch.tasks import qa
from evenbatch.tasks.qa._task import labelled
from evenbatch.tasks.qa._windows import Encoded
from evenbatch.training import Settings, evaluate, fit

ENCODER, READER = "distilbert/distilbert-base-uncased", "distilbert/distilbert-base-cased-distilled-squad"
BATCH_SIZE, LR = 8, 5e-5


def path_of(name):
    return corpora.folder().parent / f"qa/{name}.json.gz"


def windows_of(tokenizer, questions, **options):
    """Windows of 384 that overlap by 240, which is a step of about 128."""
    texts = [one.question for one in questions], [one.context for one in questions]
    windows = {"truncation": "only_second", "max_length": 384, "stride": 240, "return_overflowing_tokens": True}
    return tokenizer(*texts, **windows | options)


def reading():
    """Every thirtieth question of xquad.en. Only evenbatch's times include collating, and finding the spans."""
    yield "windows", "training, questions a second", "evenbatch ÷ this", "evaluation", "evenbatch ÷ this"
    questions, (model, tokenizer) = qa.read_questions(path_of("xquad.en"))[::30], qa.load(ENCODER)
    training, answering = qa.QuestionTask(questions, model, tokenizer), qa.AnswerTask(questions, model, tokenizer)
    budget = 1.02 * BATCH_SIZE * training.sizes.mean()
    ours = np.array(
        [
            fit(training, Settings(budget=budget, lr=LR)).seconds,
            *best_times(partial(evaluate, answering, budget), rounds=2),
        ]
    )
    yield "evenbatch", f"{len(questions) / ours[0]:.2f}", "", f"{len(questions) / ours[1]:.2f}", ""

    ids = windows_of(tokenizer, questions).input_ids
    order = np.random.default_rng(0).permutation(len(ids))
    for name, padding in (("padded to 384", "max_length"), ("padded to the batch's longest", "longest")):
        plain = transformers.AutoModelForQuestionAnswering.from_pretrained(ENCODER)
        pad = partial(tokenizer.pad, padding=padding, max_length=384, return_tensors="pt")
        batches = [
            pad({"input_ids": [ids[n] for n in part]})
            for part in np.split(order, range(BATCH_SIZE, len(ids), BATCH_SIZE))
        ]

        @torch.no_grad()
        def forward(plain=plain, batches=batches):
            return [plain(**batch) for batch in batches]

        (evaluating,) = best_times(forward, rounds=2)
        places = [
            dict.fromkeys(["start_positions", "end_positions"], batch.attention_mask.sum(1) // 2) for batch in batches
        ]
        theirs = np.array(
            [
                plain_epoch(plain, [{**batch, **place} for batch, place in zip(batches, places, strict=True)], LR),
                evaluating,
            ]
        )
        speeds, ratios = len(questions) / theirs, theirs / ours
        yield name, f"{speeds[0]:.2f}", f"{ratios[0]:.2f} ×", f"{speeds[1]:.2f}", f"{ratios[1]:.2f} ×"


def features():
    yield "squad2-train", "time", "÷ the tokenizer's"
    tokenizer, questions = (
        transformers.AutoTokenizer.from_pretrained(ENCODER),
        qa.read_questions(path_of("squad2-train")),
    )

    def from_the_file():
        encoded = Encoded(qa.read_questions(path_of("squad2-train")), tokenizer, qa.Windowing())
        return [encoded.sample(window) for window in labelled(encoded, None)[0]]

    ours, theirs = best_times(from_the_file, partial(windows_of, tokenizer, questions, return_offsets_mapping=True))
    yield "the tokenizer alone, on each question with its context", f"{theirs:.2f} s", ""
    yield "evenbatch, from the file to every window's tokens and label", f"{ours:.2f} s", f"{ours / theirs:.2f} ×"


def accuracy():
    yield "on xquad.en", "exact match", "F1"
    questions = qa.read_questions(path_of("xquad.en"))

    def row(name, loaded):
        scores = evaluate(qa.AnswerTask(questions, *loaded), 2048)
        return name, f"{scores['exact_match']:.2f}", f"{scores['f1']:.2f}"

    yield row(READER, qa.load(READER))
    yield row(f"{ENCODER}, with a new head", loaded := qa.load(ENCODER))
    fit(qa.QuestionTask(qa.read_questions(path_of("squad1-train")), *loaded), Settings(budget=1536, steps=150, lr=1e-4))
    yield row("the same, after 150 steps on squad1-train", loaded)
