"""What the tests of `tunerhub swift` share."""

import os
import shlex

import pytest
import yaml

from tunerhub.config.tree import flattened

VARIABLES = ("USE_HF", "NPROC_PER_NODE", "NNODES", "MAX_PIXELS", "ROOT_IMAGE_DIR", "HF_TOKEN", "WANDB_PROJECT")


@pytest.fixture(autouse=True)
def own_environment():
    """The command sets variables, as ms-swift does."""
    before = os.environ.copy()
    for name in VARIABLES:
        os.environ.pop(name, None)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def swift(cli):
    """Runs a line that must succeed, and gives its stdout and stderr."""

    def run(line, *words):
        status, out, err = cli("swift", *shlex.split(line), *words)
        assert status == 0, err
        return out, err

    return run


@pytest.fixture
def printed(swift):
    """The nodes of a job, by their dotted names."""
    return lambda line, *words: dict(flattened(yaml.safe_load(swift(line, *words, "--print")[0])))


@pytest.fixture
def refused(cli):
    def run(line, *words):
        status, out, err = cli("swift", *shlex.split(line), *words)
        assert (status, out) == (2, ""), err
        return err

    return run
