"""verl's partitioner. It needs none of verl's dependencies, so verl is installed without them, and not imported."""

import runpy
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch


@cache
def functions():
    source = Path(find_spec("verl").origin).parent / "utils/seqlen_balancing.py"
    unused = dict.fromkeys(("verl", "verl.protocol", "verl.utils"), mock.MagicMock())
    with mock.patch.dict(sys.modules, unused | {"verl.utils.device": SimpleNamespace(get_device_name=lambda: "cpu")}):
        return SimpleNamespace(**runpy.run_path(str(source)))


def shares(sizes, ranks):
    """Each rank's samples, as its trainer balances them."""
    workloads = functions().calculate_workload(torch.as_tensor(sizes)).tolist()
    return np.array(functions().get_seqlen_balanced_partitions(workloads, ranks, equal_size=True))


def micro_batches(sizes, budget, **options):
    """One rank's batches, as places among its sizes."""
    mask = torch.arange(max(sizes)) < torch.as_tensor(sizes)[:, None]
    return functions().rearrange_micro_batches({"input_ids": mask, "attention_mask": mask}, budget, **options)[1]
