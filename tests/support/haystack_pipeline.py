"""Ask a reader behind the real farm-haystack's BM25 retriever, in that package's environment, and print the results.

The arguments are the module to take `FARMReader` from, and a model's folder. With `haystack.nodes` and
tests/fixtures/haystack-1, it made tests/fixtures/haystack-pipeline.json.
"""

import importlib
import json
import os
import pickle
import sys
from itertools import pairwise

TEXTS = {
    "a.txt": "one two six up ten one red two six up ten one two six",
    "b.txt": "ten ten up six two blue up up one ten six green two one ten ten",
    "c.txt": "six one up green",
}
QUERIES = ["what? ten", "what? six"]
OPTIONS = {"max_seq_len": 16, "doc_stride": 4, "max_query_length": 4, "use_gpu": False, "return_no_answer": True}


def pieces_of(name, text):
    """Eight words, every four, noted as Haystack's PreProcessor does. That class itself would download a model."""
    words = text.split()
    pieces = [
        {
            "content": " ".join(words[start : start + 8]),
            "id": f"{name} {start}",
            "meta": {"name": name, "_split_overlap": []},
        }
        for start in range(0, max(len(words) - 4, 1), 4)
    ]
    for first, second in pairwise(pieces):
        shared, end = len(" ".join(first["content"].split()[4:])), len(first["content"])
        first["meta"]["_split_overlap"].append({"doc_id": second["id"], "range": (end - shared, end)})
        second["meta"]["_split_overlap"].append({"doc_id": first["id"], "range": (0, shared)})
    return pieces


def results(reader_class, folder):
    from haystack import Answer, Document, Label, MultiLabel
    from haystack.document_stores import InMemoryDocumentStore
    from haystack.nodes import BM25Retriever
    from haystack.pipelines import ExtractiveQAPipeline

    store = InMemoryDocumentStore(use_bm25=True, progress_bar=False)
    store.write_documents([Document(**piece) for name, text in TEXTS.items() for piece in pieces_of(name, text)])
    reader = reader_class(folder, **OPTIONS)
    pipeline = ExtractiveQAPipeline(reader, BM25Retriever(store))
    params = {"Retriever": {"top_k": 6}, "Reader": {"top_k": 5}}
    runs = [pipeline.run(query, params=params) for query in QUERIES]
    batch = pipeline.run_batch(QUERIES, params={"Retriever": {"top_k": 1}})
    each = reader.run_batch(QUERIES, store.get_all_documents()[:2])[0]
    assert all(type(answer) is Answer for run in runs for answer in run["answers"])

    gold = {"document": store.get_all_documents()[0], "is_correct_answer": True, "is_correct_document": True}
    labels = MultiLabel([Label(QUERIES[0], answer=Answer("red"), origin="gold-label", **gold)])
    isolated = reader.run(QUERIES[0], runs[0]["documents"], labels=labels, add_isolated_node_eval=True)[0]
    if reader_class.__module__.startswith("evenbatch"):
        assert type(pickle.loads(pickle.dumps(reader))) is type(reader)
    return {
        "documents": [run["documents"] for run in runs],
        "answers": [run["answers"] for run in runs],
        "batch documents": batch["documents"],
        "batch answers": batch["answers"],
        "each documents": store.get_all_documents()[:2],
        "each answers": each["answers"],
        "isolated answers": isolated["answers_isolated"],
    }


def as_json(value):
    if hasattr(value, "content"):
        return {"content": value.content, "id": value.id, "meta": value.meta}
    return value.to_dict() if hasattr(value, "to_dict") else float(value)


if __name__ == "__main__":
    os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"
    module, folder = sys.argv[1:]
    print(json.dumps(results(importlib.import_module(module).FARMReader, folder), default=as_json))
