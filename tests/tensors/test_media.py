"""Images, video and audio on a flat row."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers

from evenbatch.integrations.transformers._flatten import Flattened
from evenbatch.tensors import padding_free, unpad

from support import multimodal
from support.multimodal import Family, assert_same_gradients, loss_and_gradients, tiny
from support.tiny_models import assert_same, on

PAGE = (Path(__file__).parents[2] / "docs" / "multimodal.md").read_text(encoding="utf-8")
LISTED = {
    name: verdict
    for verdict, section in zip(("exact", "refused", "not built"), PAGE.split("\n### ")[1:], strict=True)
    for name in re.findall(r"`([^`]+)`", section.split("\n\n")[2])
}
QUICK = ("qwen3_vl", "gemma3", "paligemma", "smolvlm", "qwen2_audio")
flatten = Flattened(None, causal=True).flatten


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in sorted(multimodal.CLASSES)],
)
def test_every_architecture_is_exact_or_refused_as_the_docs_say(name):
    verdict = multimodal.verdict(name)
    if transformers.__version__.startswith("5.27."):  # under any other, it is enough that nothing is wrong
        assert verdict == LISTED[name]


def batch_for(model):
    family = Family(model)
    return family.collate([family.sample(1, 3), family.sample(0, 9), family.sample(2, 4)])


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_features_that_were_encoded_beforehand_give_the_padded_logits(name, device):
    plain = tiny(name).to(device)
    batch = on(device, batch_for(tiny(name)))
    grids = [batch["image_grid_thw"]] if "image_grid_thw" in batch else []
    with torch.no_grad():
        features = plain.model.get_image_features(batch.pop("pixel_values"), *grids, return_dict=True)
        batch["mm_encoder_outputs"], real = {"image": features}, batch["attention_mask"].bool()
        expected = plain(**batch).logits[real]
        assert_same(padding_free(copy.deepcopy(plain))(**on(device, flatten(batch))).logits[0], expected)
        assert_same(unpad(copy.deepcopy(plain))(**batch).logits[real], expected)


def test_a_row_that_is_rounded_up_and_recomputed_has_the_same_gradients():
    plain = tiny("qwen3_vl")
    model, batch = padding_free(copy.deepcopy(plain)).train(), batch_for(plain)
    model.gradient_checkpointing_enable()
    row = Flattened(None, causal=True, multiple_of=64).flatten(batch)
    assert_same_gradients(loss_and_gradients(model, row), loss_and_gradients(plain, batch))


def test_positions_that_a_padded_call_gives_are_kept():
    plain = tiny("qwen2_5_vl")
    batch = batch_for(plain)
    batch["position_ids"] = torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"])
    assert_same(unpad(copy.deepcopy(plain))(**batch).loss, plain(**batch).loss)


def test_samples_that_begin_with_the_same_placeholders_share_nothing():
    family = Family(plain := tiny("llava"))
    first, second = family.sample(1, 3), family.sample(1, 6)
    second["input_ids"][:2] = first["input_ids"][:2]
    batch = family.collate([first, second])
    assert_same(unpad(copy.deepcopy(plain))(**batch).loss, plain(**batch).loss)


def _with_positions_that_do_not_restart(model):
    """The second axis now numbers the images in a row."""
    plain_positions = model.model.get_rope_index

    def positions(input_ids, **inputs):
        ids, deltas = plain_positions(input_ids, **inputs)
        ids[1] = (input_ids == multimodal.IMAGE).cumsum(1) // 2 % 2
        return ids, deltas

    model.model.get_rope_index = positions
    return model


def test_a_model_whose_positions_cannot_be_restarted_is_refused_or_left_padded(caplog):
    batch = batch_for(tiny("qwen2_5_vl"))
    plain, packed, unpadded = (_with_positions_that_do_not_restart(tiny("qwen2_5_vl")) for _ in range(3))
    padding_free(packed)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"with image_grid_thw, .*positions depend on its place.*padded layout"):
            packed(**flatten(batch))
    assert_same(unpad(unpadded)(**batch).loss, plain(**batch).loss)
    assert "left a call padded" in caplog.text


def test_a_batch_with_too_few_placeholders_gets_the_models_own_error_and_spoils_no_later_one():
    plain = tiny("llava")
    model, batch = padding_free(copy.deepcopy(plain)), batch_for(plain)
    with pytest.raises(ValueError, match="do not match") as raised:
        model(**flatten(batch | {"pixel_values": batch["pixel_values"][1:]}))
    assert "padding-free" not in str(raised.value)
    assert_same(model(**flatten(batch)).loss, plain(**batch).loss)


def test_no_tensor_of_a_long_tailed_batch_is_much_larger_than_its_tokens_need():
    family = Family(model := padding_free(tiny("gemma3")))
    row = flatten(family.collate([family.sample(1, 300), *(family.sample(0, 1) for _ in range(100))]))
    cells = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: cells.append(inputs[0].numel()))
    with torch.no_grad():
        for _ in range(2):
            model(**row)
    tokens = row["input_ids"].numel()
    assert max(cells) < 2.1 * tokens and cells[-2:] == [tokens, tokens]  # the first call also makes the trial
