"""Fine-tune SmolVLM with LoRA under TRL's SFTTrainer, packed, on pictures of mixed sizes. It downloads the model.

python examples/with_images.py run
"""

import random
import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from evenbatch.integrations.transformers import attach

MODEL, COLOURS = "HuggingFaceTB/SmolVLM-256M-Instruct", ["red", "green", "blue", "yellow"]


def disc(colour, draws):
    width, height = draws.randint(60, 600), draws.randint(60, 600)
    picture = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(picture).ellipse((width // 8, height // 8, width * 7 // 8, height * 7 // 8), colour)
    return picture


def record(number):
    """No picture, one or two."""
    draws = random.Random(number)
    colours = draws.choices(COLOURS, k=(1, 0, 1, 2)[number % 4])
    return {
        "images": [disc(colour, draws) for colour in colours],
        "prompt": [{"role": "user", "content": "List the discs."}],
        "completion": [{"role": "assistant", "content": f"Discs: {', '.join(colours) or 'none'}."}],
    }


def new_trainer(folder):
    # Tiles of 128 pixels in place of 512, so that a CPU is done in minutes.
    tiles = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    processor = AutoProcessor.from_pretrained(MODEL, **tiles)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    on_gpu = torch.cuda.is_available()
    config = SFTConfig(folder, num_train_epochs=1, learning_rate=1e-3, max_length=None, use_cpu=not on_gpu, bf16=on_gpu)
    train, held_out = (Dataset.from_list(list(map(record, numbers))) for numbers in (range(24), range(100, 106)))
    lora = LoraConfig(r=8, target_modules=r".*text_model.*\.(q_proj|v_proj)")
    return SFTTrainer(model, config, None, train, held_out, processor, peft_config=lora)


if __name__ == "__main__":
    trainer = attach(new_trainer(sys.argv[1]), budget=256, layout="packed")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"held-out loss {before:.3f} before and {trainer.evaluate()['eval_loss']:.3f} after")
