"""Pictures that are drawn on the spot, and Qwen3-VL's processor for them."""

import numpy as np
import transformers
from PIL import Image

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}FILE{% endif %}{% endfor %}\n{% endfor %}"
)
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}


class _ForImagesOnly(transformers.Qwen3VLProcessor):
    """A video processor would need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return type(argument)


def qwen_processor(tokenizer, most_pixels):
    """`tokenizer` has `QWEN_TOKENS`."""
    images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56 * 56, "longest_edge": most_pixels})
    template = TEMPLATE.replace("FILE", "<|vision_start|><|image_pad|><|vision_end|>")
    return _ForImagesOnly(images, tokenizer, None, chat_template=template)


def picture(height, width, seed=0):
    """Smooth, with some grain, so that it compresses as a photograph does."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 240, (6, 8, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    return Image.fromarray(np.minimum(coarse, 240) + rng.integers(0, 16, (height, width, 1), np.uint8))
