"""Jobs on the groups of a device mesh, for four real processes to run."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import evenbatch as eb
from evenbatch.distributed import Balanced, _collectives, loss_scale

_BACKENDS = ("cpu:gloo,cuda:gloo", "cpu:mpi,cuda:mpi", "cuda:nccl", "cpu:gloo,cuda:nccl", "xpu:xccl", "npu:hccl")


class _Doubling(torch.nn.Module):
    def forward(self, rows):
        return 2 * rows


def _refusal(call):
    with pytest.raises(ValueError) as refused:
        call()
    return str(refused.value)


def on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    rank, results = dist.get_rank(), {}
    results["served"] = [index for batch in eb.BatchSampler(range(1, 21), 40, group=mesh["dp"]) for index in batch]
    results["scale"] = loss_scale(rank + 1, mesh["dp"])
    results["whole mesh"] = _refusal(lambda: loss_scale(1, mesh))

    calls = mock.Mock()
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as calls.reduce,
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as calls.send,
    ):
        calls.attach_mock(calls.reduce, "all_reduce"), calls.attach_mock(calls.send, "send")
        rows = torch.arange(4.0 if rank < 2 else 0.0)[:, None]
        results["balanced"] = Balanced(_Doubling(), group=mesh["dp"])(rows).flatten().tolist()
    results["calls"] = [name for name, *_ in calls.mock_calls]

    torch.manual_seed(0)
    encoder = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.BatchNorm1d(3))
    results["training batch norm"] = _refusal(lambda: Balanced(encoder)(rows))
    encoder[1].eval()
    results["fixed batch norm"] = torch.allclose(Balanced(encoder)(rows), encoder(rows))

    with mock.patch.object(dist, "get_backend_config", side_effect=_BACKENDS):
        results["devices"] = [_collectives.device_for(None) for _ in _BACKENDS]
    with mock.patch.object(_collectives, "device_for", return_value="npu"):
        results["sum with no float64"] = _collectives.summed([2**40 + rank, 0.5])
    return results
