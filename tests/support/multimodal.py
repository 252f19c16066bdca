"""Tiny image-text and audio-text models of the installed transformers, each with samples that it takes."""

import copy
import inspect
import re
from dataclasses import dataclass

import torch
import transformers as hf
from pictures import picture
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from evenbatch.integrations.transformers._flatten import Flattened
from evenbatch.tensors import padding_free, unpad
from evenbatch.tensors.models import _trial

from support import architectures

IMAGE, VIDEO, AUDIO = 5, 6, 7
_PLACEHOLDERS = {"image": IMAGE, "video": VIDEO, "audio": AUDIO}
_SEQ_TO_SEQ = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
_WITH_AUDIO = {name: kind for name, kind in _SEQ_TO_SEQ.items() if "audio" in name}
CLASSES = _WITH_AUDIO | auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_GIVEN = {"gemma4": {"vision_config": {}, "text_config": {"use_bidirectional_attention": "vision"}}}
_GIVEN |= {name: {"image_grid_pinpoints": [[56, 56], [112, 56]]} for name in ("llava_next", "llava_onevision")}


def _fit_together(config, real_pictures):
    text = config.get_text_config()
    for name in list(vars(config)):
        if kind := re.fullmatch(r"(image|video|audio)_token_(id|index)", name):
            setattr(config, name, _PLACEHOLDERS[kind[1]])
    rotary = getattr(text, "rope_parameters", None) or {}
    if config.model_type.startswith("glm") and "mrope_section" not in rotary and "rope_type" in rotary:
        width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        pairs = int(width * rotary.get("partial_rotary_factor", 1)) // 2
        rotary["mrope_section"] = [pairs // 4, pairs // 4, pairs // 2]
    towers = [getattr(config, name, None) for name in config.sub_configs]
    for part in (config, *(tower for tower in towers if tower is not None and tower is not text)):
        _shrink_tower(part, text.hidden_size, real_pictures)
    if "qwen2_vl" in config.model_type:
        config.vision_config.hidden_size = text.hidden_size
    if config.model_type == "gemma3":
        config.mm_tokens_per_image = 4
    if config.model_type == "voxtral":
        config.audio_config.intermediate_size = 4 * config.audio_config.hidden_size


def _shrink_tower(config, text_width, real_pictures):
    settings = vars(config)
    small = {"out_hidden_size": text_width, "projection_dim": text_width, "depth": 2, "encoder_layers": 2}
    small |= {"fullatt_block_indexes": [1], "deepstack_visual_indexes": [0], "max_source_positions": 16}
    small |= {"position_embedding_size": 16} | ({"window_size": 112} if "fullatt_block_indexes" in settings else {})
    for name in settings.keys() & small.keys():
        setattr(config, name, small[name])
    if not real_pictures and settings.get("image_size") and (patch := settings.get("patch_size")):
        config.image_size = 4 * patch if type(patch) is int else [4 * side for side in patch]


def tiny(name, real_pictures=False):
    """With `real_pictures`, the tower keeps the geometry that its image processor has by default."""
    config = _trial._narrowed(hf.AutoConfig.for_model(name, **copy.deepcopy(_GIVEN.get(name, {}))))
    architectures.shrink(config)
    _fit_together(config, real_pictures)
    kind = getattr(hf, CLASSES[name])
    with torch.device("meta"):
        assert kind(copy.deepcopy(config)).num_parameters() < 4e7
    torch.manual_seed(0)
    return _trial._with_no_zeros(kind(config).float().eval())


@dataclass
class Family:
    """Makes samples, and collates them as a processor would."""

    model: object
    image_processor: object = None

    def __post_init__(self):
        self.takes = inspect.signature(self.model.forward).parameters
        self.config, self.random = self.model.config, torch.Generator().manual_seed(0)
        self.is_audio = "pixel_values" not in self.takes

    def sample(self, items, words, video=False):
        ids, media = self._words(2), []
        for number in range(items):
            media.append(self._item(number + words, video and not number))
            token = AUDIO if self.is_audio else VIDEO if video and not number else IMAGE
            ids += [token] * self._tokens_of(media[-1]) + self._words(1)
        return {"input_ids": ids + self._words(words), "media": media}

    def collate(self, samples, side="right"):
        rows = [torch.tensor(sample["input_ids"]) for sample in samples]
        ids = pad_sequence(rows, batch_first=True, padding_side=side)
        labels = ids.masked_fill(ids <= AUDIO, -100)
        batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
        if side == "left":
            labels[batch["attention_mask"].cumsum(1) == 1] = -100
        if "mm_token_type_ids" in self.takes:
            batch["mm_token_type_ids"] = (ids == IMAGE).long() + 2 * (ids == VIDEO)
        elif self.config.model_type == "paligemma":  # all but the last two tokens are its prompt
            batch["token_type_ids"] = (batch["attention_mask"].flip(1).cumsum(1).flip(1) <= 2).long()
            labels[batch["token_type_ids"] == 0] = -100
        elif "token_type_ids" in self.takes:
            batch["token_type_ids"] = (ids == IMAGE).long()
        items = [item for sample in samples for item in sample["media"]]
        for name in dict.fromkeys(name for item in items for name in item):
            batch[name] = torch.cat([item[name] for item in items if name in item])
        if "pixel_attention_mask" in self.takes and items and self.image_processor is None:
            # A row for each sample, padded with black images.
            images = batch["pixel_values"][:, 0].split([len(sample["media"]) for sample in samples])
            batch["pixel_values"] = pad_sequence(list(images), batch_first=True)
            batch["pixel_attention_mask"] = batch["pixel_values"][:, :, 0] != 0
        return batch

    def _words(self, count):
        return torch.randint(20, 99, (count,), generator=self.random).tolist()

    def _noise(self, *shape):
        return torch.randn(shape, generator=self.random)

    def _item(self, variant, video):
        if self.is_audio:
            tower = self.config.audio_config
            item = {"input_features": self._noise(1, getattr(tower, "num_mel_bins", 128), 32)}
            masks = [name for name in ("feature_attention_mask", "input_features_mask") if name in self.takes]
            return item | {name: (torch.arange(32) < 32 - 8 * (variant % 2))[None].long() for name in masks}
        if self.image_processor is not None:
            batch = self.image_processor([picture(64, 64, variant)], return_tensors="pt")
            return {name: value for name, value in batch.items() if name in self.takes}
        tower = self.config.vision_config
        patch = tower.patch_size if type(tower.patch_size) is int else tower.patch_size[0]
        if "image_grid_thw" in self.takes:
            grid = torch.tensor([[1, 2 + 2 * (variant % 3), 4]])
            pixels = self._noise(int(grid.prod()), 3 * getattr(tower, "temporal_patch_size", 1) * patch**2)
            names = ("pixel_values_videos", "video_grid_thw") if video else ("pixel_values", "image_grid_thw")
            return dict(zip(names, (pixels, grid), strict=True))
        if "image_position_ids" in self.takes:
            places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
            places[:, 18 + 18 * (variant % 2) :] = -1
            return {"pixel_values": self._noise(1, 36, 3 * patch**2), "image_position_ids": places}
        item = {"pixel_values": self._noise(1, 3, 4 * patch, 4 * patch)}
        if "pixel_attention_mask" in self.takes:
            return {"pixel_values": item["pixel_values"][None]}
        if hasattr(self.config, "image_grid_pinpoints"):  # the whole image, and then its tiles
            return {"pixel_values": self._noise(1, 3, 3, 56, 56), "image_sizes": torch.tensor([[112, 56]])}
        needs_sizes = tower.model_type == "pixtral"
        return item | ({"image_sizes": torch.tensor([[4 * patch] * 2])} if needs_sizes else {})

    @torch.no_grad()
    def _tokens_of(self, item):
        if self.config.model_type == "qwen2_audio":
            return int(item["feature_attention_mask"].sum()) // 4
        kind = "audio" if self.is_audio else "video" if "video_grid_thw" in item else "image"
        features = getattr(self.model.base_model, f"get_{kind}_features")(**item, return_dict=True).pooler_output
        parts = [features] if torch.is_tensor(features) else features
        tokens = sum(part.numel() for part in parts) // self.config.get_text_config().hidden_size
        assert tokens < 400
        return tokens


def loss_and_gradients(model, batch):
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    return {"loss": loss.detach()} | {name: weight.grad for name, weight in model.named_parameters()}


def assert_same_gradients(result, expected):
    assert {name for name in result if result[name] is None} == {name for name in expected if expected[name] is None}
    largest = max(float(value.norm()) for name, value in expected.items() if value is not None and name != "loss")
    for name, value in expected.items():
        if value is not None:
            error = float((result[name] - value).norm())
            assert error <= 1e-3 * float(value.norm()) * (0.02 if name == "loss" else 1) + 1e-5 * largest, name


def _image_processor(name):
    return getattr(hf, IMAGE_PROCESSOR_MAPPING_NAMES[name]["pil"])()


def _built(name, real_pictures):
    """A model, some padded batches, and their losses and gradients. None if the plain model fails."""
    try:
        processor = _image_processor(name) if real_pictures else None
        family = Family(plain := tiny(name, real_pictures), processor)
        has_video = name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
        samples = [family.sample(1, 3), family.sample(0, 30), family.sample(2, 4, has_video), family.sample(1, 5)]
        batches = [family.collate(samples), family.collate(samples[1:2]), family.collate(samples[2:], "left")]
        expected = [loss_and_gradients(plain, batch) for batch in batches]
        return (plain, batches, expected) if all(values["loss"].isfinite() for values in expected) else None
    except Exception:
        return None


def _is_refused_without_inputs(name):
    try:
        padding_free(tiny(name))
    except Exception as error:
        return "its attention cannot be replaced" in str(error)  # any other failure may be the tiny config's
    return False


def verdict(name):
    """Say "exact", "refused" or "not built". A model that is served, and wrong, fails an assertion."""
    if (built := _built(name, False) or _built(name, True)) is None:
        return "refused" if _is_refused_without_inputs(name) else "not built"
    plain, batches, expected = built
    flatten = Flattened(None, causal=True).flatten
    try:
        packed = padding_free(copy.deepcopy(plain))
        results = [loss_and_gradients(packed, flatten(batch)) for batch in batches[:2]]
    except ValueError as refusal:
        assert "cannot run padding-free" in str(refusal)
        return "refused"
    unpadded, rows = unpad(copy.deepcopy(plain)), []
    unpadded.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    results += [loss_and_gradients(unpadded, batch) for batch in (batches[2], batches[0])]
    assert rows[-1] == 1, "the last call did not run flat"
    for result, number in zip(results, (0, 1, 2, 0), strict=True):
        assert_same_gradients(result, expected[number])
    return "exact"
