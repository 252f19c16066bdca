"""Load the folder that Haystack 1 or FARM saves for a reader, as one transformers model.

It holds the encoder's weights and the head's, each written by `torch.save`, their configs, and the tokenizer. Only
tensors are unpickled, and a config cannot name code to load.
"""

import pickle
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from evenbatch._support.outputs import file_checksum
from evenbatch._support.reading.records import document_of
from evenbatch._support.reading.text import Fault, blocks_of, opened, text_of
from evenbatch._support.types import Source
from evenbatch.tasks._pretrained import load, local_folder
from evenbatch.tasks._weights import seeded
from evenbatch.training._internal import note_weight_files

_SUPERSEDED = "supersedes_haystack_head"
_ENCODER, _HEAD, _LAYER = "language_model.bin", "prediction_head_0.bin", "feed_forward.feed_forward.0."
_NAMES_CODE = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


def farm_folder(source: Source) -> Path | None:
    """The folder, if the model that `source` means is in Haystack's files. Of two models, a file's name picks one."""
    if not (folder := local_folder(source)) or not (folder / _ENCODER).exists():
        return None
    if Path(source).name == _ENCODER or not (config := folder / "config.json").exists():
        return folder
    if Path(source).is_dir() and _object_in(config).get(_SUPERSEDED, "") != _head_checksum(folder):
        raise ValueError(f"{folder} holds two models. Name the one to use: {config} or {folder / _ENCODER}.")
    return None


def supersede_farm(config: Any, folder: Path) -> None:
    """Note in a config that is to be saved in `folder` that its model replaces any that Haystack saved there."""
    vars(config).pop(_SUPERSEDED, None)
    if (folder / _ENCODER).exists():
        setattr(config, _SUPERSEDED, _head_checksum(folder))


def _head_checksum(folder: Path) -> str | None:
    return file_checksum(folder / _HEAD) if (folder / _HEAD).exists() else None


def farm_model(folder: Path) -> Any:
    heads = sorted(path.name for path in folder.glob("prediction_head_*.bin"))
    kind = _object_in(folder / "prediction_head_0_config.json").get("name") if heads == [_HEAD] else None
    if kind != "QuestionAnsweringHead":
        found = kind or ", ".join(heads) or "no head"
        raise ValueError(f"{folder} has {found}, and not one QuestionAnsweringHead. Pass what FARMReader.save wrote.")
    with seeded(0):
        model = transformers.AutoModelForQuestionAnswering.from_config(
            _config(folder), trust_remote_code=False, dtype=torch.float32
        )
    encoder, head = _tensors(folder / _ENCODER), _tensors(folder / _HEAD)
    temperature = head.pop("temperature_for_confidence", torch.ones(1)).float()  # Haystack divides the logits by it
    weights = {
        f"{model.base_model_prefix}.{name}": tensor
        for name, tensor in encoder.items()
        if not name.startswith("pooler.") and not name.endswith("embeddings.position_ids")  # a reader uses neither
    }
    weights |= {name.replace(_LAYER, "qa_outputs."): tensor.float() / temperature for name, tensor in head.items()}
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if ".pooler." not in name}
    for name in sorted(shapes.keys() | weights.keys()):
        if name not in weights or weights[name].shape != shapes.get(name):
            raise ValueError(f"{folder} has weights that do not fit its config, such as {name}. Save the reader again.")
    model.load_state_dict(weights, strict=False)
    note_weight_files(model, [folder / _ENCODER, folder / _HEAD])
    return model.eval()


def farm_tokenizer(folder: Path, **options: Any) -> Any:
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab*", "*.model")):
        raise ValueError(f"{folder} has no tokenizer. Save the processor there too.")
    processor = _object_in(path) if (path := folder / "processor_config.json").exists() else {}
    case = {"do_lower_case": processor["lower_case"]} if "lower_case" in processor else {}  # FARM kept it there
    return load(transformers.AutoTokenizer, folder, config=_config(folder), **case | options)


def _config(folder: Path) -> Any:
    stored = _object_in(path := folder / "language_model_config.json")
    values = {name: value for name, value in stored.items() if not name.startswith("_") and name not in _NAMES_CODE}
    if (kind := str(values.pop("model_type", None))) not in transformers.CONFIG_MAPPING:
        raise ValueError(f'{path} has the "model_type" {kind}. Make it one that transformers knows, such as "bert".')
    config = transformers.AutoConfig.for_model(kind, **values)
    config.name_or_path = str(folder)
    return config


def _object_in(path: Path) -> dict[str, Any]:
    with opened(path) as stream:
        if not isinstance(stored := document_of(blocks_of(text_of(stream)), "one object"), dict):
            raise Fault("it must hold one JSON object. Save the reader again.")
    return stored


def _tensors(path: Path) -> dict[str, Tensor]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError):
        stored = None
    if not isinstance(stored, dict) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise ValueError(f"{path} is damaged, or holds more than tensors and could run code. Save the reader again.")
    return dict(stored)
