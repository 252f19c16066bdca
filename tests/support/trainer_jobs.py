"""Training under transformers' `Trainer` and its subclasses. A sample's second token gives its number."""

from functools import partial

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl

from evenbatch.distributed._collectives import gathered
from evenbatch.integrations.transformers import attach

COUNT, LR = 41, 0.05
SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def tokenizer(**options):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(64)}, "2"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="0", eos_token="1", **options)


def samples(kind, count=COUNT):
    rng, made = np.random.default_rng(0), []
    for number in range(count):
        ids = [2, 3 + number, *rng.integers(3, 64, rng.integers(2, 24)).tolist()]
        prompt = len(ids) if number == 5 and kind != "sft" else len(ids) // 2  # TRL drops one with no targets
        labels = {"classifier": number % 2, "t5": ids[prompt - 1 :], "tagger": [token % 2 for token in ids]}
        made.append({"input_ids": ids, "labels": labels.get(kind, [-100] * prompt + ids[prompt:])})
    return made


def model_of(kind):
    torch.manual_seed(0)
    bert = transformers.BertConfig(**SMALL, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    if kind in ("classifier", "tagger"):
        head = (
            transformers.BertForTokenClassification if kind == "tagger" else transformers.BertForSequenceClassification
        )
        return head(bert)
    if kind == "t5":
        config = transformers.T5Config(
            vocab_size=64,
            d_model=16,
            d_kv=8,
            d_ff=16,
            num_layers=1,
            num_heads=2,
            dropout_rate=0,
            decoder_start_token_id=0,
        )
        return transformers.T5ForConditionalGeneration(config)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora) if kind == "sft" else model


def trainer_of(kind, folder, dataset=None, **changes):
    options = {
        **{"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "logging_steps": 1},
        **{"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0},
        **{"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_strategy": "no", **changes},
    }
    model, rows = model_of(kind), samples(kind) if dataset is None else dataset
    if kind == "sft":
        config, table = trl.SFTConfig(folder, **options), datasets.Dataset.from_list(rows)
        return trl.SFTTrainer(model, config, train_dataset=table, processing_class=tokenizer())
    if kind == "t5":
        arguments, collator = (
            transformers.Seq2SeqTrainingArguments(folder, **options),
            transformers.DataCollatorForSeq2Seq(tokenizer()),
        )
        return transformers.Seq2SeqTrainer(model, arguments, collator, rows)
    collator = {
        "classifier": transformers.DataCollatorWithPadding(tokenizer()),
        "tagger": transformers.DataCollatorForTokenClassification(tokenizer()),
        "flat": transformers.DataCollatorWithFlattening(),
    }.get(kind, transformers.DataCollatorForSeq2Seq(tokenizer(padding_side="left"), pad_to_multiple_of=4))
    return transformers.Trainer(model, transformers.TrainingArguments(folder, **options), collator, rows)


def steps_of(trainer, checkpoint=None):
    """Train. Return each step's samples over all ranks, as the model met them."""
    seen = {}

    def record(_module, inputs):
        ids = inputs[0].flatten()
        if torch.is_grad_enabled():
            seen.setdefault(trainer.state.global_step, []).extend((ids[1:][ids[:-1] == 2] - 3).tolist())

    model = trainer.model
    with getattr(model, "encoder", model).get_input_embeddings().register_forward_pre_hook(record):
        trainer.train(checkpoint)
    shares = gathered(seen)
    return [sorted(number for share in shares for number in share[step]) for step in sorted(seen)]


def replayed(kind, model, steps):
    """Plain SGD, a sample at a time, on each step's sum over the steps' mean count. Return each step's mean loss."""
    rows, losses, counts = samples(kind), [], []
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for step in steps:
        total = count = 0
        for row in (rows[number] for number in step):
            labels = torch.tensor([row["labels"]])
            if targets := int((labels != -100).sum()):
                total, count = (
                    total + model(input_ids=torch.tensor([row["input_ids"]]), labels=labels).loss * targets,
                    count + targets,
                )
        counts.append(count)
        (total / np.mean(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item() / count)
    return losses


def two_epochs_and_resumes(kind, layout, folder):
    made = partial(trainer_of, kind, folder)
    trainer = made(save_strategy="steps", save_steps=1)
    oracle = model_of(kind)
    assert attach(trainer, budget=56, layout=layout) is trainer
    steps = steps_of(trainer)
    losses = replayed(kind, oracle, steps)
    torch.testing.assert_close(trainer.model.state_dict(), oracle.state_dict(), atol=2e-5, rtol=1e-4)
    np.testing.assert_allclose([line["loss"] for line in trainer.state.log_history[:-1]], losses, atol=1e-3)

    found = {"steps": steps, "announced": trainer.state.max_steps}
    for name, step, budget in (("same", 1, 56), ("end", len(steps) // 2, 56), ("smaller", 2, 32), ("larger", 1, 150)):
        torch.distributed.barrier()
        resumed = attach(made(), budget=budget, layout=layout)
        found[name] = steps_of(resumed, f"{folder}/checkpoint-{step}")
        assert resumed.state.max_steps == resumed.state.global_step == step + len(found[name])
        if budget == 56:
            torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())
    return found


def fewer_samples_than_slots(folder):
    trainer = trainer_of("causal", folder, samples("causal", 3))
    steps_of(attach(trainer, budget=56))
    replayed("causal", oracle := model_of("causal"), [[0, 1, 2]] * 2)
    torch.testing.assert_close(trainer.model.state_dict(), oracle.state_dict(), atol=2e-5, rtol=1e-4)
    return trainer.state.global_step


def other_seeds(folder):
    trainer = trainer_of("causal", folder)
    attach(trainer, budget=56, seed=trainer.args.process_index)
