"""GRPO in a loop of your own. Each round's rollouts make one update, which computes each prompt once.

torchrun --nproc-per-node 2 examples/rl_loop.py
"""

from contextlib import nullcontext

import torch
import torch.distributed as dist

import evenbatch as eb
from evenbatch.distributed import loss_scale
from evenbatch.tensors import log_probs

ANSWERS, KL_WEIGHT = 4, 0.02


def rollouts_of(prompt, answers, rewards):
    """An answer's advantage is how much better it did than the others to its prompt."""
    rewards = torch.tensor(rewards, dtype=torch.float32)
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).tolist()
    return [
        {"prompt": tuple(prompt), "answer": answer, "advantage": advantage}
        for answer, advantage in zip(answers, advantages, strict=True)
    ]


def planned(rollouts, budget):
    """This rank's batches, as indices. Every rank has all the rollouts, and computes the same plan."""
    step = eb.plan_step(
        [len(rollout["prompt"]) + len(rollout["answer"]) for rollout in rollouts],
        budget,
        layout="packed",
        ranks=dist.get_world_size(),
        prompts=[rollout["prompt"] for rollout in rollouts],
        prompt_sizes=[len(rollout["prompt"]) for rollout in rollouts],
    )
    return list(step.batches(dist.get_rank()))


def sample_of(rollout):
    prompt, answer = list(rollout["prompt"]), rollout["answer"]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def update(policy, reference, optimizer, rollouts, batches, score=log_probs):
    """Take one step on the mean loss over all the answers' tokens."""
    optimizer.zero_grad()
    scale = loss_scale(sum(len(rollouts[index]["answer"]) for batch in batches for index in batch))
    for turn, batch in enumerate(batches, 1):
        samples = [sample_of(rollouts[index]) for index in batch]
        advantages = [rollouts[index]["advantage"] for index in batch for _ in rollouts[index]["answer"]]
        with torch.no_grad():
            reference_scores = torch.cat(score(reference, samples))
        with policy.no_sync() if turn < len(batches) else nullcontext():
            scores = torch.cat(score(policy, samples))
            gap = reference_scores - scores
            losses = KL_WEIGHT * (gap.exp() - gap - 1) - scores.new_tensor(advantages) * scores
            (losses.sum() * scale).backward()
    optimizer.step()


def main():
    from arithmetic import new_model, questions, tokenizer

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    policy, reference = torch.nn.parallel.DistributedDataParallel(new_model()), new_model()
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-2)
    torch.manual_seed(rank)
    for start in range(0, len(questions), 8):
        generated, rewarded = [], []
        for question in questions[start : start + 8][rank::ranks]:
            prompt = tokenizer(question)["input_ids"]
            rows = policy.module.generate(torch.tensor([prompt] * ANSWERS), do_sample=True, max_new_tokens=3).tolist()
            answers = [row[len(prompt) :] for row in rows]
            answers = [answer[: answer.index(1) + 1] if 1 in answer else answer for answer in answers]  # 1 is <end>
            rewards = [tokenizer.decode(answer[0]).isdigit() for answer in answers]
            generated += rollouts_of(prompt, answers, rewards)
            rewarded += rewards

        gathered = [None] * ranks
        dist.all_gather_object(gathered, generated)
        rollouts = [rollout for of_rank in gathered for rollout in of_rank]
        update(policy, reference, optimizer, rollouts, planned(rollouts, budget=64))
        if rank == 0:
            print(f"reward {sum(rewarded) / len(rewarded):.3f}", flush=True)
    dist.destroy_process_group()
    return policy


if __name__ == "__main__":
    trained = main()
