import logging

import pytest
import torch
from torch.utils.data import DataLoader

import evenbatch as eb
from evenbatch.integrations._loader import Loader
from evenbatch.training import _devices
from evenbatch.training._internal import joined_on

from support import group_jobs
from support.launch import on_ranks

STARTS = {
    "fit": lambda: joined_on("cpu"),
    "sampler": lambda: eb.BatchSampler([1, 2, 3], 4),
    "trainer": lambda: Loader(DataLoader(["a", "bb"]), [1, 2], 4, {}, "trainer", rank=0, ranks=1, accumulate=1),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_a_task_of_srun_or_mpirun_never_takes_itself_for_the_only_rank(monkeypatch, start, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(ValueError, match=r"started 4 tasks.*torchrun --nnodes"):
        start()
    monkeypatch.setenv("WORLD_SIZE", "4")  # as a batch script may export it, with no RANK
    with pytest.raises(ValueError, match="started 4 tasks"):
        start()
    monkeypatch.setenv("WORLD_SIZE", "1")
    start()


def test_a_process_that_is_told_of_others_but_not_where_they_are_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(ValueError, match=r"without MASTER_ADDR.*torchrun --nnodes"):
        joined_on("cpu")


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
@pytest.mark.parametrize("variables", [{"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_batch_script_or_a_lone_task_runs(monkeypatch, start, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert start()


def test_a_mac_is_told_that_it_trains_on_its_cpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    _devices._say_if_an_accelerator_is_idle.cache_clear()
    with caplog.at_level(logging.WARNING, "evenbatch"):
        assert joined_on("auto").type == joined_on("auto").type == "cpu"
    assert ["not mps" in message for message in caplog.messages] == [True]


@pytest.fixture(scope="module")
def on_four():
    outcomes = on_ranks(4, group_jobs.on_a_mesh)
    assert all(isinstance(outcome, dict) for outcome in outcomes), outcomes
    return {case: [outcome[case] for outcome in outcomes] for case in outcomes[0]}


def test_a_mesh_of_one_dimension_stands_for_its_group(on_four):
    first, first_peer, second, second_peer = on_four["served"]
    assert (first, second) == (first_peer, second_peer)
    assert sorted(first + second) == list(range(20))
    assert on_four["scale"] == [2 / 4, 2 / 6, 2 / 4, 2 / 6]
    assert on_four["balanced"] == [[0, 2, 4, 6], [0, 2, 4, 6], [], []]
    assert all('mesh["dp"]' in message for message in on_four["whole mesh"])


def test_all_ranks_of_a_group_make_its_first_call_on_the_device(on_four):
    assert [calls[0] for calls in on_four["calls"]] == ["all_reduce"] * 4


def test_batch_norm_is_balanced_only_with_fixed_statistics(on_four):
    assert all("batch norm, 1," in message for message in on_four["training batch norm"])
    assert on_four["fixed batch norm"] == [True] * 4


def test_each_backend_gets_tensors_on_its_own_device(on_four):
    assert on_four["devices"][0] == ["cpu", "cpu", "cuda", "cuda", "xpu", "npu"]
    assert on_four["sum with no float64"] == [[2**40 * 4 + 6, 2.0]] * 4
