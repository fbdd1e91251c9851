"""Whole studies on tiny models, with Dask workers on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from types import SimpleNamespace

import dask
import nbformat
import pandas as pd
import psutil
import pytest
import yaml
from distributed import Client, LocalCluster, get_worker
from mlflow import MlflowClient
from nbclient import NotebookClient
from tiny_models import build_checkpoint

from vpt_pipeline.cluster.client import WORKER_RESTART_CONFIG
from vpt_pipeline.methods import METHODS
from vpt_pipeline.pipelines.study.execution import WorkerContext, execute_on_cluster
from vpt_pipeline.study.results import load_cell_results

pytestmark = pytest.mark.slow(seconds=40)

OUTPUT_DIRECTORY = Path("out")
NOTEBOOK_PATH = Path(__file__).parents[2] / "notebooks" / "study.ipynb"
CLUSTER_OPTIONS = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
DESIGN_WITH_FAILING_ARM = {
    "datasets": ["demo"],
    "stand_ins": {},
    "seeds": 3,
    "budget": [],
    "exhibits": {
        "table": {
            "title": "Three arms",
            "arms": {
                "long": {"settings": {"method": "vpt", "prompt_length": 60}},  # exceeds the tiny model's context
                "vpt": {"settings": {"method": "vpt"}},
                "tfidf": {"settings": {"method": "tfidf"}},
            },
        }
    },
}


@pytest.fixture
def start_study(tiny_settings, conf_directory):
    """Yield a function that starts the study pipeline in a subprocess, which is killed when the test ends."""
    processes = []

    def start(overrides, *options):
        settings = tiny_settings | {"study.out": OUTPUT_DIRECTORY} | overrides
        params = ",".join(f"{key}={value}" for key, value in settings.items())
        command = [Path(sys.executable).with_name("vpt"), "run", "--pipeline=study", f"--conf-source={conf_directory}"]
        processes.append(psutil.Popen([*command, *options, "--params", params], stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            process.kill()


def wait_until(condition, timeout_seconds=180):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def get_http_status(address, path):
    """Return the status of a GET request, or None if the socket does not speak HTTP."""
    with closing(HTTPConnection(*address, timeout=30)) as connection, suppress(OSError, HTTPException):
        connection.request("GET", path)
        return connection.getresponse().status


def list_mlflow_runs():
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    return client.search_runs([client.get_experiment_by_name("vpt-pipeline").experiment_id], order_by=["start_time"])


def assert_loopback_only_without_http_routes(processes):
    connections = [connection for process in processes for connection in process.net_connections()]
    addresses = [connection.laddr for connection in connections if connection.status == "LISTEN"]
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    # None is a port for Dask's own protocol, and 404 is one of its HTTP servers.
    assert {get_http_status(address, "/health") for address in addresses} == {None, 404}


def kill_busy_worker(cluster):
    with Client(cluster) as client:
        pids_by_worker = client.run(os.getpid)
        busy_workers = wait_until(lambda: [worker for worker, tasks in client.processing().items() if tasks])
    os.kill(pids_by_worker[busy_workers[0]], signal.SIGKILL)


def test_study_resumes_after_a_killed_driver_and_survives_a_killed_worker(start_study, conf_directory):
    (conf_directory / "base" / "study.yml").write_text(yaml.safe_dump(DESIGN_WITH_FAILING_ARM))
    first_driver = start_study({"study.workers": 1})
    wait_until(lambda: load_cell_results(OUTPUT_DIRECTORY))
    workers = first_driver.children(recursive=True)
    assert_loopback_only_without_http_routes([first_driver, *workers])
    first_driver.kill()
    _, remaining_workers = psutil.wait_procs(workers, timeout=30)
    assert all(worker.status() == "zombie" for worker in remaining_workers if worker.is_running())
    first_results = load_cell_results(OUTPUT_DIRECTORY)

    with dask.config.set(WORKER_RESTART_CONFIG), LocalCluster(**CLUSTER_OPTIONS) as cluster:
        second_driver = start_study({"study.scheduler": cluster.scheduler_address})
        wait_until(lambda: len(load_cell_results(OUTPUT_DIRECTORY)) > len(first_results))
        kill_busy_worker(cluster)
        _, stderr = second_driver.communicate(timeout=300)
    assert second_driver.returncode == 1
    assert re.search(r"Error: 3 .* failed", stderr)
    assert "Traceback" not in stderr

    results = load_cell_results(OUTPUT_DIRECTORY)
    assert len(first_results) < len(results) == 6
    assert first_results.items() <= results.items()
    table = pd.read_csv(OUTPUT_DIRECTORY / "table.csv").set_index("arm")
    assert table.seeds.to_dict() == {"long": 0, "tfidf": 3, "vpt": 3}
    assert table.majority_accuracy[["tfidf", "vpt"]].tolist() == pytest.approx([100 / 6] * 2)
    assert re.search(r"\b60\b.*tokens", table.remark["long"])

    runs = list_mlflow_runs()
    killed_run, parent_run = (run.info for run in runs if run.info.run_name.startswith("study"))
    assert killed_run.status == "KILLED"
    child_runs = {run.info.run_id: run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent_run.run_id}
    for result in results.values():
        assert child_runs[result["mlflow_run"]].data.metrics["test_accuracy"] == result["test_accuracy"]


def test_cells_run_in_order_of_seed_and_cost_and_workers_release_results(make_plan, monkeypatch):
    executed_settings = []  # None stands for a visual_prompts task
    retained_result_counts = []

    # A bound method is pickled by its function's name, so the replacement must have the original's name.
    def call(context, function, pipeline_name, settings, *dependencies):
        time.sleep(0.02 if executed_settings else 2)  # the first task waits until all others are submitted
        executed_settings.append(settings if pipeline_name == "study_cell" else None)
        if len(executed_settings) == 100:
            finished_cell_count = sum(map(bool, executed_settings[:-1]))
            wait_until(lambda: len(load_cell_results(OUTPUT_DIRECTORY)) == finished_cell_count)
            time.sleep(1)
            retained_result_counts.append(len(get_worker().data))
        return {"test_accuracy": 0, "test_majority_accuracy": 1, "seconds": 0}

    monkeypatch.setattr(WorkerContext, "call", call)
    with LocalCluster(processes=False, protocol="tcp", **CLUSTER_OPTIONS) as cluster:
        plan = make_plan({"study.scheduler": cluster.scheduler_address, "study.out": str(OUTPUT_DIRECTORY)})
        parent_run = SimpleNamespace(get_child_environment=dict)
        assert execute_on_cluster(plan.study, list(plan.cells.values()), {}, parent_run) == {}

    independent_cells = [cell for cell in plan.cells.values() if not cell.visual_prompts_key]
    execution_order = [
        (cell.settings.seed, cell.estimated_tokens)
        for settings in executed_settings
        for cell in independent_cells
        if cell.settings == settings
    ]
    assert len(execution_order) > 50
    assert execution_order == sorted(execution_order)
    # Dask would recompute any result that a dead worker held. Only visual prompts with pending cells may remain.
    assert retained_result_counts[0] <= executed_settings.count(None)


def shrink_paper_design(design_path, backbone, baseline_encoder):
    """Rewrite the design to use tiny checkpoints and the endpoints of each sweep. inews runs only vpt and pet."""
    text = design_path.read_text("utf-8")
    text = text.replace("backbone: chinese_clip", f"backbone: {backbone}")
    text = text.replace("hfl/chinese-roberta-wwm-ext", baseline_encoder)
    text = text.replace("image_size: 224, steps: 1000", "image_size: 32, steps: 3")
    design = yaml.safe_load(text)
    for exhibit in design["exhibits"].values():
        if "sweep" in exhibit:
            del exhibit["sweep"]["values"][1:-1]
    skipped_methods = [name for name in METHODS if name not in ("vpt", "pet")]
    design["budget"].append({"datasets": ["inews"], "methods": skipped_methods, "skip": "iflytek covers it"})
    design_path.write_text(yaml.safe_dump(design))


def execute_study_notebook(working_directory):
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    (parameters_cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters_cell.source = f"STUDY = {str(OUTPUT_DIRECTORY)!r}"
    NotebookClient(notebook, resources={"metadata": {"path": working_directory}}).execute()
    return notebook


def test_paper_environment_runs_every_exhibit_and_the_notebook_reads_the_report(
    start_study, conf_directory, data_dir, tmp_path
):
    backbone = build_checkpoint("chinese_clip", tmp_path / "chinese_clip", context_length=128)
    shrink_paper_design(conf_directory / "paper" / "study.yml", backbone, build_checkpoint("cloze", tmp_path / "base"))
    overrides = {f"{method}.epochs": 1 for method in ("pet", "p_tuning", "lm_bff", "efl")}
    overrides |= {"data_dir": data_dir, "backbone": backbone, "k": 2, "lm_bff.templates": 2, "lm_bff.draws": 2}
    overrides |= {"study.seeds": 1, "study.datasets": "inews+iflytek", "study.workers": 2}
    driver = start_study(overrides, "--env=paper")
    _, stderr = driver.communicate(timeout=600)
    assert driver.returncode == 0, stderr
    assert "tls://" not in stderr  # Dask's logs are silenced
    assert "zero_shot_accuracy" not in stderr  # so are the cells' logs

    filenames = {path.name for path in OUTPUT_DIRECTORY.iterdir()}
    assert {f"table{number}.{suffix}" for number in (1, 2, 3, 4) for suffix in ("csv", "md", "tex")} <= filenames
    assert {f"figure{number}.png" for number in ("1", "3a", "3b", "4a", "4b", "5")} <= filenames
    scores = pd.concat(
        pd.read_csv(path) for path in OUTPUT_DIRECTORY.glob("*.csv") if path.stem not in ("table1", "claims")
    )
    is_selected = scores.dataset.isin(["inews", "iflytek"]) & scores.remark.isna()
    assert (scores.accuracy.notna() == is_selected).all()
    assert (scores.majority_accuracy.notna() == is_selected).all()
    assert "22 million captions" in (OUTPUT_DIRECTORY / "report.html").read_text("utf-8")
    assert not Path("data/06_models").exists()
    assert (OUTPUT_DIRECTORY / "claims.md").exists()
    run_counts = Counter(run.data.tags["pipeline"] for run in list_mlflow_runs())
    assert run_counts == {"study": 1, "study_cell": len(load_cell_results(OUTPUT_DIRECTORY)), "visual_prompts": 3}
    assert len(execute_study_notebook(tmp_path).cells[-1].outputs) == 6
