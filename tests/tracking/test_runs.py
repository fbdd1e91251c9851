from pathlib import Path

import pytest
from mlflow import MlflowClient

from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.data.corpus import DEMO_PATH
from vpt_pipeline.data.examples import Corpus, Examples
from vpt_pipeline.tracking.run_names import create_run_name
from vpt_pipeline.tracking.runs import TrackedRun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def project_directory(run_cli, tmp_path_factory):
    """The working directory of one `vpt fit --track`, whose output directory already held unrelated files."""
    directory = tmp_path_factory.mktemp("tracked_fit")
    (directory / "model/onnx").mkdir(parents=True)
    for filename in ("customers.csv", "onnx/stale.onnx"):
        (directory / "model" / filename).write_text("private")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_cli("fit", DEMO_PATH, "--method=tfidf", "--out=model", "--force", "--track")
    return directory


@pytest.fixture
def client(project_directory, monkeypatch):
    monkeypatch.chdir(project_directory)
    return MlflowClient(f"sqlite:///{project_directory / 'mlflow.db'}")


def test_fit_uploads_only_the_model_files(project_directory):
    (tensor_path,) = project_directory.glob("model/*.safetensors")
    uploaded_paths = {path.name: path for path in project_directory.glob("mlruns/**/*") if path.is_file()}
    assert set(uploaded_paths) == {
        *("model.json", tensor_path.name, "MODEL_CARD.md"),
        *("MLmodel", "python_env.yaml", "requirements.txt"),
    }
    assert uploaded_paths["model.json"].read_bytes() == (project_directory / "model/model.json").read_bytes()


def test_fit_logs_the_majority_baseline(client):
    (run,) = client.search_runs([client.get_experiment_by_name("vpt-pipeline").experiment_id])
    assert run.data.metrics["val_majority_accuracy"] == pytest.approx(1 / 6)


def test_fit_names_its_run_and_model_after_the_output_directory(client):
    experiment_id = client.get_experiment_by_name("vpt-pipeline").experiment_id
    (run,) = client.search_runs([experiment_id])
    (logged_model,) = client.search_logged_models([experiment_id])
    assert run.info.run_name == f"{run.data.metrics['val_accuracy']:.1%} model tfidf demo.csv"
    assert logged_model.name == "model tfidf demo_csv"
    assert logged_model.params == run.data.params


@pytest.fixture
def start_run(client, monkeypatch, tmp_path):
    """Return a function that starts a `fewshot` run with setting overrides, in an experiment of its own."""
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)

    def start(overrides):
        settings = resolve_settings(overrides)
        name = create_run_name(settings, ["fewshot"])
        return TrackedRun(name, settings.model_dump(mode="json"), {"pipeline": "fewshot"})

    return start


def test_failed_run_has_its_settings_and_no_null(start_run, client):
    run = start_run({"tuning.steps": 7, "multiview.kernel": True})
    assert client.get_run(run.id).data.params["tuning.steps"] == "7"  # a killed process logs nothing later
    run.finish("FAILED")
    parameters = client.get_run(run.id).data.params
    assert parameters["multiview.kernel"] == "True"
    assert "None" not in parameters.values()


def test_run_name_starts_with_what_differs_from_the_preceding_runs(start_run, client):
    names = []
    for overrides in ({"seed": 0}, {"seed": 1}, {"seed": 1, "alpha": 2}):
        run = start_run({"tuning.steps": 7} | overrides)
        run.finish("FINISHED")
        names.append(client.get_run(run.id).info.run_name)
    assert names[1:] == ["seed=1 vpt demo tuning.steps=7", "α=2 seed=1 vpt demo tuning.steps=7"]


def test_dataset_digest_follows_the_rows_and_not_the_path(start_run, client):
    def get_digest(path, text, label):
        run = start_run({})
        run.log_dataset("news.csv", Path(path), Corpus({}, Examples([text], [label])))
        run.finish("FINISHED")
        return client.get_run(run.id).inputs.dataset_inputs[0].dataset.digest

    digest = get_digest("a/news.csv", "goal", "sport")
    assert digest == get_digest("b/news.csv", "goal", "sport")
    assert digest not in (get_digest("a/news.csv", "goals", "sport"), get_digest("a/news.csv", "goal", "news"))


def test_deleted_experiment_is_reported_before_training_and_not_restored(run_cli, client, monkeypatch):
    experiment_id = client.create_experiment("deleted")
    client.delete_experiment(experiment_id)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "deleted")
    output = run_cli("fit", DEMO_PATH, "--method=tfidf", "--out=second", "--track", expect_failure=True)
    assert "MLFLOW_EXPERIMENT_NAME" in output
    assert client.get_experiment(experiment_id).lifecycle_stage == "deleted"
    assert not Path("second").exists()
