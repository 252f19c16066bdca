"""Read a corpus in any of the layouts that toolkits use, and make a manifest of one that has none."""

from evenbatch.tasks.speech._corpora._entry import raise_unreadable
from evenbatch.tasks.speech._corpora._folder import Found, audio_files, make_manifest
from evenbatch.tasks.speech._corpora._layouts import is_corpus
from evenbatch.tasks.speech._corpora._nemo import json_lines, manifest_path, manifest_records, write_records
from evenbatch.tasks.speech._corpora._read import files_of, read_utterances, utterances_in
from evenbatch.tasks.speech._corpora._tarred import Shards, expanded, served

__all__ = [
    "Found",
    "Shards",
    "audio_files",
    "expanded",
    "files_of",
    "is_corpus",
    "json_lines",
    "make_manifest",
    "manifest_path",
    "manifest_records",
    "raise_unreadable",
    "read_utterances",
    "served",
    "utterances_in",
    "write_records",
]
