"""Runs a command where Ray cannot reach outward, as it does by default even with its statistics turned off."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# New network and process namespaces: only loopback is up, and nothing outlives the command.
PREFIX = ["unshare", "-rnpf", "--mount-proc", "--kill-child", "sh", "-c", 'ip link set lo up && "$@"', "-"]


def is_possible():
    try:
        return subprocess.run([*PREFIX, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def environment(home):
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")  # or Ray asks cloud metadata addresses
    return {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it looks up a route
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "GENLOADER_ISOLATED": "1",
    }


def run(*command, **arguments):
    with tempfile.TemporaryDirectory() as home:  # a short path, as Ray puts sockets there
        return subprocess.run([*PREFIX, *command], env=environment(home), **arguments)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]).returncode)
