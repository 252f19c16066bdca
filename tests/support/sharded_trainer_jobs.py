"""transformers' `Trainer` under FSDP2 and DeepSpeed, on Gloo. Accelerate would fall back to DDP on a CPU."""

import os
from functools import partial

import accelerate
import torch
import transformers
from accelerate.state import AcceleratorState, PartialState

from evenbatch.integrations.transformers import attach
from evenbatch.tensors import pad

from support import heads, preference_jobs, trainer_jobs
from support.gloo import averaging
from support.heads import Summed


def shard_on_gloo(how):
    """Return the trainer's arguments for "ddp", "fsdp2", "zero2" or "zero3"."""
    if how == "ddp":
        return {}
    PartialState(cpu=True)
    kind = accelerate.DistributedType.FSDP if how == "fsdp2" else accelerate.DistributedType.DEEPSPEED
    initialise = AcceleratorState.__init__

    def sharding(state, *arguments, **options):
        if how != "fsdp2":
            options["cpu"] = False
        initialise(state, *arguments, **options)
        if options.get("fsdp_plugin") is not None:
            state.distributed_type, state.fsdp_plugin = kind, options["fsdp_plugin"]

    AcceleratorState.__init__ = sharding
    if how == "fsdp2":
        prepare = accelerate.utils.fsdp2_prepare_model
        accelerate.accelerator.fsdp2_prepare_model = lambda *arguments: averaging(prepare(*arguments))
        return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}

    import deepspeed

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    from_trainer = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    zero = {"stage": int(how[-1]), "reduce_bucket_size": 2**14, "allgather_bucket_size": 2**14}
    config = from_trainer | {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    return {"deepspeed": config}


def whole_weights(trainer):
    def whole(weight):
        if hasattr(weight, "ds_id"):
            from deepspeed.utils import safe_get_full_fp32_param

            return safe_get_full_fp32_param(weight)
        return weight.full_tensor() if hasattr(weight, "full_tensor") else weight

    return torch.cat([whole(weight).detach().flatten() for weight in trainer.model.parameters()]).numpy()


def _is_sharded(trainer):
    weight = next(trainer.model.parameters())
    return hasattr(weight, "full_tensor") or type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"


def _made(task, folder, **changes):
    if task == "dpo":
        return attach(
            preference_jobs.trainer_of("dpo", folder, preference_jobs.pairs(24), **changes),
            64,
            layout="packed",
            fair=False,
        )
    if task == "causal":
        changes["gradient_accumulation_steps"] = 3  # which `step_budget` replaces
        trainer = trainer_jobs.trainer_of("causal", folder, **changes)
        return attach(trainer, 56, step_budget=4 * 56, layout="packed", fair=False)
    model, samples = trainer_jobs.model_of("causal"), trainer_jobs.samples("causal")
    collate = heads.collator_for("causal", model)
    changes |= {"learning_rate": 0.002, "lr_scheduler_type": "constant"}
    return attach(heads.one_step_trainer(model, samples, collate, folder, Summed, **changes), 56, fair=False)


def trained(how, task, folder):
    """Four steps of four slots, and the same resumed after two. With no `how`, on one process."""
    options = {"max_steps": 4, "gradient_accumulation_steps": 2 if how else 4, "logging_steps": 1}
    made = partial(_made, task, folder, **options, **shard_on_gloo(how) if how else {})
    unbroken = made(save_strategy="steps", save_steps=2)
    unbroken.train()
    losses, weights = [line["loss"] for line in unbroken.state.log_history[:-1]], whole_weights(unbroken)
    resumed = made()
    resumed.train(f"{folder}/checkpoint-2")
    return {"losses": losses, "weights": weights, "resumed": whole_weights(resumed), "sharded": _is_sharded(unbroken)}


def tensor_parallel(peers, layout, folder):
    """Four steps of four slots, on a model that each `peers` processes share, and then with collators that differ."""
    ranks = int(os.environ.get("WORLD_SIZE", 1)) // peers
    if peers > 1:
        accelerate.ParallelismConfig._validate_accelerator = lambda *_: None  # it asks for GPUs

    def made(collate):
        shared = transformers.DistributedConfig(tp_size=peers, fsdp_size=ranks) if peers > 1 else None
        model = transformers.LlamaForCausalLM.from_pretrained(f"{folder}/model", distributed_config=shared)
        options = {"max_steps": 4, "gradient_accumulation_steps": 4 // ranks, "logging_steps": 1, "learning_rate": 0.1}
        trainer = heads.one_step_trainer(model, trainer_jobs.samples("causal"), collate, folder, **options)
        return attach(trainer, 56, layout=layout, fair=False)

    def with_other_tokens(samples):
        batch = pad(samples)
        return batch | {"input_ids": (batch["input_ids"] + int(os.environ["RANK"])) % 64}

    trainer, refusal = made(pad), None
    trainer.train()
    if peers > 1:
        try:
            made(with_other_tokens).train()
        except ValueError as error:
            refusal = str(error)
    logs = [(line["loss"], line["samples_per_step"]) for line in trainer.state.log_history[:-1]]
    return {"logs": logs, "weights": whole_weights(trainer), "refusal": refusal}


def contrastive(folder):
    model, head = heads.built("clip")
    trainer = heads.one_step_trainer(model, heads.samples_for(head), heads.collator_for(head, model), folder)
    attach(trainer, 64).train()
