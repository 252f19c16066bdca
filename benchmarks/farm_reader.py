"""`FARMReader` beside Haystack's own. The function yields a table's heading, then its rows.

Haystack needs an environment of its own. `EVENBATCH_HAYSTACK` names that environment's Python.
"""

import gzip
import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from answering import READER, path_of
from asking import fifty_documents
from haystack_peer import Jobs
from turns import spread, timed

from evenbatch.compat import haystack as ours

QUESTIONS = 18  # to train on, which make two batches of up to 10 windows


def haystack():
    yield (
        "job",
        "max_seq_len",
        "evenbatch, s",
        "Haystack, s",
        "Haystack ÷ evenbatch",
        "same answers",
        "scores within",
    )
    if not (python := os.environ.get("EVENBATCH_HAYSTACK")):
        yield "not run: set EVENBATCH_HAYSTACK", *[""] * 6
        return
    (question, texts), own = fifty_documents(), Jobs(ours)
    command = [python, "-W", "ignore", Path(__file__).with_name("haystack_peer.py"), str(torch.get_num_threads())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, **pipes) as peer:

        def theirs(*job):
            print(json.dumps(job), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        def compared(*job):
            (mine, other), results = timed(partial(own, *job), partial(theirs, *job))
            return (spread(mine), spread(other), spread(other / mine)), results

        _write_sample(file := Path(folder, "train.json"))
        theirs("load", READER, 256)
        theirs("save", saved := f"{folder}/saved")  # so both read a folder in Haystack's format
        for length in (256, 384):
            for side in (own, theirs):
                side("load", saved, length)
                side("predict", question, texts[:1])
            times, (found, wanted) = compared("predict", question, texts)
            scores = [{tuple(place): score for *place, score in answers} for answers in (found, wanted)]
            shared = scores[0].keys() & scores[1].keys()
            furthest = max(abs(scores[0][place] - scores[1][place]) for place in shared)
            yield "predict", length, *times, f"{len(shared)} of {len(wanted)}", f"{furthest:.3f}"
            yield "train", length, *compared("train", str(file), f"{folder}/trained")[0], "", ""


def _write_sample(file):
    articles = json.loads(gzip.decompress(path_of("squad1-train").read_bytes()))["data"]
    asked = [one | {"qas": [qa]} for article in articles for one in article["paragraphs"] for qa in one["qas"]]
    chosen = [asked[at] for at in np.random.default_rng(0).permutation(len(asked))[:QUESTIONS]]
    file.write_text(json.dumps({"data": [{"title": "sample", "paragraphs": chosen}]}))
