import json

import pytest

from evenbatch.tasks import lm

from support.chats import documents_in


@pytest.fixture
def prepared(tmp_path):
    def prepare(content, name="in.jsonl", tokenizer="bytes", **options):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        counts = lm.prepare(tmp_path / name, tokenizer, tmp_path / "out", **options)
        found = documents_in(tmp_path / "out")
        assert (counts.documents, counts.tokens) == (len(found), sum(len(ids) for ids, _ in found))
        return [tuple("".join(map(chr, ids)) for ids in pair) for pair in found] if tokenizer == "bytes" else found

    return prepare
