"""One question asked of many documents. Each function yields a table's heading, then its rows."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from answering import READER, path_of, windows_of
from clock import spread, timed
from memory import resident
from quick import amount

from evenbatch.tasks import qa
from evenbatch.tasks.qa._rank import Document, ranked
from evenbatch.tasks.qa._score import language_in, matched
from evenbatch.tasks.qa._spans import SpanTask, scored_windows
from evenbatch.training._evaluate import predictions

SAMPLE = amount(300, 8)  # the first of a shuffle. The confidence's weights were fitted to its last 110.


def paragraphs():
    """xquad.en's questions, and its 240 paragraphs, which come five to an article."""
    questions = qa.read_questions(path_of("xquad.en"))
    return questions, list(dict.fromkeys(one.context for one in questions))


def fifty_documents():
    questions, texts = paragraphs()
    texts = [texts[at] for at in np.random.default_rng(0).permutation(len(texts))[: amount(50, 2)]]
    return next(one.question for one in questions if one.context == texts[0]), texts


def confidence():
    yield "answers on xquad.en", "F1", "right", "mean confidence", "AUC, confidence", "AUC, score"
    questions, texts = paragraphs()
    questions = [questions[at] for at in np.random.default_rng(0).permutation(len(questions))[:SAMPLE]]
    places = [texts.index(one.context) for one in questions]
    asked = [
        qa.Question(one.id, one.question, text)
        for one, place in zip(questions, places, strict=True)
        for text in texts[place - place % 5 :][:5]
    ]
    task = SpanTask(asked, *qa.load(READER), None, 30)  # one pass serves every row
    windows = scored_windows(task, predictions(task, 4096, None, "auto"))
    documents = [Document(None, *pair) for pair in zip(asked, windows, strict=True)]
    articles = [documents[at : at + 5] for at in range(0, len(documents), 5)]
    language = language_in(questions)

    def best(among):
        return ranked(among, 1, threshold=None)[0]

    def columns(answers):
        answered = zip(questions, answers, strict=True)
        f1 = np.array([matched(one.answers, answer.answer, language)[1] for one, answer in answered])
        return f1, *np.array([(answer.confidence, answer.score) for answer in answers]).T

    def row(name, answers):
        f1, sure, score = columns(answers)
        areas = (f"{_auc(values[f1 >= 0.5], values[f1 < 0.5]):.2f}" for values in (sure, score))
        return name, f"{100 * f1.mean():.1f}", f"{np.mean(f1 >= 0.5):.0%}", f"{sure.mean():.2f}", *areas

    pairs = [(five, place % 5) for five, place in zip(articles, places, strict=True)]
    among, without = list(map(best, articles)), [best(five[:own] + five[own + 1 :]) for five, own in pairs]
    yield row("its paragraph alone", [best([five[own]]) for five, own in pairs])
    yield row("among the article's five", among)
    apart = [max((best([one]) for one in five), key=lambda answer: answer.score) for five in articles]
    yield row("the five asked one by one, and the highest score taken", apart)
    yield row("only the other four", without)
    f1, sure, _ = np.concatenate([columns(among), columns(without)], axis=1)
    for low, high in ((0, 0.2), (0.2, 0.5), (0.5, 0.8), (0.8, 1)):
        held = (low < sure) & (sure <= high)
        figures = f"{100 * f1[held].mean():.1f}", f"{np.mean(f1[held] >= 0.5):.0%}", f"{sure[held].mean():.2f}"
        yield f"the {held.sum()} answers of rows 2 and 4 with a confidence of {low} to {high}", *figures, "", ""


def _auc(right, wrong):
    """How often a right answer has the higher value, of a right one and a wrong one."""
    return np.mean(np.sign(right[:, None] - wrong) + 1) / 2


def documents():
    yield "50 paragraphs of xquad.en", "seconds", "÷ evenbatch's", "documents with the same best span"
    (question, texts), loaded = fifty_documents(), qa.load(READER)
    plain = transformers.AutoModelForQuestionAnswering.from_pretrained(READER)
    asked = [qa.Question("", question, text) for text in texts]
    ours = [(one.start, one.end) for one in qa.predict(asked, *loaded)]
    peers = {
        "padded to 384, 8 a batch": ("max_length", 8),
        "padded to the batch's longest, 8 a batch": ("longest", 8),
        "one window at a time, so with no padding": ("longest", 1),
    }
    jobs = [partial(_plain_spans, plain, loaded[1], asked, *setting) for setting in peers.values()]
    spans, times = [job() for job in jobs], timed(partial(qa.ask, question, texts, *loaded), *jobs)
    yield "evenbatch", spread(times[0]), "", ""
    for name, seconds, found in zip(peers, times[1:], spans, strict=True):
        same = sum(one == other for one, other in zip(ours, found, strict=True))
        yield f"transformers, {name}", spread(seconds), spread(seconds / times[0]), same


@torch.inference_mode()
def _plain_spans(model, tokenizer, asked, padding, batch_size):
    """Each document's best span of at most 30 tokens."""
    overlap = 384 - len(tokenizer(asked[0].question, " ").input_ids) - 128  # so the windows are evenbatch's
    windows, best = windows_of(tokenizer, asked, return_offsets_mapping=True, stride=overlap), {}
    for start in range(0, len(windows.input_ids), batch_size):
        ids = {"input_ids": windows.input_ids[start : start + batch_size]}
        output = model(**tokenizer.pad(ids, padding=padding, max_length=384, return_tensors="pt"))
        for at, (starts, ends) in enumerate(zip(output.start_logits, output.end_logits, strict=True), start):
            inside = [place for place, side in enumerate(windows.sequence_ids(at)) if side == 1]
            sums = starts[inside, None] + ends[inside]
            sums[~torch.ones_like(sums, dtype=bool).triu().tril(29)] = -torch.inf
            first, last = (windows.offset_mapping[at][inside[n]] for n in divmod(int(sums.argmax()), len(inside)))
            best.setdefault(windows.overflow_to_sample_mapping[at], []).append((float(sums.max()), first[0], last[1]))
    return [max(spans)[1:] for spans in best.values()]


def folders():
    """The model is tiny, so that the time and the memory are evenbatch's own. Linux only."""
    yield "files", "megabytes", "milliseconds a file", "peak memory over that of one file, MB"
    texts = paragraphs()[1]
    for count in amount((1_000, 4_000, 16_000), (50,)):
        with tempfile.TemporaryDirectory() as folder:
            written = sum(
                Path(folder, f"{at}.txt").write_bytes(f"{at} {texts[at % 240]}".encode()) for at in range(count)
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, peak = fresh.submit(_ask_folder, folder).result()
        yield f"{count:,}", f"{written / 1e6:.1f}", f"{1000 * seconds / count:.2f}", f"{peak / 1e6:.0f}"


def _ask_folder(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(READER)
    config = transformers.DistilBertConfig(vocab_size=len(tokenizer), dim=16, hidden_dim=16, n_layers=1, n_heads=1)
    ask = partial(qa.ask, "Who won?", model=transformers.DistilBertForQuestionAnswering(config), tokenizer=tokenizer)
    ask(qa.read_documents(Path(folder, "0.txt")))
    before, start = resident("VmRSS"), time.process_time()
    ask(qa.read_documents(folder))
    return time.process_time() - start, resident("VmHWM") - before
