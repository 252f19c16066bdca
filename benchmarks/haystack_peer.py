"""Run a FARMReader on one thread: `haystack_peer.py MODULE`, with a Python that has that module.

For each job on standard input, it prints one line of JSON: the CPU seconds that it took, and its result.
"""

import importlib
import json
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path


class Jobs:
    def __init__(self, nodes):
        self.nodes = nodes

    def load(self, model, length):
        self.reader = self.nodes.FARMReader(model, use_gpu=False, max_seq_len=length, progress_bar=False)

    def save(self, folder):
        self.reader.save(Path(folder))

    def predict(self, question, texts):
        """Every answer that it has, with its place and its score."""
        answers = self.reader.predict_on_texts(question, texts, top_k=3 * len(texts))["answers"]
        return [(one.answer, one.context, one.offsets_in_document[0].start, float(one.score)) for one in answers]

    def train(self, file, folder):
        self.reader.train(".", file, use_gpu=False, n_epochs=1, save_dir=folder)


if __name__ == "__main__":
    os.environ |= {"HAYSTACK_TELEMETRY_ENABLED": "False", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    jobs = Jobs(importlib.import_module(sys.argv[1]))
    for line in sys.stdin:
        (job, *arguments), start = json.loads(line), time.process_time()
        with redirect_stdout(sys.stderr):
            result = getattr(jobs, job)(*arguments)
        print(json.dumps([time.process_time() - start, result]), flush=True)
