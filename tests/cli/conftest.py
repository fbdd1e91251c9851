import re
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def student_directory(distillation_directory):
    return distillation_directory / "student"


@pytest.fixture
def assert_command_fails_cleanly(run_cli):
    """Return a function that runs a command beside in.csv, and asserts that it fails without writing any file."""

    def assert_failure(arguments, error_pattern):
        content = "text,label\n主队,x\n"
        Path("in.csv").write_text(content, "utf-8")
        assert re.search(error_pattern, run_cli(*arguments, expect_failure=True))
        assert [path.name for path in Path().iterdir()] == ["in.csv"]
        assert Path("in.csv").read_text("utf-8") == content

    return assert_failure
