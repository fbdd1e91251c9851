"""End-to-end tests: one model through every interface, the installed wheel, `kedro run` and the notebook."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.data.corpus import DEMO_PATH

pytestmark = pytest.mark.slow(seconds=5)

PROJECT_ROOT = Path(__file__).parents[1]
SERVER_START_TIMEOUT_SECONDS = 120


class TrackedModel(NamedTuple):
    directory: Path  # contains model/, mlflow.db, and in.csv with `texts`
    uri: str
    texts: list[str]
    expected_labels: list[str]  # predicted by the Python class


@pytest.fixture(scope="module", autouse=True)
def _add_scripts_to_path():
    """Let subprocesses find this environment's `vpt`, `kedro` and `mlflow`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tracked_model(run_cli, demo_table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tracked")
    texts = list(demo_table.text[-50:])
    with chdir(directory):
        demo_table[:60].to_csv("train.csv", index=False)
        pd.DataFrame({"text": texts}).to_csv("in.csv", index=False)
        output = run_cli("fit", "train.csv", "--out", "model", "--track")
    (uri,) = set(re.findall(r"models:/[\w-]+", output))
    expected_labels = FewShotClassifier.load(directory / "model").predict(texts).tolist()
    assert len(set(expected_labels)) > 2  # constant predictions would make the comparisons trivial
    return TrackedModel(directory, uri, texts, expected_labels)


@pytest.fixture(scope="module")
def mlflow_server_url(tracked_model):
    """Yield the scoring URL of `mlflow models serve`, running on `tracked_model`."""
    port = find_free_port()
    server = subprocess.Popen(
        ["mlflow", "models", "serve", "-m", tracked_model.uri, "--env-manager", "local", "--port", str(port)],
        cwd=tracked_model.directory,
        env=os.environ | {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"},
        start_new_session=True,
    )
    try:
        wait_until_listening(server, port)
        yield f"http://127.0.0.1:{port}/invocations"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_listening(server, port):
    deadline = time.monotonic() + SERVER_START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    pytest.fail(f"The server is not listening on port {port}; exit code: {server.returncode}")


def request_predictions(url, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with opener.open(request) as response:
        return json.load(response)["predictions"]


def test_command_line_matches_python_predictions(tracked_model):
    directory = tracked_model.directory
    subprocess.run(["vpt", "predict", directory / "model", directory / "in.csv", "--out", "out.xlsx"], check=True)
    assert pd.read_excel("out.xlsx", engine="openpyxl").prediction.tolist() == tracked_model.expected_labels


def test_kedro_pipeline_matches_python_predictions(tracked_model, run_cli, monkeypatch):
    monkeypatch.chdir(tracked_model.directory)
    run_cli("run", "--pipeline=predict", "--params", "model=model,table=in.csv,out=kedro.parquet")
    assert pd.read_parquet("kedro.parquet").prediction.tolist() == tracked_model.expected_labels


@pytest.mark.parametrize("body_format", ["list", "records", "dataframe_records", "columns"])
def test_mlflow_server_matches_python_predictions(tracked_model, mlflow_server_url, body_format):
    records = [{"id": index, "text": text} for index, text in enumerate(tracked_model.texts)]
    bodies = {
        "list": {"inputs": tracked_model.texts},
        "records": {"inputs": records},
        "dataframe_records": {"dataframe_records": records},
        "columns": {"inputs": {"text": tracked_model.texts}},
    }
    predictions = request_predictions(mlflow_server_url, bodies[body_format])
    assert [row["prediction"] for row in predictions] == tracked_model.expected_labels


def test_mlflow_server_accepts_a_single_text(tracked_model, mlflow_server_url):
    text = tracked_model.texts[0]
    for inputs in (text, {"text": text}):
        (row,) = request_predictions(mlflow_server_url, {"inputs": inputs})
        assert row["prediction"] == tracked_model.expected_labels[0]


def test_mlflow_server_flags_a_blank_text_as_unsure(mlflow_server_url):
    (row,) = request_predictions(mlflow_server_url, {"inputs": [""]})
    assert row["prediction"] is None
    assert row["unsure"] is True


def test_installed_wheel_runs_outside_the_repository(distillation_directory, tmp_path, monkeypatch):
    site_directory = tmp_path / "site"
    package_directory = site_directory / "vpt_pipeline"
    pip_options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site_directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_options, PROJECT_ROOT], check=True)
    monkeypatch.setenv("PYTHONPATH", str(site_directory))

    program = "from vpt_pipeline.config.paths import RESOURCE_ROOT; print(RESOURCE_ROOT)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == str(package_directory)
    assert (package_directory / "web" / "static" / "label.html").exists()

    subprocess.run(["vpt", "run", "--params", "method=tfidf"], check=True)
    subprocess.run(["vpt", "fit", DEMO_PATH, "--out", "model", "--method", "tfidf"], check=True)
    subprocess.run(["vpt", "evaluate", "model", DEMO_PATH], check=True)
    subprocess.run(["vpt", "export", distillation_directory / "student", "--out", "export"], check=True)
    assert list(Path("data").rglob("metrics.json"))
    assert Path("report.html").exists()


def test_kedro_run_executes_the_default_pipeline_without_warnings(tiny_settings, tmp_path):
    (PROJECT_ROOT / "pyproject.toml").copy_into(tmp_path)
    (tmp_path / "conf").symlink_to(PROJECT_ROOT / "conf")
    (tmp_path / "src").mkdir()
    parameters = ",".join(f"{key}={value}" for key, value in tiny_settings.items())
    command = ["kedro", "run", "--pipeline=__default__", "--params", f"seed=3,{parameters}"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr

    assert "Warning" not in log  # the suffix of Python's warning categories
    assert list(Path("data").rglob("visual_prompts.json"))
    (metrics_path,) = filter(Path.is_file, Path("data").rglob("metrics.json"))
    metrics = json.loads(metrics_path.read_bytes())
    assert metrics["test_majority_accuracy"] == pytest.approx(1 / 6, abs=1e-3)
    assert f"{metrics['test_accuracy']:.1%}" in log
    assert f"{metrics['test_majority_accuracy']:.1%}" in log


def test_quickstart_notebook_writes_predictions(tiny_settings, tmp_path):
    notebook = nbformat.read(PROJECT_ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    (parameters_cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters_cell.source += f"\nTABLE, SETTINGS = {str(DEMO_PATH)!r}, {tiny_settings!r}"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert pd.read_csv("predictions.csv").prediction.notna().sum() == 132
