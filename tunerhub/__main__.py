"""`python -m tunerhub` is the `tunerhub` command."""

import sys

from tunerhub.cli import main

if __name__ == "__main__":
    sys.exit(main())
