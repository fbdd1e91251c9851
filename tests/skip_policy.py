"""The policy for skipped tests: a skip fails in CI, and is allowed elsewhere only for a missing prerequisite."""

import os
from contextlib import contextmanager

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


def fail_skip_in_ci(report):
    """Return `report`, with a skip changed to a failure if the environment variable CI is set."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        path, line_number, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{path}:{line_number}: a skip is a failure when CI is set. {reason}"
    return report


@contextmanager
def skip_when_offline():
    """Skip the test if a pretrained model is not cached and Hugging Face is unreachable. Other errors propagate."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        yield
    except Exception as error:
        cause = error
        while cause and not isinstance(cause, LocalEntryNotFoundError):
            cause = cause.__cause__ or cause.__context__
        if cause:
            pytest.skip(str(error))
        raise
