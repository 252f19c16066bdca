"""Load or build a causal language model, and generate with it."""

from pathlib import Path
from typing import Any

import torch
import transformers

from evenbatch.planning._request import number, whole
from evenbatch.tasks._pretrained import Source, load_model, load_tokenizer
from evenbatch.tasks._weights import seeded
from evenbatch.tasks.lm._formats import open_tokens
from evenbatch.tasks.lm._tokenizer import BYTES, chat_text, end_of, opening_of, tokenizer_named
from evenbatch.training._devices import accelerator_on

TINY = "tiny"
_LARGEST_TINY_ID = 1 << 21


def load(
    model: Source, *, tokenizer: Source | None = None, tokens: Source | None = None, seed: int = 0
) -> tuple[Any, Any]:
    """Return a causal model and its tokenizer, which is None if none can be found.

    Args:
        model: A hub name, a folder, a finished run, or "tiny": a small Llama with no dropout and no download.
        tokenizer: A hub name, a folder or "bytes". By default the model's own, or else the one that made `tokens`.
        tokens: The token file that the model is for.
        seed: Initialises new weights.
    """
    built = None if model == TINY else load_model(transformers.AutoModelForCausalLM, model, seed)[0]
    found = tokenizer_named(tokenizer) if tokenizer else None if built is None else load_tokenizer(model)
    described = {"tokenizer": BYTES} if tokens is None and built is None else {}
    if tokens is not None and (found is None or built is None):
        described = open_tokens(Path(tokens)).described
    if found is None and "tokenizer" in described:
        found = tokenizer_named(described["tokenizer"])
    if built is None:
        return _tiny(found, int(described.get("largest", 0)), seed), found
    _check_causal(built, model)
    return built, found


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
        one, other = (model(input_ids=torch.tensor([[5, 6, last]])).logits[0, 0] for last in (7, 8))
    if (one - other).norm() > 1e-5 * one.norm():
        raise ValueError(f"{name} is not a causal model: a token sees those after it. Pass one such as GPT-2 or Llama.")


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    *,
    max_tokens: int = 100,
    temperature: float = 0.0,
    chat: bool = False,
    seed: int = 0,
    device: str = "auto",
) -> str:
    """Return the text that follows `prompt`, up to the end of a document or of the model's context.

    Args:
        max_tokens: The most tokens to add.
        temperature: 0 takes the likeliest token each time.
        chat: Send the prompt as a user's message, in the format that `prepare` gives to `messages`.
    """
    whole("max_tokens", max_tokens, least=1)
    number("temperature", temperature, "Pass a finite number, zero or more.", least=0)
    if tokenizer is None:
        raise ValueError("The model has no tokenizer. Name one with --tokenizer.")
    if chat:
        prompt = chat_text(tokenizer, [{"role": "user", "content": prompt}], add_generation_prompt=True)
    end, ids = end_of(tokenizer), tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]
    ids = ([] if chat else opening_of(tokenizer)) + ids or [end or 0]
    if (room := (context_of(model) or len(ids) + max_tokens) - len(ids)) < 1:
        raise ValueError(f"The prompt has {len(ids):,} tokens, and the model takes {context_of(model):,}. Shorten it.")
    if max(ids) >= model.get_input_embeddings().num_embeddings:
        raise ValueError(f"The prompt has token {max(ids)}, which the model lacks. Pass the model's own tokenizer.")

    accelerator = accelerator_on(device)
    row = torch.tensor([ids], device=accelerator.device)
    sampling = {"do_sample": True, "temperature": float(temperature)} if temperature else {"do_sample": False}
    stops = model.generation_config.eos_token_id
    stops = [stop for stop in [end, *(stops if isinstance(stops, list) else [stops])] if stop is not None]
    with torch.random.fork_rng(devices=[row.device] * row.is_cuda), accelerator.autocast():
        torch.manual_seed(seed % 2**63)
        extended = (
            model.to(row.device)
            .eval()
            .generate(
                row,
                attention_mask=torch.ones_like(row),
                max_new_tokens=min(max_tokens, room),
                eos_token_id=stops or None,
                pad_token_id=end,
                **sampling,
            )
        )
    # Decoded alone, the new tokens could lose the space that they start with.
    before, after = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in (ids, extended[0].tolist()))
    return str(after[len(before) :])
