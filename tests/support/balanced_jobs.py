"""Jobs for real processes, which compare a balanced model with the same model unwrapped."""

import copy
import warnings
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import product
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_leaves
from torch.utils.checkpoint import checkpoint

from evenbatch.compat.mindspeed import EncoderBalanceComm
from evenbatch.distributed import Balanced
from evenbatch.integrations.transformers import balance_vision
from evenbatch.training import _replicas


def join():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    torch.manual_seed(0)
    return dist.get_rank(), dist.get_world_size()


class Pair(NamedTuple):
    layers: tuple
    best: torch.Tensor


class Encoder(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.first, self.second, self.checkpointed, self.seen = nn.Linear(3, 5), nn.Linear(5, 2), checkpointed, []

    def both(self, rows, scale):
        hidden = self.first(rows).tanh()
        return hidden, scale * (
            checkpoint(self.second, hidden, use_reentrant=False) if self.checkpointed else self.second(hidden)
        )

    def forward(self, items, scale=1.0):
        self.seen.append(len(items))
        if torch.is_tensor(items):
            layers = self.both(items, scale)
            return {"pair": Pair(layers, layers[1].argmax(-1)), "nothing": None}
        outputs = [self.both(rows * weights[:, None], scale)[1][::2] for rows, weights in items]
        none = self.both(self.first.weight.new_zeros(0, 3), scale)[1]
        return [{"rows": rows, "count": len(rows)} for rows in outputs], torch.cat(
            [none, *(rows[:1] for rows in outputs)]
        )


class Model(nn.Module):
    def __init__(self, encoder, outer_checkpoint):
        super().__init__()
        self.encoder, self.head, self.outer_checkpoint = encoder, nn.Linear(1, 1), outer_checkpoint

    def forward(self, items):
        output = (
            checkpoint(self.encoder, items, scale=2.0, use_reentrant=False)
            if self.outer_checkpoint
            else self.encoder(items, scale=2.0)
        )
        floats = [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.is_floating_point()]
        weighted = sum((leaf.flatten() * torch.arange(leaf.numel()).sin()).sum() for leaf in floats)
        return output, self.head(weighted.float().view(1)).sum()


def compare(counts, listed=False, frozen=False, dtype=torch.float32, checkpointed=None, subgroup=None):
    """Two steps, each with the same outputs, input gradients and parameter gradients. Returns the items encoded."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    plain = Model(Encoder(checkpointed == "inner").to(dtype).requires_grad_(not frozen), checkpointed == "outer")
    wrapped = copy.deepcopy(plain)
    wrapped.encoder = Balanced(wrapped.encoder, group=subgroup)
    results = []
    for model in (DistributedDataParallel(each, bucket_cap_mb=1e-5) for each in (plain, wrapped)):
        torch.manual_seed(rank)
        for _ in range(2):
            shapes = (
                [(1 + (number * 7 + rank) % 9, 3) for number in range(counts[rank])]
                if listed
                else [(counts[rank], 4, 3)]
            )
            inputs = [torch.randn(shape, dtype=dtype, requires_grad=rank > 0 or not frozen) for shape in shapes]
            output, loss = model([(rows, torch.arange(len(rows))) for rows in inputs] if listed else inputs[0])
            loss.backward()
            gradients = [held.grad for held in [*inputs, *model.parameters()]]
            results.append(
                (*tree_flatten(output), [gradient if gradient is None else gradient.clone() for gradient in gradients])
            )
    for expected, found in zip(results[:2], results[2:], strict=True):
        assert found[1] == expected[1]
        tolerance = 0.1 if dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(found[::2], expected[::2], atol=tolerance, rtol=tolerance)
    return wrapped.encoder.seen[-1]


def all_cases():
    rank, ranks = join()
    pairs = [dist.new_group(list(range(ranks))[:2]), dist.new_group(list(range(ranks))[2:] or [0])]
    uneven = [10, 0, 1, 1][:ranks]
    seen = {
        "rows": compare(uneven),
        "even": compare([3] * ranks),
        "one item": compare([0, 1, 0, 0][:ranks]),
        "no items": compare([0] * ranks),
        "many": compare([300, 0, 0, 0][:ranks]),
        "list": compare(uneven, listed=True),
        "subgroup": compare([6, 0, 0, 4][:ranks], subgroup=pairs[rank // 2]),
    }
    for options in ({"frozen": True}, {"dtype": torch.bfloat16}, {"checkpointed": "inner"}, {"checkpointed": "outer"}):
        compare(uneven, **options)
        compare([1, 7, 0, 2][:ranks], listed=True, **options)
    compare([0] * ranks, listed=True)
    return seen


class Branching(nn.Module):
    """`before` and `after` are used by one rank only. DDP's first bucket holds the last parameters."""

    def __init__(self, balanced, frozen):
        super().__init__()
        self.stem, encoder = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(not frozen)
        self.encoder = Balanced(encoder) if balanced else encoder
        self.head, self.after, self.never, self.before = (nn.Linear(3, 1) for _ in range(4))

    def forward(self, rows, branches):
        early = self.before(torch.ones(3)).sum() if branches == "before" else 0
        encoded = self.encoder(self.stem(rows)).sum(0)
        return early + self.head(encoded).sum() + (self.after(encoded).sum() if branches == "after" else 0)


def order_of_calls():
    """For each case, this rank's calls in the backward passes. The gradients are checked against plain DDP's."""
    rank, _ = join()
    calls, orders, send = [], {}, dist.batch_isend_irecv
    dist.batch_isend_irecv = lambda operations: calls.append("send") or send(operations)

    def reduce(_, bucket):
        calls.append(f"bucket {bucket.index()}")
        return allreduce_hook(None, bucket)

    for loop, branch, user, frozen in product(("ddp", "fit"), ("before", "after"), (0, 1), (False, True)):
        gradients = []
        for balanced in (False, True):
            torch.manual_seed(0)
            model, order = Branching(balanced, frozen), []
            rows = torch.randn([6, 0][rank], 3), branch if rank == user else None
            model.register_forward_hook(lambda *_: calls.clear())
            if loop == "ddp":
                ddp = SmallBuckets(model, find_unused_parameters=True)
            else:
                with mock.patch.object(_replicas, "DistributedDataParallel", SmallBuckets):
                    replica = _replicas.Replica(model, lambda rows, model=model: (model(*rows), 1))
            (ddp if loop == "ddp" else replica._ddp).register_comm_hook(None, reduce)
            for _ in range(3):
                model.zero_grad()
                if loop == "ddp":
                    ddp(*rows).backward()
                else:
                    replica.backward(rows, 1, True)
                order.append(list(calls))
            used = replica.used if loop == "fit" else []
            gradients.append(([weight.grad for weight in model.parameters()], used))
        torch.testing.assert_close(*gradients)
        orders[loop, branch, user, frozen] = order
    return orders


SmallBuckets = partial(DistributedDataParallel, bucket_cap_mb=1e-5)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.used, self.unused = function, nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))

    def forward(self, items, **keywords):
        return self.function(self, items, **keywords)


def oddities():
    rank, _ = join()
    rows = torch.ones([6, 0, 1][rank], 2)

    def outcome(function, items, cost=None, **keywords):
        try:
            with warnings.catch_warnings(action="error"):
                return Balanced(Function(function), cost)(items, **keywords)
        except Exception as error:
            return repr(error)

    def same(_, items, **keywords):
        return items

    found = {
        "dtype": outcome(same, rows.double() if rank else rows),
        "width": outcome(same, torch.ones(1, 2 + rank)),
        "no tensor": outcome(same, "text" if rank == 1 else rows),
        "cost": outcome(same, rows, cost=lambda _: 1 / (rank - 2)),
        "flat": outcome(lambda _, items: items.flatten(), rows),
        "fails": outcome(lambda _, items: items / (1 / (rank - 1)), rows),
        "mask": outcome(same, rows, mask=torch.ones(len(rows))),
    }

    # The rank with no items gets an empty list, and so never calls backward.
    encoder = Function(lambda self, items: [(item * self.used, item * self.unused) for item in items])
    outputs = Balanced(encoder, cost=lambda item: item[0].item())(list(rows))
    if outputs:
        sum(used.sum() for used, _ in outputs).backward()
    return found | {"list": (len(outputs), encoder.used.grad and encoder.used.grad.item(), encoder.unused.grad)}


@dataclass
class Features:
    rows: torch.Tensor
    more: dict


class Layers(list):
    pass


def own_containers():
    rank, _ = join()

    def encode(_, rows):
        return Features(2 * rows, transformers.BatchFeature({"layers": Layers([3 * rows])}))

    output = Balanced(Function(encode))(torch.arange([6.0, 0.0][rank])[:, None])
    layers = output.more["layers"]
    return [type(output), type(output.more), type(layers)], output.rows.flatten().tolist(), layers[0].flatten().tolist()


def mindspeed(counts):
    rank, _ = join()
    rows = (1000.0 * rank + torch.arange(counts[rank]))[:, None].repeat(1, 2).requires_grad_()
    even, transfer = EncoderBalanceComm.apply(rows, None)
    padded = torch.cat([3 * even[:, :1], torch.ones(2, 1)])
    back = EncoderBalanceComm.apply(padded, None, transfer)
    (back * rows.detach()[:, :1]).sum().backward()
    assert torch.equal(back, 3 * rows[:, :1])
    assert torch.equal(rows.grad, rows.detach() * torch.tensor([3, 0]))
    assert torch.equal(EncoderBalanceComm.apply(even, None, transfer, True), rows)
    skipped, same = EncoderBalanceComm.apply(rows, None, None, False, True)
    assert torch.equal(skipped, rows) and (same[0] == transfer[0]).all()
    return len(even)


class Evened(nn.Module):
    def forward(self, rows):
        even, transfer = EncoderBalanceComm.apply(rows, None)
        return EncoderBalanceComm.apply(2 * even, None, transfer)


def mindspeed_order():
    rank, _ = join()
    calls, model, send = [], Branching(False, False), dist.all_to_all
    model.encoder, dist.all_to_all = Evened(), lambda *parts, **group: calls.append("send") or send(*parts, **group)
    ddp = SmallBuckets(model, find_unused_parameters=True)
    ddp.register_comm_hook(None, lambda _, bucket: calls.append("bucket") or allreduce_hook(None, bucket))
    ddp(torch.ones([6, 0][rank], 3), ["before", None][rank]).backward()
    return calls[2:5]


TEXT = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def llava(images):
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=3, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**TEXT), image_token_index=9
    )
    model = transformers.LlavaForConditionalGeneration(config)
    pixels = {"pixel_values": torch.randn(images, 3, 8, 8)} if images else {}
    return (
        model,
        {"input_ids": torch.tensor([[3, 4, *[9] * 4 * images, 5, 6 + images]]), **pixels},
        model.model.vision_tower,
    )


def qwen(images):
    vision = {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 2,
        "window_size": 8,
        "fullatt_block_indexes": [1],
    }
    text = TEXT | {"num_key_value_heads": 1, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    config = transformers.Qwen2_5_VLConfig(vision_config=vision, text_config=text, image_token_id=9, video_token_id=8)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    grids = torch.tensor([[1, 2 + 2 * (number % 3), 4] for number in range(images)], dtype=torch.int64).view(-1, 3)
    ids = torch.tensor(
        [[3, *(token for grid in grids for token in [*[9] * int(grid.prod() // 4), 4]), *[8] * (images == 1), 5, 6]]
    )
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 9).int() + 2 * (ids == 8).int()}
    if images:
        inputs |= {"pixel_values": torch.randn(int(grids.prod(-1).sum()), 24), "image_grid_thw": grids}
    if images == 1:
        inputs |= {"pixel_values_videos": torch.randn(4, 24), "video_grid_thw": torch.tensor([[1, 2, 2]])}
    return model, inputs, model.model.visual


def vision(family, counts):
    """Returns the rows of pixels that the tower saw, unwrapped and balanced, and then each's loss and gradients."""
    rank, _ = join()
    results, seen = [], []
    for balance in (False, True):
        torch.manual_seed(0)
        model, inputs, tower = family(counts[rank])
        inputs |= {name: inputs[name].roll(rank) for name in inputs if "pixel" in name}  # the seed gave all the same
        seen.append(rows := [])
        tower.register_forward_pre_hook(lambda _, arguments, rows=rows: rows.append(len(arguments[0])))
        keys = list(model.state_dict())
        parallel = DistributedDataParallel(
            balance_vision(model) if balance else model, find_unused_parameters=True, bucket_cap_mb=1e-4
        )
        for _ in range(2):
            (loss := parallel(**inputs, labels=inputs["input_ids"]).loss).backward()
        results.append({"loss": loss.detach()} | {name: weight.grad for name, weight in model.named_parameters()})
        assert list(model.state_dict()) == keys
    seen = [sum(rows) // 2 for rows in seen]
    if rank == 0:
        model.eval().generate(**inputs, max_new_tokens=2)
    return seen, *results
