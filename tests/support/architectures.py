"""Every causal architecture of the installed transformers, tiny, with the lengths at which it changes shrunk."""

import copy
import re

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from evenbatch.tensors import concat, log_probs, pad, padding_free, unpad
from evenbatch.tensors._internal import capabilities_of
from evenbatch.tensors.models import _trial

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
THRESHOLD = 24  # more than the probe's whole row, and less than the longest sample here
_LENGTHS = re.compile(
    r"window(_size)?$|chunk_size$|^floor_scale$|^original_max_position|index_topk$|indexer_budget$|local_attention"
)
_FEW = re.compile(r"^(num|n)_(local_|routed_)?experts$|^moe_num_experts$")
_PICKED = re.compile(r"experts_per_tok|^moe_topk$|^moe_k$|^top_k_experts$")
_IF_UNSET = {
    "head_dim": 32,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}
_SETTINGS = _IF_UNSET | {
    "is_decoder": True,
    "decoder_layers": 4,
    "decoder_attention_heads": 2,
    "num_kv_shared_layers": 0,
}
_SETTINGS |= {"default_language": "en_XX"}
# The default configs of these lack a kind of layer that their checkpoints have.
_WITH_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_REAL_LAYERS = {
    "lfm2": _WITH_CONVOLUTIONS,
    "lfm2_moe": _WITH_CONVOLUTIONS,
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
}
HYBRIDS = {*_REAL_LAYERS, "qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4", "lfm3", "nemotron_h", "falcon_h1"}
HYBRIDS |= {"kimi_linear", "olmo_hybrid", "mamba", "mamba2"}


def shrink(config):
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            shrink(part)
    layers = getattr(config, "num_hidden_layers", None)
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or [0]
    kept = max(4, 1 + max(kinds.index(kind) for kind in kinds))
    for name, value in list(vars(config).items()):
        if type(value) is int and value > 0 and _LENGTHS.search(name):
            setattr(config, name, THRESHOLD)
        elif type(value) is int and value > 0 and (_FEW.search(name) or _PICKED.search(name)):
            setattr(config, name, min(value, 4 if _FEW.search(name) else 2))
        elif type(value) is int and name in ("n_group", "topk_group"):
            setattr(config, name, 1)
        elif isinstance(value, list) and len(value) == layers:
            setattr(config, name, value[:kept])
        elif name in ("initializer_range", "init_std"):
            setattr(config, name, 0.1)
        elif name in _SETTINGS and (value is None or name not in _IF_UNSET):
            setattr(config, name, _SETTINGS[name])
    if (
        type(layers) is int
        and layers > kept
        and not isinstance(getattr(type(config), "num_hidden_layers", 0), property)
    ):
        config.num_hidden_layers = kept
    rotary = getattr(config, "rope_parameters", None) or {}
    for settings in (rotary, *rotary.values()):
        if isinstance(settings, dict) and "original_max_position_embeddings" in settings:
            settings["original_max_position_embeddings"] = THRESHOLD


def tiny(name):
    """None if its default config does not give a small model that runs."""
    try:
        config = _trial._narrowed(hf.AutoConfig.for_model(name, **_REAL_LAYERS.get(name, {})))
        shrink(config)
        with torch.device("meta"):
            if hf.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() > 4e7:
                return None
        torch.manual_seed(0)
        model = _trial._with_no_zeros(hf.AutoModelForCausalLM.from_config(config).float().eval())
        with torch.no_grad():
            return model if model(input_ids=torch.arange(3, 9)[None], use_cache=False).logits.isfinite().all() else None
    except Exception:
        return None


def _assert_close(found, expected, what):
    error = (found - expected).abs().max() / expected.std()
    assert error < 3e-4, f"{what} is off by {error:.2g} of a standard deviation"


def _found(model):
    return vars(capabilities_of(model))


@torch.no_grad()
def verdict(name):
    """Say "exact", "refused" or "not built". A model that is served, and wrong, fails an assertion."""
    kind = getattr(hf, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
    if not kind._can_set_attn_implementation() and "text_config" not in kind.config_class.sub_configs:
        return "refused"  # by its class, whatever its config
    if (plain := tiny(name)) is None:
        return "not built"
    try:
        model = padding_free(copy.deepcopy(plain))
    except ValueError:
        return "refused"
    assert capabilities_of(model).mixers or name not in HYBRIDS, "its config lacks its real layers"
    start, *ends = torch.randint(3, min(99, model.get_input_embeddings().num_embeddings), (79,)).split(
        [7, 4, 45, 9, 14]
    )
    rows = [torch.cat([start, end]) for end in ends[:3]] + ends[3:]
    samples = [{"input_ids": ids} for ids in rows]
    short = [samples[0], *samples[2:]]
    batches = [pad(held, side=side) for held in (samples, short) for side in ("left", "right")]
    alone = [plain(input_ids=ids[None], use_cache=False).logits[0] for ids in rows]
    padded = [plain(**batch, use_cache=False).logits for batch in batches]
    _assert_close(model(**concat(samples)).logits[0], torch.cat(alone), "a flat row")
    scores = log_probs(model, [{"input_ids": ids, "labels": ids} for ids in rows])
    expected = [held[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0] for held, ids in zip(alone, rows, strict=True)]
    _assert_close(torch.cat(scores), torch.cat(expected), "log_probs")
    with torch.device("meta"):
        unplaced = type(plain)(copy.deepcopy(plain.config))
    try:
        by_miniature, _ = _found(unpad(unplaced)), unpad(model)
    except ValueError:
        return "refused"
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    unpadded = [torch.cat(alone)] * 2 + [torch.cat([alone[0], *alone[2:]])] * 2
    for batch, in_batch, by_itself in zip(batches, padded, unpadded, strict=True):
        real = batch["attention_mask"].bool()
        # Padding on the left moves a recurrence's chunks, which rounds the plain model's own outputs otherwise.
        gap = (in_batch[real] - by_itself).abs().max() / by_itself.std()
        only_rounds = capabilities_of(model).mixers and gap < 2e-3
        _assert_close(model(**batch).logits[real], by_itself if only_rounds else in_batch[real], "a padded call")
    assert seen[-1] == 1, "the last call did not run flat"
    assert by_miniature == _found(unpad(copy.deepcopy(plain))), "its miniature is judged otherwise"
    return "exact"
