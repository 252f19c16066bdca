import os

import corpora
import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("support")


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


@pytest.fixture(scope="session")
def device():
    """The GPU, where there is one. It is also what `device="auto"` picks, in the tests that train or run a task."""
    from evenbatch.training._internal import device_named

    return device_named("auto")
