import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from vpt_pipeline.cli import cli
from vpt_pipeline.cli.base import VptCommand
from vpt_pipeline.data.corpus import DEMO_PATH


@pytest.mark.parametrize("command_name", cli.commands)
def test_command_and_all_its_options_have_help_text(command_name):
    command = cli.commands[command_name]
    assert command.help
    assert [option.opts for option in command.params if isinstance(option, click.Option) and not option.help] == []


def test_repeated_single_value_option_is_rejected(assert_command_fails_cleanly):
    arguments = ["fit", DEMO_PATH, "--out", "model", "--label-column", "a", "--label-column", "label"]
    assert_command_fails_cleanly(arguments, "--label-column.* 2 ")


def test_sigterm_during_a_finalizer_aborts_the_command():
    class SignallingFinalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def finalize_and_sleep():
        SignallingFinalizer()
        for _ in range(500):
            time.sleep(0.01)

    assert "Aborted" in CliRunner().invoke(VptCommand("sleep", callback=finalize_and_sleep)).output


@pytest.mark.slow
def test_importing_the_cli_loads_no_heavy_library():
    program = "import sys, vpt_pipeline.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "numpy", "kedro", "mlflow", "sklearn"} & set(modules)


@pytest.mark.slow
def test_output_is_utf8_if_the_stream_encoding_lacks_chinese():
    command = [Path(sys.executable).with_name("vpt"), "fit", DEMO_PATH, "--out", "模型", "--method", "tfidf"]
    process = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "模型" in process.stdout.decode("utf-8")


@pytest.mark.slow
def test_module_entry_point_runs_without_encoding_warnings(tmp_path):
    """The default file encoding on Windows is not UTF-8, so every file must be opened with an explicit one."""
    interpreter = [sys.executable, "-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    model_directory = tmp_path / "模型"
    for arguments in (
        ["fit", DEMO_PATH, "--method", "tfidf", "--out", model_directory],
        ["predict", model_directory, DEMO_PATH, "--out", tmp_path / "结果.jsonl"],
        ["evaluate", model_directory, DEMO_PATH, "--out", tmp_path / "结果.html"],
    ):
        process = subprocess.run([*interpreter, "-m", "vpt_pipeline", *arguments], check=True, capture_output=True)
        assert b"vpt_pipeline" not in process.stderr  # a warning would name the source file
