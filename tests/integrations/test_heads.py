"""Each head of some thirty families of the installed transformers gives one batch's gradient, or is refused."""

import pytest
import torch
import transformers as hf

from support import heads

TEXT = ["albert", "bart", "bert", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet", "mt5", "roberta", "t5"]
TEXT += ["bloom", "falcon", "gemma2", "gpt2", "gpt_neox", "llama", "opt", "phi", "qwen3", "qwen3_moe", "xlnet"]
AUDIO = ["data2vec-audio", "hubert", "unispeech", "wav2vec2", "wav2vec2-conformer", "wavlm"]
READ_THE_PADDING = ("xlnet", "data2vec-audio", "wav2vec2-conformer")  # by pooling the last column, or by convolutions
MAPPINGS = [
    ("causal", hf.MODEL_FOR_CAUSAL_LM_MAPPING, TEXT),
    ("masked", hf.MODEL_FOR_MASKED_LM_MAPPING, TEXT),
    ("seq2seq", hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, TEXT),
    ("classification", hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, TEXT),
    ("regression", hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, ["bert", "bart", "deberta-v2", "llama"]),
    ("tagging", hf.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, TEXT),
    ("choice", hf.MODEL_FOR_MULTIPLE_CHOICE_MAPPING, TEXT),
    ("spans", hf.MODEL_FOR_QUESTION_ANSWERING_MAPPING, ["bert", "llama", "t5"]),
    ("ctc", hf.MODEL_FOR_CTC_MAPPING, AUDIO),
    ("audio classification", hf.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING, AUDIO),
]
CASES = [
    pytest.param(head, mapping, family, id=f"{head}-{family}")
    for head, mapping, families in MAPPINGS
    for family in families
    if family in hf.CONFIG_MAPPING and hf.CONFIG_MAPPING[family] in mapping
]
WIDTHS = ("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "pooler_hidden_size", "word_embed_proj_dim")
WIDTHS += ("intermediate_size", "moe_intermediate_size", "hidden_dim", "d_ff", "d_inner", "ffn_dim", "ffn_hidden_size")
WIDTHS += ("encoder_ffn_dim", "decoder_ffn_dim")
HEADS = ("num_attention_heads", "num_key_value_heads", "num_heads", "n_head", "n_heads", "num_experts_per_tok")
HEADS += ("encoder_attention_heads", "decoder_attention_heads")
LAYERS = ("num_hidden_layers", "num_layers", "num_decoder_layers", "n_layer", "n_layers")
LAYERS += ("encoder_layers", "decoder_layers")
TINY = dict.fromkeys(WIDTHS, 16) | dict.fromkeys(HEADS, 2) | dict.fromkeys(LAYERS, 1) | heads.AUDIO
TINY |= {"vocab_size": 64, "head_dim": 8, "d_head": 8, "d_kv": 8, "num_experts": 4, "num_local_experts": 4}


def tiny(head, mapping, family):
    kind = hf.CONFIG_MAPPING[family]
    settings = {name: value for name, value in TINY.items() if name in vars(kind())}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
    settings |= {"num_labels": 1 if head == "regression" else 2} | ({"is_decoder": True} if head == "causal" else {})
    torch.manual_seed(0)
    return mapping[kind](kind(**settings))


@pytest.mark.long
@pytest.mark.parametrize(("head", "mapping", "family"), CASES)
def test_a_head_gives_one_batchs_gradient_or_is_refused(head, mapping, family, tmp_path):
    try:
        error = heads.error_of_a_divided_step(tiny(head, mapping, family), head, tmp_path)
    except ValueError as refusal:
        assert "targets=" in str(refusal)
        assert head == "spans" or family in READ_THE_PADDING
    else:
        assert error < 1e-3
