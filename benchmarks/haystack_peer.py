"""Run the real FARMReader: `haystack_peer.py THREADS`, with Haystack's own Python.

For each job on standard input, it prints one line of JSON. evenbatch's reader runs the same `Jobs`.
"""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path


class Jobs:
    def __init__(self, nodes):
        self.nodes = nodes

    def __call__(self, job, *arguments):
        return getattr(self, job)(*arguments)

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
    os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"
    import haystack.nodes
    import torch

    torch.set_num_threads(int(sys.argv[1]))
    jobs = Jobs(haystack.nodes)
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            result = jobs(*json.loads(line))
        print(json.dumps(result), flush=True)
