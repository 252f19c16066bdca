"""Haystack's encoder, head and model. Together they are one transformers model, and are saved as one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from evenbatch._support.checks import one_of
from evenbatch._support.types import Source
from evenbatch.compat._refuse import refuse
from evenbatch.compat.haystack._data import SquadProcessor, hub_options
from evenbatch.compat.haystack._results import Ranking
from evenbatch.tasks.qa._internal import farm_folder, farm_model, load_model, supersede_farm


class LanguageModel(nn.Module):
    """An encoder with no head. `model` is the transformers model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @classmethod
    def load(cls, pretrained_model_name_or_path: Source, revision: str | None = None, **others: object) -> Self:
        """Load the encoder of a hub name, a model's folder, or a folder that Haystack saved."""
        hub = hub_options("LanguageModel.load", others)
        if folder := farm_folder(pretrained_model_name_or_path):
            return cls(farm_model(folder).base_model)
        return cls(load_model(transformers.AutoModel, pretrained_model_name_or_path, 0, revision=revision, **hub)[0])


class QuestionAnsweringHead(nn.Linear):
    """The layer that scores each token as the answer's start and as its end.

    `AdaptiveModel` fits its width to the encoder, and sets the dropout before it. `FARMReader` and `EarlyStopping`
    choose answers by these attributes, which may be set at any time.

    Attributes:
        n_best: The most answers from a document, no answer included.
        n_best_per_sample: The most answers from a window.
        no_ans_boost: Is added to the logit of no answer.
        duplicate_filtering: With 0, no two answers from a window share a start or an end. With -1 they may.
        use_confidence_scores_for_ranking: Whether scores are probabilities, and not logits.
        context_window_size: The characters in an answer's `context`.
    """

    def __init__(self, layer_dims: Sequence[int] = (768, 2), **others: object) -> None:
        refuse("QuestionAnsweringHead", {"layer_dims": None if list(layer_dims[1:]) == [2] else layer_dims, **others})
        super().__init__(layer_dims[0], 2)
        self.dropout = nn.Dropout(0.0)
        self.n_best, self.n_best_per_sample = Ranking.n_best, Ranking.n_best_per_sample
        self.no_ans_boost, self.duplicate_filtering = Ranking.no_ans_boost, Ranking.duplicate_filtering
        self.use_confidence_scores_for_ranking, self.context_window_size = Ranking.use_confidence_scores, 100

    def forward(self, input: Tensor) -> Tensor:
        """Turn the encoder's outputs into two logits for each token."""
        return super().forward(self.dropout(input))


class AdaptiveModel(nn.Module):
    """An encoder joined to one `QuestionAnsweringHead`. `model` is the two as one transformers model.

    `embeds_dropout_prob` is the dropout between them, and `lm_output_types` must be "per_token".
    """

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
        """The encoder."""
        return self._parts[0]

    @property
    def prediction_heads(self) -> list[QuestionAnsweringHead]:
        """A list of the one head."""
        return self._parts[1]

    def forward(self, **inputs: Any) -> list[Tensor]:
        """For the one head, (windows, tokens, 2): each token as the start and as the end."""
        output = self.model(**inputs)
        return [torch.stack([output.start_logits, output.end_logits], dim=-1)]

    def save(self, save_dir: Source) -> None:
        """Write the encoder and the head as one transformers model. `SquadProcessor.save` adds the tokenizer."""
        Path(save_dir).mkdir(parents=True, exist_ok=True)  # transformers only logs it when that is a file
        supersede_farm(self.model.config, Path(save_dir))
        self.model.save_pretrained(save_dir)

    @classmethod
    def load(cls, load_dir: Source, device: Any, **others: object) -> Self:
        """Load what `save` wrote, here or in Haystack."""
        refuse("AdaptiveModel.load", others)
        model, missing = _reader(load_dir)
        if "qa_outputs.weight" in missing:
            raise ValueError(f"{load_dir} has no trained head in transformers' format. Pass what save() wrote.")
        return cls._around(model, device)

    @classmethod
    def convert_from_transformers(
        cls,
        model_name_or_path: Source,
        device: Any,
        revision: str | None = None,
        task_type: str | None = "question_answering",
        processor: SquadProcessor | None = None,
        **others: object,
    ) -> Self:
        """Load a transformers model by its hub name or its folder. An encoder with no span head gets a new one."""
        hub = hub_options("AdaptiveModel.convert_from_transformers", others)
        one_of("task_type", task_type or "question_answering", ("question_answering",))
        model = cls._around(_reader(model_name_or_path, revision=revision, **hub)[0], device)
        if processor is not None:
            model.connect_heads_with_processor(processor.tasks)
        return model

    def convert_to_transformers(self) -> list[Any]:
        """A list of one model, which shares this one's weights."""
        return [self.model]

    def connect_heads_with_processor(self, tasks: Mapping[str, Any], require_labels: bool = True) -> None:
        """Give the head its `label_list` and `metric`. Nothing here needs them, as there is one task."""
        if "question_answering" not in tasks:
            raise ValueError(f"tasks has {list(tasks)}, and no question_answering. Pass a SquadProcessor's tasks.")
        for name in ("label_list", "metric"):
            setattr(self.prediction_heads[0], name, tasks["question_answering"][name])

    @classmethod
    def _around(cls, model: Any, device: Any) -> Self:
        if not isinstance(layer := getattr(model, "qa_outputs", None), nn.Linear):
            raise ValueError(f"The model is {model.config.model_type}, whose head differs. Use evenbatch.tasks.qa.")
        head = QuestionAnsweringHead([layer.in_features, layer.out_features])
        head.load_state_dict(layer.state_dict())
        adaptive = cls(LanguageModel(model.base_model), [head], 0.1, ["per_token"], device)
        model.qa_outputs, model.dropout = head, nn.Identity()
        adaptive.model = model  # the loaded one knows its weights' files, and which of them are random
        return adaptive


def _reader(source: Source, **options: Any) -> tuple[Any, list[str]]:
    """The transformers model, and the weights that it lacked."""
    if folder := farm_folder(source):
        return farm_model(folder), []
    return load_model(transformers.AutoModelForQuestionAnswering, source, 0, **options)


def one_device(device: Any) -> torch.device:
    """Later releases of Haystack pass a list of devices about."""
    return torch.device(device[0] if isinstance(device, list) else device)
