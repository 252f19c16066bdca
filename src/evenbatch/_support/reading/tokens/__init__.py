"""Open token files in place: evenbatch's, Megatron's, llm.c's, nanoGPT's, a `.npy`, or Arrow with `input_ids`."""

from evenbatch._support.reading.tokens._documents import documents_in, places_of
from evenbatch._support.reading.tokens._file import FORMAT, HEADER, Tokens
from evenbatch._support.reading.tokens._masks import PER_TOKEN, edges_of, targets_of
from evenbatch._support.reading.tokens._open import holds_tokens, open_source, stored_sizes, token_shards
from evenbatch._support.reading.tokens._padding import SpecialTokens, unpadded

__all__ = [
    "FORMAT",
    "HEADER",
    "PER_TOKEN",
    "SpecialTokens",
    "Tokens",
    "documents_in",
    "edges_of",
    "holds_tokens",
    "open_source",
    "places_of",
    "stored_sizes",
    "targets_of",
    "token_shards",
    "unpadded",
]
