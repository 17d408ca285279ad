"""Runs a function in a new interpreter, in which sets of strings have another order, as they would in another job."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from genloader.config.registry import REGISTERED


def in_new_interpreter(function: Callable[[], Any], registered: dict[str, type]) -> Any:
    """`registered` are the types that no config's imports bring, as when a script calls the command line."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "call")).write_bytes(cloudpickle.dumps((function, registered)))
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONWARNINGS": "ignore"}
        subprocess.run([sys.executable, "-m", __name__, file], env=variables, stdout=subprocess.DEVNULL, check=True)
        return pickle.loads(file.read_bytes())


if __name__ == "__main__":
    function, registered = pickle.loads(Path(sys.argv[1]).read_bytes())
    REGISTERED.update(registered)
    Path(sys.argv[1]).write_bytes(pickle.dumps(function()))
