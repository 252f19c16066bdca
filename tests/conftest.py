import gc
import os

import corpora
import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch  # after OMP_NUM_THREADS is set

from evenbatch.training._internal import device_named

pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk through all the libraries, for half a second


@pytest.fixture
def real(data):
    """Load a real list of sizes by its name."""
    return corpora.load


@pytest.fixture(scope="session")
def data():
    """The folder of real data. Tests that download a model ask for it too, so that the others run offline."""
    if corpora.folder() is None:
        pytest.skip("EVENBATCH_TEST_DATA does not name a folder of real data")
    return corpora.folder().parent


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)


@pytest.fixture
def device():
    """The GPU, where there is one. In a test that asks for this fixture, `device="auto"` picks it too."""
    return device_named("auto")


@pytest.fixture(autouse=True)
def _no_gpu_unless_asked(request, monkeypatch):
    """The other tests compare bit for bit, or start more ranks than there may be GPUs."""
    if "device" not in request.fixturenames:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
