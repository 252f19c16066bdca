"""The questions, the tokenizer and the model that the DPO and GRPO examples share: sums, and a tiny Llama."""

import tokenizers
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

SYSTEM = "add the numbers and answer with one digit :"
questions = [f"{SYSTEM} {' + '.join(str((n * term) % 3) for term in range(2 + n % 3))} =" for n in range(64)]
sums = [sum(int(word) for word in question.split() if word.isdigit()) for question in questions]
settings = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "save_strategy": "no", "logging_steps": 4}

words = ["<pad>", "<end>", *SYSTEM.split(), *"0123456789+="]
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def new_model():
    set_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(words), pad_token_id=0, eos_token_id=1, **shape))


def report(trainer, metric):
    values = [line[metric] for line in trainer.state.log_history if metric in line]
    print(f"{metric} at first {values[0]:.3f}\n{metric} at last {values[-1]:.3f}")
