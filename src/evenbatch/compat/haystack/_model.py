"""Haystack's encoder, head and model. Together they are one transformers model, and are saved as one."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from evenbatch._support.types import Source
from evenbatch.compat._refuse import refuse
from evenbatch.tasks.qa._internal import load_model


class LanguageModel(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @classmethod
    def load(cls, pretrained_model_name_or_path: Source, revision: str | None = None, **others: object) -> Self:
        refuse("LanguageModel.load", others)
        return cls(load_model(transformers.AutoModel, pretrained_model_name_or_path, 0, revision=revision)[0])


class QuestionAnsweringHead(nn.Linear):
    """One layer. `AdaptiveModel` fits its width to the encoder, and sets the dropout before it."""

    def __init__(self, layer_dims: Sequence[int] = (768, 2), **others: object) -> None:
        refuse("QuestionAnsweringHead", {"layer_dims": None if list(layer_dims[1:]) == [2] else layer_dims, **others})
        super().__init__(layer_dims[0], 2)
        self.dropout = nn.Dropout(0.0)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.dropout(input))


class AdaptiveModel(nn.Module):
    def __init__(
        self,
        language_model: LanguageModel,
        prediction_heads: Sequence[QuestionAnsweringHead],
        embeds_dropout_prob: float,
        lm_output_types: str | Sequence[str],
        device: Any,
        **others: object,
    ) -> None:
        super().__init__()
        kinds = [lm_output_types] if isinstance(lm_output_types, str) else list(lm_output_types)
        one_head = len(prediction_heads) == 1 and isinstance(prediction_heads[0], QuestionAnsweringHead)
        wrong = {
            "prediction_heads": not one_head and prediction_heads,
            "lm_output_types": kinds != ["per_token"] and kinds,
        }
        refuse("AdaptiveModel", wrong | others)
        encoder, head = language_model.model, prediction_heads[0]
        with torch.device("meta"):
            model = transformers.AutoModelForQuestionAnswering.from_config(encoder.config)
        if {name for name, _ in model.named_children()} - {"dropout"} != {model.base_model_prefix, "qa_outputs"}:
            raise ValueError(
                f"language_model is {encoder.config.model_type}, whose head differs. Use evenbatch qa train."
            )
        if head.in_features != model.qa_outputs.in_features:
            head.in_features = model.qa_outputs.in_features
            head.weight = nn.Linear(head.in_features, 2).weight
        head.dropout.p = embeds_dropout_prob
        setattr(model, model.base_model_prefix, encoder)
        model.config, model.qa_outputs, model.dropout = encoder.config, head, nn.Identity()
        self.device = one_device(device)
        self.model, self._parts = model.to(self.device), (language_model, [head])

    @property
    def language_model(self) -> LanguageModel:
        return self._parts[0]

    @property
    def prediction_heads(self) -> list[QuestionAnsweringHead]:
        return self._parts[1]

    def forward(self, **inputs: Any) -> list[Tensor]:
        """For the one head, (windows, tokens, 2): each token as the start and as the end."""
        output = self.model(**inputs)
        return [torch.stack([output.start_logits, output.end_logits], dim=-1)]

    def save(self, save_dir: Source) -> None:
        self.model.save_pretrained(save_dir)

    @classmethod
    def load(cls, load_dir: Source, device: Any, **others: object) -> Self:
        refuse("AdaptiveModel.load", others)
        model, missing = load_model(transformers.AutoModelForQuestionAnswering, load_dir, 0)
        if "qa_outputs.weight" in missing:
            raise ValueError(f"{load_dir} has no trained head in transformers' format. Pass what save() wrote.")
        head = QuestionAnsweringHead([model.qa_outputs.in_features, 2])
        head.load_state_dict(model.qa_outputs.state_dict())
        return cls(LanguageModel(model.base_model), [head], 0.1, ["per_token"], device)

    def convert_to_transformers(self) -> list[Any]:
        return [self.model]


def one_device(device: Any) -> torch.device:
    """Later releases of Haystack pass a list of devices about."""
    return torch.device(device[0] if isinstance(device, list) else device)
