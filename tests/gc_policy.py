"""A pytest plugin that excludes the imported libraries' objects from garbage collection."""

import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _freeze_live_objects():
    """Make `gc.collect` fast. Loading a trainable network calls it, which can dominate a tiny training run."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # otherwise extension modules report the frozen objects as leaks at exit
