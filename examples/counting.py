"""The data and the model that the `with_*.py` examples share: runs of numbers, of uneven length, and a tiny GPT-2."""

from transformers import GPT2Config, GPT2LMHeadModel, set_seed

texts = [list(" ".join(map(str, range(n % 7, n % 31 + 8))).encode()) for n in range(200)]
dataset = [{"input_ids": ids, "labels": ids} for ids in texts]
sizes = [len(ids) for ids in texts]


def new_model():
    set_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
