"""Does what a newcomer does: installs a wheel with all its extras, and trains the README's example somewhere else.

It uses the newest Python at hand that TensorFlow has wheels for, because only that Python gets the newest release of
every dependency. For that reason it also runs each built-in there. `make test-newest` runs this. To choose the Python
yourself, give its path as an argument.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SETUP = (ROOT / "setup.cfg").read_text(encoding="utf-8")
OLDEST = tuple(map(int, re.search(r"python_requires = >=(\d+)\.(\d+)", SETUP).groups()))
TENSORFLOW = re.search(r"^ +(tensorflow[<>=].*)$", SETUP, re.MULTILINE)[1]
OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "KERAS_BACKEND")}

CHECKS = """
assert "site-packages" in gl.__file__, gl.__file__
accuracy = model.history.history["accuracy"][-1]
assert accuracy > 0.9, accuracy
print(f"Trained to an accuracy of {accuracy:.2f} with NumPy {np.__version__} and Keras {keras.__version__}.")
"""


def pythons():
    """The Pythons on the PATH, and those that pyenv and uv have installed, from the newest to the oldest."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
    uv = Path(os.environ.get("UV_PYTHON_INSTALL_DIR", Path.home() / ".local/share/uv/python"))
    on_path = [Path(folder) for folder in os.get_exec_path()]
    beside_shims = [folder.with_name("versions") for folder in on_path if folder.name == "shims"]
    folders = on_path + [folder for parent in (pyenv, uv, *beside_shims) for folder in parent.glob("*/bin")]
    paths = [path for folder in folders for path in folder.glob("python3*")]
    found = {}
    for path in [Path(sys.executable), *paths]:
        if path == Path(sys.executable) or re.fullmatch(r"python3(\.\d+)?", path.name):
            # This fails for pyenv's shims of versions that are not active, and for Debian's Python without its venv.
            code = "import ensurepip, sys; print(*sys.version_info[:3])"
            asked = subprocess.run([path, "-c", code], capture_output=True, text=True)
            if asked.returncode == 0:
                found.setdefault(tuple(map(int, asked.stdout.split())), path)
    return [found[version] for version in sorted(found, reverse=True) if version >= OLDEST]


def has_tensorflow(python):
    command = [python, "-m", "pip", "install", "--dry-run", "--no-deps", "--only-binary", ":all:", TENSORFLOW]
    asked = subprocess.run(command, capture_output=True, text=True)
    # Any other failure, such as an index that does not answer, must not quietly pass the test on to an older Python.
    if asked.returncode and ("No matching distribution" not in asked.stderr or "Retrying" in asked.stderr):
        sys.exit(asked.stderr)
    return asked.returncode == 0


def new_environment(folder, candidates):
    """Returns its Python."""
    for candidate in candidates:
        subprocess.run([candidate, "-m", "venv", "--clear", folder], check=True)
        python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
        if has_tensorflow(python):
            subprocess.run([python, "--version"], check=True)
            return python
        print(f"There is no wheel of {TENSORFLOW} for {candidate}.", flush=True)
    sys.exit("No Python at hand can install TensorFlow.")


def built_wheel(python, folder):
    """Builds from a copy, as setuptools would add whatever an earlier build has left in the checkout."""
    copy = folder / "copy"
    shutil.copytree(ROOT / "genloader", copy / "genloader", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.py", "setup.cfg", "README.md", "LICENSE":
        shutil.copy(ROOT / name, copy)
    subprocess.run([python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, copy], check=True)
    (wheel,) = folder.glob("genloader-*.whl")
    return wheel


def train_readme_example(python, folder):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = re.search(r"^```python\n(.*?)^```$", readme, re.MULTILINE | re.DOTALL)[1]
    (folder / "train.py").write_text(example + CHECKS, encoding="utf-8")
    subprocess.run([python, "train.py"], cwd=folder, env=OUTSIDE, check=True)
    subprocess.run([python.with_name("genloader"), "--version"], cwd=folder, env=OUTSIDE, check=True)


def run_built_ins(python, folder):
    """Each source and step must give its pinned batches with the newest release of the library that it needs."""
    subprocess.run([python, "-m", "pip", "install", "--quiet", "pytest", "pytest-timeout", "psutil"], check=True)
    test = f"{ROOT}/tests/released/test_released_streams.py::test_two_epochs_are_as_released"
    subprocess.run([python, "-m", "pytest", "-q", "-p", "no:cacheprovider", test], cwd=folder, env=OUTSIDE, check=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python = new_environment(folder / "venv", sys.argv[1:] or pythons())
        wheel = built_wheel(python, folder)
        # Compiling all of TensorFlow's modules would take longer than the rest, and few of them are used.
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", f"{wheel}[all]"], check=True)
        train_readme_example(python, folder)
        run_built_ins(python, folder)


if __name__ == "__main__":
    main()
