"""Tiny transformers models with weights large enough that a mistake shows, and ways to compare them."""

import torch
import transformers as hf

SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = SMALL | {"intermediate_size": 48, "initializer_range": 0.2}
GROUPED = WIDE | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
CAUSAL = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, **NO_DROPOUT, initializer_range=0.2)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED)),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**GROUPED, sliding_window=8)),
    "opt": lambda: hf.OPTForCausalLM(hf.OPTConfig(**SMALL, ffn_dim=48, dropout=0.0, init_std=0.2)),
    "phi": lambda: hf.PhiForCausalLM(hf.PhiConfig(**GROUPED)),
    "cohere": lambda: hf.CohereForCausalLM(hf.CohereConfig(**GROUPED, logit_scale=0.3)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(
            **GROUPED,
            sliding_window=8,
            query_pre_attn_scalar=8,
            attn_logit_softcapping=1.5,
            final_logit_softcapping=2.0,
            attn_implementation="eager",
        )
    ),
    "gpt-oss": lambda: hf.GptOssForCausalLM(
        hf.GptOssConfig(**GROUPED, sliding_window=8, num_local_experts=2, num_experts_per_tok=1)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**GROUPED, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
    ),
    "phi3": lambda: hf.Phi3ForCausalLM(
        hf.Phi3Config(**GROUPED, original_max_position_embeddings=24, rope_parameters=dict(LONG_ROPE))
    ),
    "llama4": lambda: hf.Llama4ForCausalLM(
        hf.Llama4TextConfig(
            **GROUPED,
            intermediate_size_mlp=48,
            num_local_experts=2,
            no_rope_layers=[1, 0],
            floor_scale=24,
            attn_scale=1.0,
            attention_chunk_size=20,
        )
    ),
}


class Unflattenable(hf.LlamaForCausalLM):
    """Its backbone itself mixes the tokens, so no layer can be run apart."""

    def __init__(self, config=None):
        super().__init__(config or hf.LlamaConfig(**GROUPED))
        self.model.norm.register_forward_hook(lambda _module, _inputs, hidden: hidden.cumsum(1))


def made(build):
    torch.manual_seed(0)
    return (CAUSAL[build] if isinstance(build, str) else build)().eval()


def with_gradients(model, outputs):
    model.zero_grad()
    (outputs * torch.arange(outputs.numel(), device=outputs.device).view(outputs.shape).cos()).mean().backward()
    return [outputs, *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-4, check_device=False)


def on(device, batch):
    return {name: held.to(device) if torch.is_tensor(held) else held for name, held in batch.items()}


def scored_alone(model, samples):
    """Each sample's log-probabilities, from its own whole logits."""
    scores = []
    for sample in samples:
        ids, labels = (torch.as_tensor(sample[name]) for name in ("input_ids", "labels"))
        logits = model(input_ids=ids[None]).logits[0, :-1]
        scores.append(-torch.nn.functional.cross_entropy(logits, labels[1:], reduction="none")[labels[1:] != -100])
    return scores


def answers(seed=0):
    """A tree: one system prompt, two questions, and their answers. One row repeats, and one is another's start."""
    generator = torch.Generator().manual_seed(seed)
    system, first, second, *ends = (
        torch.randint(3, 99, (length,), generator=generator).tolist() for length in (6, 3, 9, 4, 18, 2, 7, 5)
    )
    pairs = [(first, ends[0]), (second, ends[2]), (first, ends[1]), (second, ends[3]), (first, ends[0])]
    rows = [(system + question, answer) for question, answer in pairs] + [(system, first), ([], ends[4])]
    return [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in rows]
