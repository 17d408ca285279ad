"""What `make test-windows` does: builds a Windows Python, and runs it under Wine with only loopback for a network.

    python tests/windows.py FOLDER                     builds it in FOLDER
    python tests/windows.py FOLDER -m pytest tests     runs it with these arguments

It needs Wine, micromamba, `unshare` and `ip`, on x86-64 Linux.
"""

import configparser
import os
import shutil
import subprocess
import sys
from pathlib import Path

import isolation

ROOT = Path(__file__).resolve().parents[1]
VERSION = "3.12"
FOR_TESTS = ["hypothesis", "jsonschema", "pandas", "psutil", "pytest", "pytest-timeout", "pytest-xdist", "scikit-learn"]
FOR_WINE = ["pydantic==2.7.1", "rpds-py==0.18.0"]  # later ones need bcryptprimitives.dll, which Wine 8 lacks
ON_WINDOWS_ONLY = ["colorama", "tzdata"]  # pip leaves them out, as it reads the markers for the system that it runs on


def build(folder):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    declared = setup["options"]["install_requires"].split() + setup["options.extras_require"]["all"].split()
    python = folder / "python"
    shutil.rmtree(folder, ignore_errors=True)
    for command in (
        ["micromamba", "create", "-qyp", python, "--platform=win-64", "-c", "conda-forge", f"python={VERSION}"],
        [
            *(sys.executable, "-m", "pip", "install", "--no-compile", "--target", python / "Lib/site-packages"),
            *("--platform=win_amd64", f"--python-version={VERSION}", "--only-binary=:all:"),
            *declared,
            *FOR_TESTS,
            *FOR_WINE,
            *ON_WINDOWS_ONLY,
        ],
    ):
        subprocess.run(command, check=True)
    # Wine 8 lacks these two, and `platform` and `shutil` do without them.
    (python / "DLLs/_wmi.pyd").unlink()
    (python / "Lib/site-packages/sitecustomize.py").write_text("import _winapi\n\ndel _winapi.CopyFile2\n")
    # Wine saves its settings as its server ends.
    return run(folder, "sh", "-c", "wineboot --init && winecfg -v win10 && wineserver --wait")


def run_python(folder, *arguments):
    """With Microsoft's own C library, as Wine's lacks functions that NumPy calls. Wine cannot set itself up with it."""
    return run(folder, "wine", folder / "python/python.exe", *arguments, overrides="ucrtbase=n")


def run(folder, *command, overrides=""):
    def on_drive(path):
        return "Z:" + str(path).replace("/", "\\")

    variables = os.environ | {
        "WINEPREFIX": str(folder / "wine"),
        "WINEPATH": ";".join(map(on_drive, (folder / "python", folder / "python/Library/bin"))),
        # No Mono or Gecko to download, and no debugger to hold up a crash.
        "WINEDLLOVERRIDES": f"mscoree,mshtml,winedbg.exe=;{overrides}",
        "WINEDEBUG": "-all",
        "PYTHONPATH": on_drive(ROOT),
    }
    # One run at a time, or two would share a Wine server that ends with the first one's namespace.
    command = ["flock", folder, *isolation.PREFIX, *command]
    # Through a pipe, as Python under Wine cannot start with a plain file for its output.
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while output := process.stdout.read1():
            os.write(1, output)
    return process.returncode


if __name__ == "__main__":
    folder, arguments = Path(sys.argv[1]).resolve(), sys.argv[2:]
    sys.exit(run_python(folder, *arguments) if arguments else build(folder))
