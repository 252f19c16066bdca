"""Tokenizers: the built-in one for bytes, and what is common to all."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from evenbatch._support.reading.tokens import SpecialTokens
from evenbatch._support.types import Source
from evenbatch.tasks._pretrained import load_tokenizer

BYTES = "bytes"
# For a tokenizer that has no chat template.
PLAIN_CHAT = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% set listed %}You may call these tools:\n<tools>\n"
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}</tools>{% endset %}"
    "{% if tools and not has_system %}system:\n{{ listed }}\n{% endif %}"
    "{% for message in messages %}{{ message.role }}:\n"
    "{% if message.reasoning %}<think>\n{{ message.reasoning }}\n</think>\n\n{% endif %}"
    "{{ message.content }}"
    "{{ '\\n\\n' + listed if tools and has_system and loop.first else '' }}"
    "{% for call in message.tool_calls or [] %}{{ '\\n' if message.content or not loop.first else '' }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)


def tokenizer_named(name: Source) -> Any:
    tokenizer = _for_bytes() if name == BYTES else load_tokenizer(name)
    if tokenizer is None:
        raise ValueError(f"{name} holds no tokenizer. Pass a hub name, a tokenizer's folder, or {BYTES}.")
    return tokenizer


def vocabulary_hash(tokenizer: Any) -> str:
    """Added tokens are left out: a model that gained a padding token still reads the same ids."""
    added = set(tokenizer.get_added_vocab())
    pairs = sorted((number, token) for token, number in tokenizer.get_vocab().items() if token not in added)
    return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:16]


def end_of(tokenizer: Any) -> int | None:
    """The token that ends a document."""
    end: int | None = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    return end


def special_tokens(tokenizer: Any, config: Any = None) -> SpecialTokens:
    """The tokenizer's, or with none the end token in the model's config."""
    if tokenizer is not None:
        return SpecialTokens(end_of(tokenizer), tokenizer.pad_token_id)
    end = getattr(config, "eos_token_id", None)
    return SpecialTokens(next(iter(end), None) if isinstance(end, list) else end, None)


def opening_of(tokenizer: Any) -> list[int]:
    """The tokens, if any, that the tokenizer puts before a text."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    opening: list[int] = marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)]
    return opening


def chat_renderer(tokenizer: Any) -> Callable[..., str]:
    """`apply_chat_template`, for text. A tokenizer with no template gets a plain one."""
    template = None if tokenizer.chat_template else "{{ bos_token or '' }}" * bool(opening_of(tokenizer)) + PLAIN_CHAT
    return partial(tokenizer.apply_chat_template, chat_template=template, tokenize=False)


def _for_bytes() -> Any:
    """A token is a byte's value, and 256 ends a document. Byte-level tokenizers spell each byte as one letter."""
    letters = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(letter for letter in letters if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in letters else next(stand_ins): byte for byte in range(256)}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    wrap: Any = transformers.PreTrainedTokenizerFast
    return wrap(tokenizer_object=core, eos_token="<|endoftext|>")
