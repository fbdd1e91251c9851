"""Fixtures that all test packages share, and the order in which test files run."""

import os
import tempfile
from collections import Counter

# The libraries read these variables on import. The first keeps quantized test encoders out of the user's cache.
os.environ["HF_ASSETS_CACHE"] = (_ASSETS_DIRECTORY := tempfile.TemporaryDirectory()).name
os.environ["OMP_NUM_THREADS"] = "1"  # one thread for each xdist worker

import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import settings as hypothesis_settings
from skip_policy import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
from synthetic_data import CLASS_NAMES, make_single_label_rows, write_labelled_csv
from tiny_models import build_checkpoint

from vpt_pipeline.cli import cli
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.data.corpus import DEMO_PATH

TRAINING_COMMANDS = ("fit", "fill", "discover")

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis_settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sort test files by decreasing estimated duration, so that the xdist workers finish at about the same time.

    A file's estimate is the sum of `seconds` over its tests' `slow` markers, with a default of 1.
    """
    seconds_by_path = Counter()
    for item in items:
        if marker := item.get_closest_marker("slow"):
            seconds_by_path[item.path] += marker.kwargs.get("seconds", 1)
    items.sort(key=lambda item: -seconds_by_path[item.path])


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_environment(tmp_path_factory):
    """Keep the tests away from the user's cache, state directory and MLflow server."""
    os.environ["VPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "VPT_CACHE_GB"):
        os.environ.pop(name, None)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Replace the session's shared feature cache with an empty one."""
    monkeypatch.setenv("VPT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tiny_checkpoints(tmp_path_factory):
    """Return the paths of tiny random checkpoints by architecture. `other_siglip` has different weights."""
    directory = tmp_path_factory.mktemp("models")
    architectures = ("siglip", "clip", "chinese_clip", "cloze", "roberta", "byte_pair", "sentence")
    paths = {architecture: build_checkpoint(architecture, directory / architecture) for architecture in architectures}
    paths["other_siglip"] = build_checkpoint("siglip", directory / "other", seed=1)
    return paths


@pytest.fixture(scope="session")
def tiny_settings(tiny_checkpoints):
    """Return setting overrides that run every method on tiny checkpoints, for a few steps."""
    return {
        "backbone": tiny_checkpoints["siglip"],
        "multiview.sentence_encoder": tiny_checkpoints["sentence"],
        "baselines.encoder": tiny_checkpoints["cloze"],
        "baselines.least_steps": 0,
        "inversion.steps": 4,
        "inversion.image_size": 32,
        "tuning.steps": 4,
        "prompt_length": 3,
    }


@pytest.fixture(scope="session")
def make_settings(tiny_settings):
    """Return a function that resolves `tiny_settings` in float32, with further overrides."""

    def make(overrides=(), **keyword_overrides):
        return resolve_settings(tiny_settings, {"compute.precision": "float32"}, dict(overrides), keyword_overrides)

    return make


@pytest.fixture(scope="session")
def demo_table():
    return pd.read_csv(DEMO_PATH)


@pytest.fixture(scope="session")
def run_cli(tiny_settings):
    """Return a function that runs a `vpt` command in this process, on tiny checkpoints, and returns its output.

    The function asserts that the exit code matches `expect_failure`. Uncaught exceptions propagate.
    """

    def run(command, *arguments, expect_failure=False, stdin_content=None):
        command_line = [command]
        if command in TRAINING_COMMANDS:
            command_line += [f"--set={key}={value}" for key, value in tiny_settings.items()]
        command_line += map(str, arguments)
        result = CliRunner().invoke(cli, command_line, stdin_content, catch_exceptions=False)
        assert bool(result.exit_code) == expect_failure, result.output
        return result.output

    return run


@pytest.fixture(scope="session")
def fitted_model_directory(run_cli, tmp_path_factory):
    """Return the directory of a model fitted on the demo table."""
    directory = tmp_path_factory.mktemp("fitted") / "model"
    run_cli("fit", DEMO_PATH, "--out", directory)
    return directory


@pytest.fixture(scope="session")
def distillation_directory(run_cli, tmp_path_factory):
    """Return a directory with a `teacher` fitted on `train.csv`, and a `student` distilled on `texts.csv`."""
    directory = tmp_path_factory.mktemp("distillation")
    write_labelled_csv(directory / "train.csv", *make_single_label_rows(CLASS_NAMES, 8))
    write_labelled_csv(directory / "texts.csv", *make_single_label_rows(CLASS_NAMES, 80, seed=1))
    run_cli("fit", directory / "train.csv", "--out", directory / "teacher")
    run_cli("distil", directory / "teacher", directory / "texts.csv", "--out", directory / "student")
    return directory
