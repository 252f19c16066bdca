"""Conversations, and a reader of token files that shares no code with ours."""

import struct
from itertools import pairwise

import numpy as np

END = "\u0100"  # token 256


def chat(*turns):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(turns)]


def documents_in(path):
    """Each document's tokens and its targets, read as docs/language-models.md says."""
    stored = path.read_bytes()
    magic, number, width, tokens, documents, edges = struct.unpack_from("<8s5Q", stored)
    assert (magic, number) == (b"EVENTOKS", 1)
    ids = np.frombuffer(stored, f"<u{width}", tokens, 48)
    places = np.frombuffer(stored, "<i8", documents + 1 + edges, 48 + (tokens * width + 7) // 8 * 8)
    target = np.ones(tokens, bool)
    for start, stop in places[documents + 1 :].reshape(-1, 2):
        target[start:stop] = False
    return [(ids[a:b].tolist(), ids[a:b][target[a:b]].tolist()) for a, b in pairwise(places[: documents + 1])]
