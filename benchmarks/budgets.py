"""How near `budget="auto"` comes to the memory that it is given, on a CPU. Each function yields a heading, then rows.

An epoch runs under PyTorch's profiler, which records each allocation.
"""

import gc
import gzip
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import corpora
import numpy as np
import torch
import transformers
from quick import amount
from torch.optim.optimizer import register_optimizer_step_post_hook

from evenbatch.integrations.transformers import attach
from evenbatch.tasks import lm, speech
from evenbatch.training import Settings, fit
from evenbatch.training.budget import _find

TOKENIZER, CONTEXT, TIMED_STEPS, PAIRS = "distilbert/distilgpt2", 512, 3, amount(80, 24)


def budgets():
    yield "one epoch", "memory, MiB", "budget", "steps", "peak ÷ memory", "time to find it, in steps"
    transformers.logging.set_verbosity_error()
    for name, (train, mebibytes) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            epoch, timing = _Watch(), _Watch(profiles=False)
            for watch, steps in ((epoch, None), (timing, 1 + TIMED_STEPS)):
                with watch:
                    train(Path(folder), mebibytes << 20, steps)
        step_seconds = np.median(np.diff(timing.step_ends))
        share, cost = epoch.peak / (mebibytes << 20), timing.seconds_to_find / step_seconds
        yield name, mebibytes, f"{epoch.budget:,g}", len(epoch.step_ends), f"{share:.1%}", f"{cost:.1f}"


class _Watch(ExitStack):
    """Times the search, and from its end follows the bytes of all tensors."""

    def __init__(self, profiles=True):
        super().__init__()
        self._profiles, self._profile, self.step_ends, self.seconds_to_find = profiles, None, [], 0

    def __enter__(self):
        find = _find.find_budget

        def timed_find(*arguments, **options):
            start = time.process_time()
            self.budget = find(*arguments, **options)
            self.seconds_to_find += time.process_time() - start
            if self._profiles:
                self._at_start = _tensor_bytes()
                self._profile = self.enter_context(torch.autograd.profiler.profile(profile_memory=True))
            return self.budget

        for name, module in list(sys.modules.items()):
            if name.startswith("evenbatch") and vars(module).get("find_budget") is find:
                self.enter_context(mock.patch.object(module, "find_budget", timed_find))
        self.enter_context(register_optimizer_step_post_hook(lambda *_: self.step_ends.append(time.process_time())))
        self.enter_context(
            mock.patch.object(_find, "optimizer_memory", partial(self._uncounted, _find.optimizer_memory))
        )
        return self

    def _uncounted(self, measure, *arguments):
        """The optimiser's trial updates are no steps."""
        result = measure(*arguments)
        self.step_ends.clear()
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        if self._profile is not None and error[0] is None:
            self.peak, self._profile = self._at_start + peak_bytes(self._profile), None


def peak_bytes(profile):
    """The most that was allocated at once, since a memory profile began."""
    events = profile.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.nbytes())
    return int(np.cumsum([change for _, change in changes]).max())


def _tensor_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def _llama(vocabulary, **changes):
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=vocabulary, use_cache=False, **shape | changes)
    return transformers.LlamaForCausalLM(config)


def _language(folder, memory, steps, lora=None, recompute=False):
    (folder / "text").write_text("<|>".join(corpora.instructions()[:200]))
    lm.prepare(folder / "text", "bytes", folder / "tokens", separator="<|>")
    _llama(257).save_pretrained(folder / "model")
    model, _ = lm.load(folder / "model", lora=lora)
    task = lm.LanguageTask(folder / "tokens", model, context=CONTEXT, recompute=recompute)
    fit(task, Settings(budget="auto", memory=memory, steps=steps, device="cpu"))


def _speech(folder, memory, steps):
    utterances = speech.read_utterances(corpora.folder().parent / "speech/manifest.json")
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.Wav2Vec2Config(conv_dim=[32] * 7, num_conv_pos_embeddings=16, **shape)
    transformers.Wav2Vec2Model(config).save_pretrained(folder / "model")
    task = speech.SpeechTask(utterances, *speech.load(folder / "model", texts=[line.text for line in utterances]))
    fit(task, Settings(budget="auto", memory=memory, steps=steps, device="cpu"))


def _trl(folder, memory, steps, kind, layout):
    import datasets
    import trl

    texts = corpora.instructions()
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER).train_new_from_iterator(texts, 2048)
    options = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    options |= {"num_train_epochs": 1, "max_steps": steps or -1, "gradient_checkpointing": False, "max_length": CONTEXT}
    model, shared = _llama(len(tokenizer)), {"processing_class": tokenizer}
    if kind == "SFT":
        dataset = datasets.Dataset.from_dict({"text": texts[:200]})
        trainer = trl.SFTTrainer(model, trl.SFTConfig(folder, **options), train_dataset=dataset, **shared)
    else:
        pairs = json.loads(gzip.decompress((corpora.folder().parent / "text/preference-pairs.json.gz").read_bytes()))
        answers = {side: [" " + pair[side]["value"][:400] for pair in pairs[:PAIRS]] for side in ("chosen", "rejected")}
        prompts = [pair["conversations"][-1]["value"][:600].strip() for pair in pairs[:PAIRS]]
        dataset = datasets.Dataset.from_dict({"prompt": prompts, **answers})
        reference = _llama(len(tokenizer))
        trainer = trl.DPOTrainer(model, reference, trl.DPOConfig(folder, **options), train_dataset=dataset, **shared)
    trainer.remove_callback(transformers.PrinterCallback)
    fastest = {"fair": False} if layout == "padded" else {}  # or the step would be divided into smaller batches
    attach(trainer, "auto", memory=memory, layout=layout, **fastest).train()


CASES = {
    "`lm`": (_language, 200),
    "`lm`, LoRA and recomputation": (partial(_language, lora=8, recompute=True), 80),
    "`speech`": (_speech, 250),
    "`SFTTrainer`, packed": (partial(_trl, kind="SFT", layout="packed"), 400),
    "`SFTTrainer`, padded": (partial(_trl, kind="SFT", layout="padded"), 400),
    "`DPOTrainer`, packed with shared prompts": (partial(_trl, kind="DPO", layout="packed"), 400),
    "`DPOTrainer`, padded": (partial(_trl, kind="DPO", layout="padded"), 400),
}
