import corpora
import pytest

pytest.register_assert_rewrite("oracle")


@pytest.fixture
def real():
    """Load a real list of sizes by its name, or skip the test."""
    if corpora.folder() is None:
        pytest.skip("EVENBATCH_TEST_DATA does not name a folder of real data")
    return corpora.load


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
