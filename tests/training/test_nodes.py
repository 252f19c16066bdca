import pytest
import torch

from evenbatch.training import Settings, fit

from support import node_jobs
from support.launch import _free_port, finish, start
from support.training_jobs import Toy, weights


def test_two_nodes_train_and_resume_in_a_shared_folder_and_refuse_an_unshared_one_before_training(tmp_path):
    port, alone = _free_port(), Toy()
    reports = finish(*(start(node_jobs.node, number, port, tmp_path) for number in range(2)))
    settings = Settings(budget=64, accumulate=2, steps=5, device="cpu")
    fit(alone, settings, optimizer=torch.optim.Adam(alone.model.parameters()))
    expected = pytest.approx(weights(alone).tolist(), abs=1e-6)
    for report in reports:
        assert report["resumed"] == {"weights": expected, "batches": 3}
        assert report["no folder"] == {"weights": expected, "batches": 5}
        assert report["unshared"]["batches"] == 0
        assert "Rank 1 does not see the folder run" in report["unshared"]["refusal"]
    assert [entry.name for entry in tmp_path.glob("node-*/run/*") if entry.name != ".lock"] == []
