import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from skip_policy import skip_when_offline

from vpt_pipeline import VptError
from vpt_pipeline.encoders.checkpoint import Checkpoint

TEST_MODULE_SOURCE = """
import pytest

@pytest.fixture
def browser():
    pytest.skip("no browser")

def test_fixture(browser): ...

def test_call():
    pytest.skip("no weights")

@pytest.mark.skipif(True, reason="no device")
def test_marker(): ...

def test_passing(): ...
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ci_variable", "skip_count", "failure_count"), [("", 4, 0), ("true", 0, 4)])
def test_skip_fails_only_in_ci(tmp_path, ci_variable, skip_count, failure_count):
    (tmp_path / "test_functions.py").write_text(TEST_MODULE_SOURCE)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent_library')")
    environment = {"CI": ci_variable, "PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "skip_policy",
        "--continue-on-collection-errors",
        "--junitxml=out.xml",
    ]
    process = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True)
    counts = ElementTree.parse(tmp_path / "out.xml").find("testsuite").attrib
    assert int(counts["skipped"]) == skip_count
    assert int(counts["failures"]) + int(counts["errors"]) == failure_count
    assert bool(process.returncode) == bool(failure_count)


def test_uncached_checkpoint_skips_when_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(pytest.skip.Exception), skip_when_offline():
        Checkpoint.find("absent/model")


def test_invalid_checkpoint_does_not_skip(tmp_path):
    with pytest.raises((VptError, pytest.skip.Exception)) as raised, skip_when_offline():
        Checkpoint.find(str(tmp_path))
    assert raised.type is not pytest.skip.Exception
