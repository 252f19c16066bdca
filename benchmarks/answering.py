"""Question answering beside padded windows. Each function yields a table's heading, then its rows."""

import time
from collections import defaultdict
from functools import partial

import corpora
import numpy as np
import torch
import transformers
from clock import spread, timed
from in_step import collated, one_thread, rows_of_rounds, train_in_turns, usual_steps
from quick import ROUNDS, amount

from evenbatch.tasks import qa
from evenbatch.tasks.qa._task import labelled
from evenbatch.tasks.qa._windows import Encoded
from evenbatch.training import Settings, evaluate, fit

ENCODER, READER = "distilbert/distilbert-base-uncased", "distilbert/distilbert-base-cased-distilled-squad"
BATCH_SIZE, LR = 4, 5e-5


def path_of(name):
    return corpora.folder().parent / f"qa/{name}.json.gz"


def windows_of(tokenizer, questions, **options):
    """Windows of 384 that overlap by 240, which is a step of about 128."""
    texts = [one.question for one in questions], [one.context for one in questions]
    windows = {"truncation": "only_second", "max_length": 384, "stride": 240, "return_overflowing_tokens": True}
    return tokenizer(*texts, **windows | options)


def _usual_steps(tokenizer, questions, labels=lambda batch: {}):
    ids = windows_of(tokenizer, questions).input_ids
    shuffled, grouped, alone = usual_steps([*map(len, ids)], BATCH_SIZE)

    def padded(rows, **options):
        batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt", **options)
        return {**batch, **labels(batch)}

    return {
        "padded to 384": collated(shuffled, ids, partial(padded, padding="max_length", max_length=384)),
        "padded to the batch's longest": collated(shuffled, ids, padded),
        "length-grouped": collated(grouped, ids, padded),
        f"{BATCH_SIZE} batches of 1": collated(alone, ids, padded),
    }


def reader_training():
    """Each round goes on with every eighteenth question of xquad.en. Only evenbatch's time includes collating."""
    yield "windows", "steps", "questions a second", "evenbatch ÷ this"
    xquad, (model, tokenizer), rounds = qa.read_questions(path_of("xquad.en")), qa.load(ENCODER), []
    models = defaultdict(partial(transformers.AutoModelForQuestionAnswering.from_pretrained, ENCODER))

    def places(batch):
        return dict.fromkeys(["start_positions", "end_positions"], batch.attention_mask.sum(1) // 2)

    for turn in range(ROUNDS):
        questions = xquad[6 * turn :: amount(18, 200)]
        task = qa.QuestionTask(questions, model, tokenizer)
        peers = {name: (models[name], steps) for name, steps in _usual_steps(tokenizer, questions, places).items()}
        settings = Settings(budget=1.02 * BATCH_SIZE * task.sizes.mean(), lr=LR)
        rounds.append((len(questions), train_in_turns(task, settings, peers)))
    yield from rows_of_rounds(rounds, ".2f")


def reading():
    """Every thirtieth question of xquad.en. Only evenbatch's times include collating, and finding the spans."""
    yield "windows", "questions a second", "evenbatch ÷ this"
    questions, tokenizer = qa.read_questions(path_of("xquad.en"))[:: amount(30, 400)], qa.load(ENCODER)[1]
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(ENCODER)  # whose head may stay random
    task, plain = qa.AnswerTask(questions, model, tokenizer), qa.load(ENCODER)[0].eval()

    @torch.no_grad()
    def forward(steps):
        return [plain(**batch) for step in steps for batch in step]

    peers = {name: partial(forward, steps) for name, steps in _usual_steps(tokenizer, questions).items()}
    with one_thread():
        ours = partial(evaluate, task, 1.02 * BATCH_SIZE * task.sizes.mean())
        times = timed(ours, *peers.values(), clock=time.process_time)
    for name, own in zip(["evenbatch", *peers], times, strict=True):
        yield name, f"{len(questions) / np.median(own):.2f}", spread(own / times[0]) if name in peers else ""


def features():
    yield "squad2-train", "seconds", "÷ the tokenizer's"
    tokenizer, questions = (
        transformers.AutoTokenizer.from_pretrained(ENCODER),
        qa.read_questions(path_of("squad2-train")),
    )

    def from_the_file():
        encoded = Encoded(qa.read_questions(path_of("squad2-train")), tokenizer, qa.Windowing())
        return [encoded.sample(window) for window in labelled(encoded, None)[0]]

    ours, theirs = timed(
        from_the_file, partial(windows_of, tokenizer, questions, return_offsets_mapping=True), rounds=5
    )
    yield "the tokenizer alone, on each question with its context", spread(theirs), ""
    yield "evenbatch, from the file to every window's tokens and label", spread(ours), spread(ours / theirs)


def accuracy():
    yield "on xquad.en", "exact match", "F1"
    questions = qa.read_questions(path_of("xquad.en"))[: amount(None, 8)]

    def row(name, loaded):
        scores = evaluate(qa.AnswerTask(questions, *loaded), 2048)
        return name, f"{scores['exact_match']:.2f}", f"{scores['f1']:.2f}"

    yield row(READER, qa.load(READER))
    loaded = qa.load(ENCODER)
    fit(
        qa.QuestionTask(qa.read_questions(path_of("squad1-train")), *loaded),
        Settings(budget=1536, steps=amount(150, 1), lr=1e-4),
    )
    yield row(f"{ENCODER}, after 150 steps on squad1-train", loaded)
