"""Tiny hybrids, and a job that shards one."""

import copy

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.fsdp import fully_shard

from evenbatch.tensors import concat, padding_free

from support.tiny_models import GROUPED, made

_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
HYBRIDS = {
    "lfm2": lambda: hf.Lfm2ForCausalLM(hf.Lfm2Config(**GROUPED, layer_types=["conv", "full_attention"])),
    "qwen3_5": lambda: hf.Qwen3_5ForCausalLM(
        hf.Qwen3_5TextConfig(
            **GROUPED, **_DELTA, layer_types=["linear_attention", "full_attention"], rope_parameters=dict(_ROTARY)
        )
    ),
    "jamba": lambda: hf.JambaForCausalLM(hf.JambaConfig(**GROUPED, **_JAMBA)),
    "mamba": lambda: hf.MambaForCausalLM(hf.MambaConfig(vocab_size=99, hidden_size=16, num_hidden_layers=2)),
}


def samples_of(lengths):
    rows = torch.randint(3, 99, (sum(lengths),), generator=torch.Generator().manual_seed(0)).split(lengths)
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def sharded_inside():
    """One rank's samples would make one call of the mixer, and the other's two."""
    dist.init_process_group("gloo")
    plain, samples = made(HYBRIDS["lfm2"]), samples_of([[8, 9], [200, 3, 4]][dist.get_rank()])
    model = padding_free(copy.deepcopy(plain))
    fully_shard(model.model.layers[0].conv.in_proj)
    fully_shard(model)
    logits = model(**concat(samples)).logits[0]
    logits.sum().backward()
    return logits.detach(), torch.cat([plain(sample["input_ids"][None]).logits[0].detach() for sample in samples])
