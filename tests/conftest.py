import gc
import os
import signal
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def pytest_collection_finish():
    """Many tests call `gc.collect()`, which need not go through all of TensorFlow each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """Real data and format test files, which are kept beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the sample data in ../shared/data")
    return folder


@pytest.fixture(params=["shared memory", "pipes"])
def transport(request, monkeypatch):
    """Runs a test again as on macOS and Windows, which have no memfd."""
    if request.param == "pipes":
        monkeypatch.delattr(os, "memfd_create", raising=False)


@pytest.fixture
def one_worker_by_default(monkeypatch):
    """For code that leaves `workers` to the number of cores, and has too little to do to repay starting them."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell makes its background jobs ignore it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
