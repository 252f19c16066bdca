"""Means over a part of a batch, with the masks and divisors that users write. Each is a collator and a loss."""

from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


def padded_with(value, dtype=torch.int64):
    def collate(rows):
        return {"y": pad_sequence([torch.tensor(row, dtype=dtype) - 1 for row in rows], True, value)}

    return collate


def with_lengths(rows):
    """The targets are about half as long as the planned sizes, and 0 is both a value and the padding."""
    halves = [row[: len(row) // 2 + 1] for row in rows]
    return padded_with(0)(halves)["y"], torch.tensor([len(half) for half in halves])


def as_graph(rows):
    """As PyTorch Geometric's, this batch is no mapping."""
    return SimpleNamespace(nodes=torch.tensor([node for row in rows for node in row]))


def _squares(table, values, mask):
    return table(values.nan_to_num().long().clamp(0, 4)).square() * mask[..., None]


def _masked(mask_of, divisor_of=torch.sum):
    def loss(table, batch):
        mask = mask_of(batch["y"])
        return _squares(table, batch["y"], mask).sum() / divisor_of(mask)

    return loss


def _selected(loss_of):
    def loss(table, batch):
        labels = batch["y"][batch["y"] >= 0]
        return loss_of(table(labels), functional.one_hot(labels, 5) * 0.5 + 0.1)

    return loss


def _by_lengths(table, batch):
    values, lengths = batch
    return _squares(table, values, torch.arange(values.shape[1]) < lengths[:, None]).sum() / lengths.sum()


def _each_sample(averaged):
    def loss(table, batch):
        rows = [table(row[row >= 0]) for row in batch["y"]]
        return averaged([row.square().mean() + row.abs().mean() for row in rows])

    return loss


def _each_head(averaged, count):
    def loss(table, batch):
        scores = table(batch["y"].clamp(min=0)).transpose(1, 2)
        return averaged([functional.cross_entropy(scores * at, batch["y"], ignore_index=-1) for at in range(count)])

    return loss


def _pooled(table, batch):
    mask = batch["y"] >= 0
    return _squares(table, batch["y"], mask).sum(1) / mask.sum(1, keepdim=True)


def _in_python(losses):
    return sum(losses) / len(losses)


def _stacked(losses):
    return torch.stack(losses).mean()


def _is_real(values):
    return values >= 0


_MINUS_ONE = padded_with(-1)
MASKED = {
    "padded with -1": (_MINUS_ONE, _masked(_is_real)),
    "padded with NaN": (padded_with(torch.nan, torch.float32), _masked(lambda values: ~values.isnan())),
    "padded with a token": (padded_with(7), _masked(lambda values: values != 7)),
    "lengths": (with_lengths, _by_lengths),
    "times the features": (_MINUS_ONE, _masked(_is_real, lambda mask: 5 * mask.sum())),
    "kept from zero": (_MINUS_ONE, _masked(_is_real, lambda mask: mask.sum() + 1e-8)),
    "selected, absolute": (_MINUS_ONE, _selected(functional.l1_loss)),
    "selected, soft labels": (_MINUS_ONE, _selected(functional.cross_entropy)),
    "selected, KL": (_MINUS_ONE, _selected(lambda *pair: functional.kl_div(*pair, reduction="batchmean"))),
    "selected, two terms": (
        _MINUS_ONE,
        _selected(lambda *pair: functional.l1_loss(*pair) + functional.mse_loss(*pair)),
    ),
    "nodes": (as_graph, lambda table, batch: table(batch.nodes).square().mean()),
    "features": (_MINUS_ONE, lambda table, batch: _pooled(table, batch).repeat(1, 20).mean()),
    "two views": (_MINUS_ONE, lambda table, batch: _pooled(table, batch)[:, :2].flatten().mean()),
    "samples in Python": (_MINUS_ONE, _each_sample(_in_python)),
    "samples stacked": (_MINUS_ONE, _each_sample(_stacked)),
    "two heads in Python": (_MINUS_ONE, _each_head(_in_python, 2)),
    "three heads stacked": (_MINUS_ONE, _each_head(_stacked, 3)),
}
