"""Load or build a causal language model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from evenbatch._support.checks import whole
from evenbatch._support.reading.tokens import open_source
from evenbatch._support.types import Source
from evenbatch.tasks._pretrained import check_trained, load_model, load_tokenizer, local_folder
from evenbatch.tasks._weights import seeded
from evenbatch.tasks.lm._adapter import base_named, with_new, with_stored
from evenbatch.tasks.lm._tokenizer import BYTES, end_of, tokenizer_named

TINY = "tiny"
_LARGEST_TINY_ID = 1 << 21


def load(
    model: Source,
    *,
    tokenizer: Source | None = None,
    tokens: Source | Sequence[Source] | None = None,
    seed: int = 0,
    lora: int | None = None,
    dtype: torch.dtype | str = torch.float32,
) -> tuple[Any, Any]:
    """Return a causal model and its tokenizer, which is None if none can be found.

    Args:
        model: A hub name, a folder, a finished run, or "tiny": a small Llama with no dropout and no download. A folder
            with an adapter gives PEFT's wrapper of its base model.
        tokenizer: A hub name, a folder or "bytes". By default the model's own, or else the one that made `tokens`.
        tokens: The token file or files that the model is for.
        seed: Initialises new weights.
        lora: Freeze the model, and give it a LoRA adapter of this rank.
        dtype: Of the loaded weights. "auto" leaves them as they are stored, mapped from their files. That is for
            `Settings(shard=True)`, which widens them to float32 as it shards them.
    """
    if lora is not None:
        whole("lora", lora, least=1)
    base = None if model == TINY else base_named(model)
    built = (
        None if model == TINY else load_model(transformers.AutoModelForCausalLM, base or model, seed, dtype=dtype)[0]
    )
    home = base if base and not any(Path(local_folder(model) or "").glob("tokenizer*")) else model
    loaded = tokenizer_named(tokenizer) if tokenizer else None if built is None else load_tokenizer(home)
    described = {"tokenizer": BYTES} if tokens is None and built is None else {}
    largest_id = 0
    if tokens is not None and (loaded is None or built is None):
        descriptions = [file.described for file in open_source(tokens)]
        described = next((described for described in descriptions if "tokenizer" in described), {})
        largest_id = max(described["largest"] for described in descriptions)
    if loaded is None and "tokenizer" in described:
        loaded = tokenizer_named(described["tokenizer"])
    if built is None:
        built = _tiny(loaded, largest_id, seed)
    else:
        _check_causal(built, model)
    if base or lora:  # an adapter would freeze any weights that are still random
        check_trained(built)
    if base:
        return with_stored(built, model, lora), loaded
    return with_new(built, lora, seed) if lora else built, loaded


def context_of(model: Any) -> int | None:
    limit: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit


def _tiny(tokenizer: Any, largest_id: int, seed: int) -> Any:
    if largest_id > _LARGEST_TINY_ID:
        raise ValueError(f"The tokens reach {largest_id:,}, and tiny takes {_LARGEST_TINY_ID:,}. Check their type.")
    library: Any = transformers
    config = library.LlamaConfig(
        vocab_size=max(largest_id + 1, 0 if tokenizer is None else len(tokenizer)),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None if tokenizer is None else end_of(tokenizer),
    )
    with seeded(seed):
        return library.LlamaForCausalLM(config)


def _check_causal(model: Any, name: Source) -> None:
    """transformers will put a causal head on an encoder, which would then be shown the tokens it must predict."""
    with torch.no_grad():
        first, second = (model(input_ids=torch.tensor([[5, 6, last]])).logits[0, 0] for last in (7, 8))
    if (first - second).norm() > (1e-5 if model.dtype == torch.float32 else 2e-2) * first.norm():
        raise ValueError(f"{name} is not a causal model: a token sees those after it. Pass one such as GPT-2 or Llama.")
