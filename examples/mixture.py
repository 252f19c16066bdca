"""Blend two datasets by tokens, stop half-way, and go on with four ranks and other weights.

python examples/mixture.py
"""

import json

from torch.utils.data import ConcatDataset, DataLoader

import evenbatch as eb

web = [[1] * (5 + number % 60) for number in range(20_000)]
code = [[2] * (100 + number % 400) for number in range(1000)]
sizes = {"web": [len(ids) for ids in web], "code": [len(ids) for ids in code]}


def run(weights, steps, ranks, saved=None):
    sampler = eb.MixtureSampler(sizes, 2048, layout="packed", weights=weights, steps=steps, rank=0, ranks=ranks)
    if saved:
        sampler.load_state_dict(json.loads(saved))
    for step in sampler.steps(DataLoader(ConcatDataset([web, code]), batch_sampler=sampler, collate_fn=list)):
        assert sum(map(len, step.batches[0])) <= 2048  # train here, and weigh the loss with step.loss_scale
    for name, served in sampler.served().items():
        print(f"step {steps}: {name} has {served.share:.1%} of the tokens, after {served.passes:.2f} passes")
    return json.dumps(sampler.state_dict())


saved = run({"web": 7, "code": 3}, steps=200, ranks=2)
run({"web": 5, "code": 5}, steps=300, ranks=4, saved=saved)
