"""Prints what `make test-oldest` installs: all that setup.cfg declares, each at its lowest version if it has one."""

import configparser
import re
from pathlib import Path

setup = configparser.ConfigParser()
setup.read(Path(__file__).parents[1] / "setup.cfg")
declared = setup["options"]["install_requires"].split() + setup["options.extras_require"]["dev"].split()
for requirement in dict.fromkeys(declared):
    # Only the benchmarks use Ray's `data` extra, which would rule out the oldest pyarrow.
    print(re.sub(r">=([\d.]+).*", r"==\1", requirement.replace("ray[data]", "ray")))
