"""Read documents back as text, to see what will be learnt from them."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from evenbatch._support.reading.tokens import Tokens, documents_in, open_source, places_of, token_shards
from evenbatch._support.types import Source
from evenbatch.tasks.lm._tokenizer import end_of, special_tokens, tokenizer_named, vocabulary_hash


def documents_of(path: Path, tokenizer: Source | None, count: int, most_tokens: int) -> list[dict[str, Any]]:
    """The first documents. Each has its counts, and up to `most_tokens` as `parts` that are targets or are not."""
    tokens = open_source(token_shards([path])[0])[0]
    if not (name := tokenizer or tokens.described.get("tokenizer")):
        raise ValueError(f"{path} does not say which tokenizer made it. Name that with --tokenizer.")
    loaded = tokenizer_named(name)
    other = tokens.described.get("vocabulary") not in (None, vocabulary_hash(loaded))
    if other or tokens.described["largest"] > max(loaded.get_vocab().values()):
        raise ValueError(f"{path} was not made with {name} as it is now. Name its tokenizer with --tokenizer.")

    documents = []
    for start, stop in _first_documents(tokens, loaded, count):
        shown = min(stop, start + most_tokens)
        targets = np.searchsorted(tokens.edges, np.arange(start, shown), side="right") % 2 == 0
        targets[:1] = False  # nothing comes before it to predict it from
        cuts = [0, *np.flatnonzero(np.diff(targets)) + 1, len(targets)] if len(targets) else []
        parts, before = [], ""
        for first, last in pairwise(cuts):
            # Decoded alone, a part could lose the space that it starts with. A cut inside a letter goes before it.
            text = loaded.decode(tokens.ids[start : start + last].tolist(), clean_up_tokenization_spaces=False)
            text = text.rstrip("\ufffd") if last < len(targets) else text
            parts.append({"text": text[len(before) :], "target": bool(targets[first])})
            before = text
        documents.append({"tokens": stop - start, "shown": shown - start, "parts": parts})
    return documents


def _first_documents(tokens: Tokens, tokenizer: Any, count: int) -> list[tuple[int, int]]:
    if tokens.row_length or tokens.bounds is not None:
        starts, stops = documents_in(tokens, special_tokens(tokenizer), None)
        return list(zip(starts[:count].tolist(), stops[:count].tolist(), strict=True))
    ends = np.empty(0, int) if (end := end_of(tokenizer)) is None else places_of(tokens.ids, end) + 1
    bounds = np.unique(np.array([0, *ends[:count], len(tokens.ids)]))
    return list(pairwise(bounds[: count + 1].tolist()))
