"""`FARMReader` beside Haystack's own, each in a process of its own. `haystack` yields a table's heading, then its rows.

Haystack needs an environment of its own. `EVENBATCH_HAYSTACK` names that environment's Python.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from answering import READER, path_of
from asking import fifty_documents
from clock import spread

QUESTIONS = {256: (18, 60), 384: (18,)}  # to train on, by max_seq_len. 18 make two steps, so the fixed costs show
ROUNDS = 3


def haystack():
    yield "job", "max_seq_len", "evenbatch, s", "Haystack, s", "Haystack ÷ evenbatch", "same answers", "scores within"
    if not (python := os.environ.get("EVENBATCH_HAYSTACK")):
        print("Not run: set EVENBATCH_HAYSTACK.")
        return
    question, texts = fifty_documents()
    with (
        tempfile.TemporaryDirectory() as folder,
        _reader(sys.executable, "evenbatch.compat.haystack") as ours,
        _reader(python, "haystack.nodes") as theirs,
    ):
        theirs("load", READER, 256)
        theirs("save", saved := f"{folder}/saved")  # so both read a folder in Haystack's format
        for length, counts in QUESTIONS.items():
            load = "load", saved, length
            times, (found, wanted) = _turns((ours, theirs), load, ("predict", question, texts))
            scores = [{tuple(place): score for *place, score in answers} for answers in (found, wanted)]
            shared = scores[0].keys() & scores[1].keys()
            furthest = max(abs(scores[0][place] - scores[1][place]) for place in shared)
            yield "predict", length, *_compared(*times), f"{len(shared)} of {len(wanted)}", f"{furthest:.3f}"
            for count in counts:
                _write_sample(file := Path(folder, "train.json"), count)
                times, _ = _turns((ours, theirs), load, ("train", str(file), f"{folder}/trained"))
                yield f"train, {count} questions", length, *_compared(*times), "", ""


@contextmanager
def _reader(python, module):
    """A function that runs a job of haystack_peer.py, and returns its seconds and its result."""
    command = [python, "-W", "ignore", Path(__file__).with_name("haystack_peer.py"), module]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(*job):
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run


def _turns(sides, load, job):
    """Each side's times, and its last result. A turn has a new reader, so it pays for what is done only once."""
    times, results = np.zeros((len(sides), ROUNDS)), [None] * len(sides)
    for turn in range(ROUNDS):
        for at, side in enumerate(sides):
            side(*load)
            times[at, turn], results[at] = side(*job)
    return times, results


def _compared(ours, theirs):
    return spread(ours), spread(theirs), spread(theirs / ours)


def _write_sample(file, count):
    articles = json.loads(gzip.decompress(path_of("squad1-train").read_bytes()))["data"]
    asked = [one | {"qas": [qa]} for article in articles for one in article["paragraphs"] for qa in one["qas"]]
    chosen = [asked[at] for at in np.random.default_rng(0).permutation(len(asked))[:count]]
    file.write_text(json.dumps({"data": [{"title": "sample", "paragraphs": chosen}]}))
