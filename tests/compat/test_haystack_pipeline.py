import json
import os
import subprocess
from pathlib import Path

import pytest

from evenbatch.compat import haystack as hs

from support import haystack_pipeline
from support.haystack_pipeline import OPTIONS, QUERIES, as_json
from support.synthetic_qa import READER

STORED = READER.with_name("haystack-pipeline.json").read_text()
EXPECTED = json.loads(STORED, parse_float=lambda text: pytest.approx(float(text), abs=1e-4))


def documents_under(key):
    return json.loads(STORED, object_hook=lambda part: hs.Document(**part) if "content" in part else part)[key]


def plain(answers):
    return json.loads(json.dumps(answers, default=as_json))


def test_what_haystacks_retriever_found_gives_the_answers_of_its_reader():
    reader = hs.FARMReader(READER, **OPTIONS)
    retrieved = documents_under("documents")
    runs = [reader.run(query, documents, top_k=5) for query, documents in zip(QUERIES, retrieved, strict=True)]
    assert plain([result["answers"] for result, _ in runs]) == EXPECTED["answers"]
    assert {edge for _, edge in runs} == {"output_1"} and runs[0][0]["answers"][0].meta["name"].endswith(".txt")
    assert plain(reader.predict_batch(QUERIES, retrieved, top_k=5, batch_size=2)["answers"]) == EXPECTED["answers"]
    for form in ("batch", "each"):
        result, _ = reader.run_batch(QUERIES, documents_under(f"{form} documents"))
        assert plain(result["answers"]) == EXPECTED[f"{form} answers"]

    unrelated = [hs.Document(document.content) for document in retrieved[0]]
    assert len(reader.predict(QUERIES[0], unrelated, 99)["answers"]) > len(
        reader.predict(QUERIES[0], retrieved[0], 99)["answers"]
    )


def test_a_batch_pairs_queries_with_lists_of_documents():
    reader, red, blue = hs.FARMReader(READER, max_seq_len=16, top_k=1), hs.Document("up red"), hs.Document("blue ten")
    answers = reader.predict_batch(["what?"], [[red], [], [hs.Document(" "), blue]])["answers"]
    assert [[answer.answer for answer in best] for best in answers] == [["red"], [], ["blue"]]
    assert reader.run_batch(["what?", "one?"], [])[0]["answers"] == []
    with pytest.raises(ValueError, match="2 queries and 3 lists"):
        reader.predict_batch(["what?", "one?"], [[red]] * 3)


@pytest.mark.long
def test_it_is_a_node_of_the_real_haystacks_pipeline():
    """EVENBATCH_BESIDE_HAYSTACK names the Python of an environment that has the `haystack` extra."""
    if not (python := os.environ.get("EVENBATCH_BESIDE_HAYSTACK")):
        pytest.skip("EVENBATCH_BESIDE_HAYSTACK is not set")
    command = [python, "-P", haystack_pipeline.__file__, "evenbatch.compat.haystack", READER]
    source = {"PYTHONPATH": str(Path(hs.__file__).parents[3])}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | source, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == EXPECTED
