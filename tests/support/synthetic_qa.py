"""Synthetic questions that a small model can learn, and such a model."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

from evenbatch.tasks import qa
from evenbatch.training import evaluate

FILLERS, COLOURS = ["one", "two", "ten", "six", "up"], ["red", "blue", "green"]
READER = Path(__file__).parents[1] / "fixtures/haystack-1"  # trained to find the colour, in windows of 16
SHORT = qa.Windowing(length=16, stride=4, question_length=4)


def squad(path, count, seed=0, longest=12):
    """The answer is the one colour in the context. A quarter have none."""
    rng, paragraphs = np.random.default_rng(seed), []
    for number in range(count):
        words, colour = rng.choice(FILLERS, rng.integers(2, longest)).tolist(), str(rng.choice(COLOURS))
        if number % 4:
            words.insert(rng.integers(len(words) + 1), colour)
        context = " ".join(words)
        answers = [{"text": colour, "answer_start": context.find(colour)}] if number % 4 else []
        paragraphs.append({"context": context, "qas": [{"id": f"q{number}", "question": "what?", "answers": answers}]})
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return path


def encoder(folder, family="bert", **changes):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "what", "?", *FILLERS, *COLOURS]
    transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokens), type_vocab_size=2, **small | changes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def reader(folder):
    """An encoder that was saved with a head, of random weights."""
    qa.load(encoder(folder))[0].save_pretrained(folder)
    return folder


def scored(file, model):
    return evaluate(qa.AnswerTask(qa.read_questions(file), *qa.load(model), SHORT), 64)


def answered(file, model):
    """The scores, and the places of the best answers in all the file's contexts."""
    texts = [one.context for one in qa.read_questions(file)]
    found = qa.ask("what?", texts, *qa.load(model), SHORT, top=5, budget=64)
    return scored(file, model), [(one.document, one.start, one.end) for one in found]
