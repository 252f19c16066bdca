"""Made tests/fixtures/haystack-1: a tiny reader that the real farm-haystack 1.26 trained and saved, and its results.

Run it in Haystack's own environment, with `synthetic_qa.encoder`'s folder, a training file from `synthetic_qa.squad`,
and the folder to write.
"""

import json
import os
import sys
from pathlib import Path

TEXTS = [
    "one two Red six up ten",
    "ten " * 14 + "blue  two,\nsix " + "up " * 9 + "green one",
    "ten green six",
    "one two six up ten one",
]
OPTIONS = [
    {},
    {"use_confidence_scores": False, "return_no_answer": True, "no_ans_boost": 3, "context_window_size": 11},
    {"top_k_per_sample": 3, "top_k_per_candidate": 2, "use_confidence_scores": False, "top_k": 5},
    {"return_no_answer": True, "confidence_threshold": 0.3, "context_window_size": 2},
]
WINDOWS = {"max_seq_len": 16, "doc_stride": 4, "max_query_length": 4}


def results(reader_class, document_class, folder, **more):
    documents = [document_class(text, id=str(at), meta={"page_number": at}) for at, text in enumerate(TEXTS)]
    found = [reader_class(str(folder), **WINDOWS, **one, **more).predict("what?", documents) for one in OPTIONS]
    return [one | {"answers": [answer.to_dict() for answer in one["answers"]]} for one in found]


if __name__ == "__main__":
    os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"
    from haystack import Document
    from haystack.nodes import FARMReader

    encoder, file, out = sys.argv[1:]
    reader = FARMReader(encoder, **WINDOWS)
    reader.train(".", file, n_epochs=4, learning_rate=0.005, save_dir=out)
    Path(out, "results.json").write_text(json.dumps(results(FARMReader, Document, out), default=float) + "\n")
