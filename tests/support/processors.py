"""Real processors around a tiny tokenizer."""

import tokenizers
import transformers as hf
from pictures import QWEN_TOKENS, TEMPLATE, qwen_processor


def _tokenizer(**special):
    """Bytes, but a run of newlines is one token, as in Gemma's. So an image's text merges with what lies around it."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ċ" * run, "Ċ") for run in (1, 2, 3)] + [("ĊĊ", "ĊĊ")]
    words = dict.fromkeys(["<pad>", "<end>", *alphabet, *map("".join, merges)])
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: token for token, word in enumerate(words)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", extra_special_tokens=special
    )


def qwen():
    return qwen_processor(_tokenizer(**QWEN_TOKENS), 256 * 28 * 28)


def gemma():
    tokenizer = _tokenizer(boi_token="<boi>", image_token="<soft>", eoi_token="<eoi>")
    images = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return hf.Gemma3Processor(images, tokenizer, TEMPLATE.replace("FILE", "<boi>"), image_seq_length=4)


def idefics():
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    template = TEMPLATE.replace("FILE", "<image>")
    return hf.Idefics3Processor(images, _tokenizer(), image_seq_len=3, chat_template=template)


def qwen_audio():
    tokenizer = _tokenizer(audio_token="<|AUDIO|>", audio_bos_token="<|audio_bos|>", audio_eos_token="<|audio_eos|>")
    template = TEMPLATE.replace("FILE", "<|audio_bos|><|AUDIO|><|audio_eos|>")
    return hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(chunk_length=3), tokenizer, chat_template=template)
