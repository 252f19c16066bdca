"""Give a model a vocabulary that can spell its training transcripts: a new one, or its own with more tokens."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch
import transformers
from torch import nn

from evenbatch.tasks.speech._alphabet import Alphabet
from evenbatch.tasks.speech._spoken import NUMBER_MARK, plain

_SUBWORDS = 1024  # as NeMo's own models have
_FEWEST_FRAMES = 20  # a second. With fewer, quick speech has more characters than frames.


def head_of(model: Any) -> Any:
    """The last layer: a linear one, or a convolution one frame wide."""
    return getattr(model, "lm_head", None) or getattr(model, "ctc_head", None)


def alphabet_of(model: Any, tokenizer: Any) -> Alphabet:
    return Alphabet(tokenizer, model.config.get_text_config().vocab_size)


def renew(model: Any, sayings: Sequence[str], frame_rate: float) -> Any:
    """Return a tokenizer of `sayings`, which is what the transcripts say, in lower case. The head starts afresh.

    A mark in a number makes one token with the digit after it, so that the same mark is not learnt as punctuation.
    """
    if frame_rate < _FEWEST_FRAMES:
        backend = _learnt(sayings)
        tokenizer = transformers.ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    else:
        said = " ".join(sayings)
        letters = set(NUMBER_MARK.sub(lambda match: match[0][1:], said)) - {" "}
        tokens = ["<pad>", "<unk>", "|", *sorted(letters), *sorted(set(NUMBER_MARK.findall(said)))]
        tokenizer = _of_characters(dict(zip(tokens, range(len(tokens)), strict=True)), bos_token=None, eos_token=None)
    _resize(model, len(tokenizer), kept=0)
    model.config.update({"pad_token_id": tokenizer.pad_token_id, "bos_token_id": None, "eos_token_id": None})
    if generation := getattr(model, "generation_config", None):
        generation.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def extend(model: Any, tokenizer: Any, texts: Sequence[str], sayings: Sequence[str]) -> Any:
    """Return the tokenizer with the characters that it lacks. Its tokens keep their numbers and their weights."""
    alphabet, vocabulary = alphabet_of(model, tokenizer), tokenizer.get_vocab()

    def cased(text: str) -> str:
        capitals = (letter.upper() if len(letter.upper()) == 1 else letter for letter in plain(text))
        return "".join(capitals) if alphabet.has_only_capitals else plain(text)

    lacking = {piece for text in texts for piece in alphabet.lacking(text)}
    marks = sorted(piece for piece in lacking if len(piece) > 1)
    letters = sorted({letter for piece in lacking.difference(marks) for letter in cased(piece)})
    if not lacking:
        return tokenizer
    if isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        for token in letters + marks:
            vocabulary.setdefault(token, max(vocabulary.values()) + 1)
        names = ("bos_token", "eos_token", "unk_token", "pad_token", "word_delimiter_token", "do_lower_case")
        tokenizer = _of_characters(vocabulary, **{name: getattr(tokenizer, name) for name in names})
    elif tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.BPE):
        tokenizer = _with_subwords(tokenizer, letters + sorted({mark[0] for mark in marks}), sayings)
    else:
        raise ValueError(f"A {type(tokenizer).__name__} of this kind cannot be extended. Pass --vocabulary new.")
    kept = len(head_of(model).weight)
    _resize(model, max(kept, max(tokenizer.get_vocab().values()) + 1), kept)
    return tokenizer


def _of_characters(vocabulary: dict[str, int], **options: Any) -> Any:
    with TemporaryDirectory() as folder:
        (path := Path(folder, "vocab.json")).write_text(json.dumps(vocabulary))
        return transformers.Wav2Vec2CTCTokenizer(str(path), **options)


def _learnt(sayings: Sequence[str]) -> Any:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    options: dict[str, Any] = {
        "vocab_size": _SUBWORDS,
        "min_frequency": 2,
        "special_tokens": ["<pad>", "<unk>"],
        "show_progress": False,
    }
    backend.train_from_iterator(sayings, tokenizers.trainers.BpeTrainer(**options))
    return backend


def _with_subwords(tokenizer: Any, letters: list[str], sayings: Sequence[str]) -> Any:
    """Add the letters, and the sayings' common subwords that hold one. Other words are split as they were."""
    stored, vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.get_vocab()
    count, new = max(vocabulary.values()) + 1, [letter for letter in letters if letter not in vocabulary]
    known = {*vocabulary, *new}
    for left, right in json.loads(_learnt(sayings).to_str())["model"]["merges"]:
        if {left, right} <= known and left + right not in known and not set(left + right).isdisjoint(letters):
            stored["model"]["merges"].append([left, right])
            new.append(left + right)
            known.add(left + right)
    stored["model"]["vocab"] = vocabulary | {token: number for number, token in enumerate(new, count)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
    return type(tokenizer)(tokenizer_object=backend, **tokenizer.special_tokens_map)


def _resize(model: Any, size: int, kept: int) -> None:
    """New rows are drawn at random. Beside trained ones they start near their mean, so they change no best token."""
    head = head_of(model)
    fresh = nn.Linear(head.weight.shape[1], size)
    weight, bias = fresh.weight.data.view(size, *head.weight.shape[1:]), fresh.bias.data
    if kept:
        with torch.no_grad():
            weight = torch.cat([head.weight, head.weight.mean(0) + weight[kept:] / 100])
            bias = torch.cat([head.bias, head.bias.mean().expand(size - kept)])
    head.weight, head.bias = nn.Parameter(weight), nn.Parameter(bias)
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", size)
    model.config.vocab_size = size
