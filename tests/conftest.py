import gc
import importlib
import multiprocessing
import os
import signal
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

from genloader import user_code
from genloader.backends import shared_memory

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def pytest_collection_modifyitems(items):
    for item in items:
        for mark in list(item.iter_markers("not_on_windows")):
            (reason,) = mark.args
            item.add_marker(pytest.mark.skipif(os.name == "nt", reason=reason))


def pytest_collection_finish():
    """Many tests call `gc.collect()`, which need not go through all of TensorFlow each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def indexes_in_a_temporary_folder(tmp_path_factory):
    """No test writes to the user's own cache folder."""
    with mock.patch.dict(os.environ, GENLOADER_HOME=str(tmp_path_factory.mktemp("home"))):
        yield


@pytest.fixture(autouse=True)
def no_workers_left_behind():
    """A loader that a caught error still refers to would keep its workers, and a later test take them for its own."""
    yield
    if multiprocessing.active_children():
        gc.collect()


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def shared_data():
    """Real data and format test files, which are kept beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the sample data in ../shared/data")
    return folder


@pytest.fixture(params=["shared memory", "pipes"])
def transport(request):
    """Runs a test again as where the system refuses shared memory."""
    if request.param == "pipes":
        request.getfixturevalue("only_pipes")
    return request.param


@pytest.fixture
def only_pipes(monkeypatch):
    monkeypatch.setattr(shared_memory, "_file_in_memory", mock.Mock(side_effect=OSError))  # Shared files lie on disk.
    monkeypatch.setattr(shared_memory, "new_shared_memory", mock.Mock(side_effect=OSError))


@pytest.fixture
def one_worker_by_default(monkeypatch):
    """For code that leaves `workers` to the number of cores, and has too little to do to repay starting them."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell makes its background jobs ignore it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module of the user's into the working folder, and imports it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, text, imports=True):
        path = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module(name.removesuffix(".__init__")) if imports else None

    yield write
    for name, module in list(sys.modules.items()):
        namespace = user_code.namespace_of(module)
        if str(tmp_path) in repr([namespace.get("__file__"), namespace.get("__path__")]).replace("\\\\", "\\"):
            del sys.modules[name]


@pytest.fixture(scope="session")
def input_folder(tmp_path_factory):
    from released import inputs

    inputs.write_files(folder := tmp_path_factory.mktemp("inputs"))
    return folder


@pytest.fixture
def among_inputs(input_folder):
    from released import running

    with running.quietly_in(input_folder):
        yield
