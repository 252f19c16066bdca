"""Load a CTC model, with its own vocabulary or one that suits the training transcripts."""

from collections.abc import Callable, Iterable
from typing import Any

import transformers
from torch import nn

from evenbatch._support.checks import one_of
from evenbatch._support.types import Source
from evenbatch.tasks import _pretrained
from evenbatch.tasks._weights import seeded
from evenbatch.tasks.speech._acoustics import Acoustics
from evenbatch.tasks.speech._spoken import spoken, spoken_with_tags
from evenbatch.tasks.speech._vocabulary import extend, head_of, renew

_CTC_MODELS = "Use a CTC model, such as facebook/wav2vec2-base-960h or nvidia/parakeet-ctc-0.6b."


def load(
    model: Source, *, texts: Iterable[str] | None = None, vocabulary: str = "keep", seed: int = 0
) -> tuple[Any, Any, Any]:
    """Return a transformers CTC model, its feature extractor and its tokenizer.

    Args:
        model: A hub name, a folder or a finished run.
        texts: The training transcripts. A checkpoint with no CTC head, or no tokenizer, gets its vocabulary from them.
        vocabulary: "keep" the model's, "extend" it with what `texts` need, or make a "new" one from them.
        seed: Initialises new weights.
    """
    return _load(model, texts, vocabulary, seed, spoken)


def load_for_stored_run(model: Source, *, texts: Iterable[str], vocabulary: str, seed: int) -> tuple[Any, Any, Any]:
    """As `load`, for a `StoredRunTask`. Its checkpoint has the head's rows, and not the tokens that they stand for."""
    return _load(model, map(spoken_with_tags, texts), vocabulary, seed, spoken_with_tags)


def _load(
    model: Source, texts: Iterable[str] | None, vocabulary: str, seed: int, say: Callable[[str], str]
) -> tuple[Any, Any, Any]:
    if one_of("vocabulary", vocabulary, ("keep", "extend", "new")) != "keep" and texts is None:
        raise ValueError(f"vocabulary is {vocabulary!r}, which needs the training transcripts. Pass them as texts.")
    config = _pretrained.load(transformers.AutoConfig, model)
    if config.model_type == "whisper":
        raise ValueError(
            f"{model} is a Whisper model. Whisper pads every clip to 30 s, so a plan gains it little, and it is not "
            f"supported. {_CTC_MODELS}"
        )
    if type(config) not in transformers.MODEL_FOR_CTC_MAPPING:
        raise ValueError(f"{model} is a {config.model_type} model, which has no CTC form. {_CTC_MODELS}")
    config.vocab_size = getattr(config, "vocab_size", None) or 1  # a checkpoint with no head may not say
    network, missing = _pretrained.load_model(transformers.AutoModelForCTC, model, seed, config=config)
    folder = _pretrained.local_folder(model)
    if folder and not any(folder.glob("*processor_config.json")) and network.main_input_name == "input_values":
        extractor = transformers.Wav2Vec2FeatureExtractor()
    else:
        extractor = _pretrained.load(transformers.AutoFeatureExtractor, model)
    headless = vocabulary == "new" or any("_head." in name for name in missing)
    tokenizer = None if headless else _pretrained.load_tokenizer(model)

    with seeded(seed):
        if "masked_spec_embed" in missing:  # transformers leaves it as whatever the memory held
            nn.init.uniform_(network.base_model.masked_spec_embed)
        if tokenizer is None or vocabulary == "extend":
            if texts is None:
                raise ValueError(f"{model} has no CTC head or no vocabulary. Fine-tune it first, with speech train.")
            if head_of(network) is None:
                raise ValueError(f"A {type(network).__name__} cannot be given another vocabulary. {_CTC_MODELS}")
            texts = list(texts)
            sayings = list(map(say, texts))
            if tokenizer is None:
                tokenizer = renew(network, sayings, Acoustics(network, extractor).frame_rate)
            else:
                tokenizer = extend(network, tokenizer, texts, sayings)
    return network, extractor, tokenizer
