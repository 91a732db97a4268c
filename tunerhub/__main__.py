"""`python -m tunerhub` is the `tunerhub` command."""

import sys

from tunerhub.cli import command

if __name__ == "__main__":
    sys.exit(command())
