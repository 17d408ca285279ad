"""`python -m genloader`."""

import sys

from genloader.cli import main

if __name__ == "__main__":
    sys.exit(main())
