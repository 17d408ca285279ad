"""Imports point one way, and heavy libraries stay where they belong."""

import ast
import collections
import functools
import graphlib
from pathlib import Path

import pytest
from support import run_script

import genloader as gl

PACKAGE = Path(__file__).resolve().parents[1] / "genloader"

# Each imports only from those before it.
HELPERS = "errors", "extras", "arguments", "user_code", "path_items", "progress_bar"  # which know nothing of loaders
LAYERS = [
    *HELPERS,
    *("spec", "snapshot", "pipeline", "stream", "runtime", "backends", "loading"),
    *("samplers", "sources", "transforms", "caching", "config", "serving", "keras", "tools", "cli", "__main__"),
]

BUILT_INS = "samplers.py", "sources/", "transforms/", "caching/"

OWNERS = {
    "tensorflow": ("keras/", "sources/adapters/dataset_elements.py"),
    "keras": "keras/",
    "joblib.externals": "backends/loky.py",
    "ray": "backends/ray.py",
    "cv2": "extras.py",  # which explains a missing libGL
}


def imported_by(path):
    """Dotted names, wherever in the file they are imported: by a statement, `require` or `import_module`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which these tests cannot follow."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("require", "importlib.import_module"):
            yield from (argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant))


@functools.cache
def imports():
    return [
        (path.relative_to(PACKAGE).as_posix(), name) for path in PACKAGE.rglob("*.py") for name in imported_by(path)
    ]


def own_imports():
    return [(file, name) for file, name in imports() if name.startswith("genloader.") and file != "__init__.py"]


def test_imports_follow_the_layers():
    def rank(name):
        return LAYERS.index(name.removesuffix(".py")) if name != "__version__" else 0

    upward = [(f, name) for f, name in own_imports() if rank(name.split(".")[1]) > rank(f.split("/")[0])]
    assert upward == [("loading/batches.py", "genloader.config.loading.load")]  # for `from_config`


def test_no_modules_import_each_other():
    modules = {
        ".".join(("genloader", *path.relative_to(PACKAGE).with_suffix("").parts)) for path in PACKAGE.rglob("*.py")
    }
    needs = collections.defaultdict(set)
    for file, name in own_imports():
        needs[f"genloader.{file[:-3].replace('/', '.')}"] |= {name, name.rpartition(".")[0]} & modules
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > 100


def test_the_order_of_the_data_knows_no_threads_clocks_or_processes():
    impure = {"threading", "time", "queue", "concurrent", "multiprocessing", "subprocess", "asyncio", "signal"}
    assert [(f, name) for f, name in imports() if f.startswith("stream/") and name.split(".")[0] in impure] == []


def test_built_ins_and_the_cache_use_only_what_users_can():
    """Besides the helpers, the snapshot and the seeding of generators, which the cache and the adapters build on."""
    private = [
        (file, name)
        for file, name in own_imports()
        if file.startswith(BUILT_INS)
        and name.split(".")[1] not in (*HELPERS, "snapshot", "samplers", "sources", "transforms", "caching")
        and name.rpartition(".")[2] not in (*gl.__all__, *gl.sources.__all__)
        and not name.startswith(("genloader.pipeline.seeding.", "genloader.loading.scans."))
    ]
    assert private == []


def test_built_ins_and_the_cache_use_no_private_attribute_of_the_core():
    def attributes(path):
        """But for those that the file's own classes have."""
        nodes = [n for n in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(n, ast.Attribute)]
        return {node.attr for node in nodes} - {node.attr for node in nodes if ast.unparse(node.value) == "self"}

    core = gl.Field((), "int64"), gl.Slot, gl.Rng(), gl.Source, gl.SourceWrapper, gl.Transform, gl.Sampler, gl.Map(abs)
    private = {name for one in core for name in dir(one) if name.startswith("_") and not name.endswith("__")}
    paths = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).as_posix().startswith(BUILT_INS)]
    assert "_move_to" in private
    assert [(path.name, name) for path in paths for name in attributes(path) & private] == []


@pytest.mark.parametrize(("library", "owner"), OWNERS.items())
def test_a_heavy_library_is_imported_in_one_place(library, owner):
    files = {file for file, name in imports() if f"{name}.".startswith(f"{library}.")}
    assert files
    assert {file for file in files if not file.startswith(owner)} == set()


def test_neither_the_package_nor_a_worker_loads_tensorflow_or_opencv(tmp_path):
    code = """
        import os, sys
        import genloader as gl
        from genloader import *

        def heavy(_=None):
            return " ".join([str(os.getpid()), *sorted({"tensorflow", "keras", "cv2", "ray"} & sys.modules.keys())])

        source = sources.Arrays([[1.0]]).pipe(transforms.Normalize(), Map(heavy, Field((), "string")))
        (in_worker,) = gl.Batches(source, None, workers=1)
        print(in_worker.decode(), heavy(), sep="\\n")
    """
    (worker, *in_worker), (parent, *in_parent) = map(str.split, run_script(tmp_path, code)[0].splitlines())
    assert worker != parent
    assert in_worker == in_parent == []
