"""Continue a text with a causal language model."""

from typing import Any

import torch

from evenbatch._support.checks import number, whole
from evenbatch.tasks._pretrained import check_trained
from evenbatch.tasks.lm._model import context_of
from evenbatch.tasks.lm._tokenizer import chat_renderer, end_of, opening_of
from evenbatch.training._internal import autocast, device_named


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
    check_trained(model)
    if tokenizer is None:
        raise ValueError("The model has no tokenizer. Name one with --tokenizer.")
    if chat:
        prompt = chat_renderer(tokenizer)([{"role": "user", "content": prompt}], add_generation_prompt=True)
    end, ids = end_of(tokenizer), tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]
    ids = ([] if chat else opening_of(tokenizer)) + ids or [end or 0]
    if (room := (context_of(model) or len(ids) + max_tokens) - len(ids)) < 1:
        raise ValueError(f"The prompt has {len(ids):,} tokens, and the model takes {context_of(model):,}. Shorten it.")
    if max(ids) >= model.get_input_embeddings().num_embeddings:
        raise ValueError(f"The prompt has token {max(ids)}, which the model lacks. Pass the model's own tokenizer.")

    row = torch.tensor([ids], device=device_named(device))
    sampling = {"do_sample": True, "temperature": float(temperature)} if temperature else {"do_sample": False}
    stops = model.generation_config.eos_token_id
    stops = [stop for stop in [end, *(stops if isinstance(stops, list) else [stops])] if stop is not None]
    with torch.random.fork_rng(devices=[row.device] * row.is_cuda), autocast(row.device):
        torch.manual_seed(seed % 2**63)
        ends = {"max_new_tokens": min(max_tokens, room), "eos_token_id": stops or None, "pad_token_id": end}
        extended = (
            model.to(row.device).eval().generate(input_ids=row, attention_mask=torch.ones_like(row), **ends, **sampling)
        )
    # Decoded alone, the new tokens could lose the space that they start with.
    before, after = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in (ids, extended[0].tolist()))
    return str(after[len(before) :])
