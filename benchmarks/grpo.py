"""The update of examples/rl_loop.py on two processes, beside the same update on verl's batches with no padding."""

import copy
import gzip
import json
import runpy
import time
from functools import partial
from pathlib import Path

import corpora
import numpy as np
import torch
import torch.distributed as dist
import transformers
import verl_peer
from clock import spread
from quick import ROUNDS, amount
from ranks import on_two_ranks

from evenbatch.tensors import concat, log_probs, padding_free

LOOP = runpy.run_path(str(Path(__file__).parents[1] / "examples/rl_loop.py"))
SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
QUESTIONS, LEAD, BUDGETS = amount(8, 2), 600, (1536, 4096)


def grpo():
    yield "batches", "budget", "the slower rank's CPU seconds", "÷ evenbatch's best", "gradient's difference"
    results = json.loads(on_two_ranks(__file__).splitlines()[-1])
    best = min((row["seconds"] for row in results if row["name"] == "evenbatch"), key=np.median)
    for row in results:
        ratios = np.divide(row["seconds"], best)
        yield row["name"], f"{row['budget']:,}", spread(row["seconds"]), spread(ratios), f"{row['difference']:.0e}"


def _rounds_of_rollouts():
    """Each question comes after 600 tokens of its own, so that no two prompts share a beginning."""
    encode = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").encode
    with gzip.open(corpora.folder().parent / "text/gsm8k-solutions.jsonl.gz") as lines:
        records = list(map(json.loads, lines))
    examples = [encode(f"{record['question']}\n{record['ground_truth']}\n") for record in records[100:]]
    leads = np.concatenate(examples)[: ROUNDS * QUESTIONS * LEAD].reshape(-1, LEAD).tolist()
    numbers, rollouts = {}, []

    def renumbered(ids):
        return [numbers.setdefault(token, len(numbers)) for token in ids]

    for lead, record in zip(leads, records, strict=False):
        answers = [renumbered(encode(record[solver]["solution"])) for solver in SOLVERS]
        rewards = [record[solver]["is_correct"] for solver in SOLVERS]
        rollouts += LOOP["rollouts_of"](renumbered(lead + encode(record["question"])), answers, rewards)
    in_round = QUESTIONS * len(SOLVERS)
    return [rollouts[start : start + in_round] for start in range(0, len(rollouts), in_round)], len(numbers)


def _verl_batches(rollouts, budget):
    sizes = np.array([len(rollout["prompt"]) + len(rollout["answer"]) for rollout in rollouts])
    share = verl_peer.shares(sizes, dist.get_world_size())[dist.get_rank()]
    return [share[places] for places in verl_peer.micro_batches(sizes[share], budget, dp_group=dist.group.WORLD)]


def _flat_scores(model, samples):
    """One row with no padding, and logits only for the answers."""
    row = concat(samples, causal=True)
    labels = row.pop("labels")[0, 1:]
    places = (labels != -100).nonzero()[:, 0]
    logits = model(**row, logits_to_keep=places).logits[0]
    return [-torch.nn.functional.cross_entropy(logits, labels[places], reduction="none")]


def _measure():
    dist.init_process_group("gloo")
    rounds, vocabulary = _rounds_of_rollouts()
    torch.manual_seed(0)
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **shape))
    reference = padding_free(copy.deepcopy(model))
    policy = torch.nn.parallel.DistributedDataParallel(padding_free(model))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=0)  # so that every way starts from the same weights
    ways = {"evenbatch": (LOOP["planned"], log_probs), "verl": (_verl_batches, _flat_scores)}
    results = [{"name": name, "budget": budget, "seconds": [], "difference": 0} for name in ways for budget in BUDGETS]
    update = partial(LOOP["update"], policy, reference, optimizer)
    for batches_of, score in ways.values():  # to load the kernels
        update(rounds[0][:8], batches_of(rounds[0][:8], BUDGETS[1]), score)
    for rollouts in rounds:
        gradients = []
        for row in results:
            batches_of, score = ways[row["name"]]
            start = time.process_time()
            update(rollouts, batches_of(rollouts, row["budget"]), score)
            seconds = torch.tensor(time.process_time() - start)
            dist.all_reduce(seconds, dist.ReduceOp.MAX)  # DDP's ranks meet once an update, so the slower sets its time
            row["seconds"].append(float(seconds))
            gradients.append(torch.cat([weight.grad.ravel() for weight in policy.parameters()]))
            difference = float((gradients[-1] - gradients[0]).norm() / gradients[0].norm())
            row["difference"] = max(row["difference"], difference)
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()
    return policy


if __name__ == "__main__":
    trained = _measure()
