"""Partial and resumed Kedro runs, and what a notebook and Kedro-Viz see of them."""

import json
from collections import Counter
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from kedro.framework.session import KedroSession
from kedro.pipeline import Node
from matplotlib.figure import Figure
from mlflow import MlflowClient
from PIL import Image

from vpt_pipeline.config.resolution import merge_configs
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.pipeline_registry import register_pipelines

pytestmark = pytest.mark.slow(seconds=1)

DEFAULT_PIPELINE = register_pipelines()["__default__"]
RESULT_FILENAMES = ("metrics.json", "predictions.csv", "class_scores.csv")


def load_catalog(**runtime_params):
    """Return the `catalog` of a notebook or of Kedro-Viz."""
    with KedroSession.create(save_on_close=False, runtime_params=merge_configs(runtime_params)) as session:
        return session.load_context().catalog


def pop_results():
    """Delete the result files, and return their contents."""
    results = {}
    for filename in RESULT_FILENAMES:
        (path,) = Path("data").rglob(filename)
        results[filename] = path.read_bytes()
        path.unlink()
    return results


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlflow")
    with chdir(directory):
        return MlflowClient(f"sqlite:///{directory / 'runs.db'}")


@pytest.fixture
def project(run_cli, tiny_settings, client, tmp_path, monkeypatch):
    """An empty Kedro project as the working directory. `run` returns the names of the nodes that ran."""
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text("[tool.kedro]")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    monkeypatch.setattr(Figure, "savefig", lambda _, file, **__: Image.new("L", (1, 1)).save(file, "png"))
    node_names = []
    original_run = Node.run

    def record_and_run(node, inputs):
        node_names.append(node.name)
        return original_run(node, inputs)

    monkeypatch.setattr(Node, "run", record_and_run)

    def format_arguments(options, overrides):
        parameters = ",".join(f"{key}={value}" for key, value in (tiny_settings | overrides).items())
        return ["run", *options, f"--params={parameters}"]

    def run(*options, **overrides):
        node_names.clear()
        run_cli(*format_arguments(options, overrides))
        return set(node_names)

    def run_with_error(*options, **overrides):
        return run_cli(*format_arguments(options, overrides), expect_failure=True)

    return SimpleNamespace(run=run, run_with_error=run_with_error)


@pytest.mark.parametrize("method", ["vpt", "multiview"])
def test_resumed_runs_reproduce_the_whole_run(project, method):
    all_nodes = project.run(method=method)
    expected = pop_results()
    assert "training.embed_shots" not in project.run("--from-nodes=training.train_model", method=method)
    assert pop_results() == expected

    Path("data").rename("previous_data")
    first_nodes = project.run("--to-nodes=training.embed_shots", method=method)
    assert first_nodes < all_nodes
    assert project.run("--only-missing-outputs", method=method) == all_nodes - first_nodes
    assert pop_results() == expected


def test_resumed_run_never_uses_the_intermediates_of_an_edited_table(project, demo_table, tiny_settings):
    demo_table.to_csv("news.csv", index=False)
    all_nodes = project.run(dataset="news.csv")
    assert not project.run("--only-missing-outputs", dataset="news.csv")
    demo_table.replace("体育", "运动").to_csv("news.csv", index=False)
    assert "--only-missing-outputs" in project.run_with_error("--from-nodes=training.train_model", dataset="news.csv")
    assert project.run("--only-missing-outputs", dataset="news.csv") == all_nodes
    assert "运动" in load_catalog(**tiny_settings, dataset="news.csv").load("model").class_names


def test_another_seed_rewrites_no_shared_split(project):
    def get_inodes():
        paths = (path for name in ("corpus", "splits", "test_set") for path in Path("data").rglob(f"{name}.parquet"))
        return [path.stat().st_ino for path in paths]

    project.run("--to-outputs=shots,test_set", method="tfidf")
    inodes = get_inodes()
    project.run("--to-outputs=shots,test_set", method="tfidf", seed=1)
    assert len(inodes) == 3
    assert get_inodes() == inodes
    assert len(list(Path("data").rglob("shots.parquet"))) == 2


def test_run_shares_one_featurizer_and_logs_no_intermediate(project, client, monkeypatch):
    class_counts = Counter()
    original_init = Featurizer.__init__

    def count_and_initialize(featurizer, *arguments):
        class_counts[type(featurizer)] += 1
        original_init(featurizer, *arguments)

    monkeypatch.setattr(Featurizer, "__init__", count_and_initialize)
    project.run(**{"compute.precision": "float32"})
    assert class_counts.total() == 1
    run = client.search_runs([client.get_experiment_by_name("vpt-pipeline").experiment_id])[0]
    assert {artifact.path for artifact in client.list_artifacts(run.info.run_id)} == {
        *RESULT_FILENAMES,
        *("classes.json", "visual_prompts", "contact_sheet.png", "convergence.png"),
        *("training_curve.png", "confusion_matrix.png"),
    }


def test_notebook_loads_every_dataset(project, tiny_settings, monkeypatch):
    project.run(seed=3)
    Path("notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    catalog = load_catalog(**tiny_settings, seed=3)
    data = {name: catalog.load(name) for name in DEFAULT_PIPELINE.datasets()}
    assert data["shots"]["split"].value_counts().to_dict() == {"train": 48, "validation": 48}
    assert len(data["test_embeddings"]["tower"]) == len(data["test_set"]) == 72
    assert data["visual_prompts"].read().images.shape == (6, 32, 32, 3)
    predictions = data["test_predictions"]
    assert (predictions.label == predictions.prediction).mean() == data["metrics"]["test_accuracy"]
    labels = data["model"].predict(data["test_set"].text.tolist(), data["test_embeddings"]).get_labels()
    assert labels.tolist() == predictions.prediction.tolist()


def test_viz_shows_only_the_last_trial_unless_params_select_one(project, demo_table, tiny_settings):
    from kedro_viz.api.rest.responses.run_events import get_run_status_response

    demo_table[demo_table.label.isin(["体育", "科技"])].to_csv("two.csv", index=False)
    project.run()
    catalog = load_catalog()
    assert all(catalog.get(name).preview() for name in DEFAULT_PIPELINE.datasets())
    assert len(get_run_status_response().nodes) == len(DEFAULT_PIPELINE.nodes)

    project.run(dataset="two.csv", method="tfidf")
    project.run("--from-nodes=evaluation.score_test_set", dataset="two.csv", method="tfidf")
    project.run("--pipeline=predict", table="two.csv")
    assert json.loads(catalog.get("settings").preview())["dataset"] == "two.csv"
    assert json.loads(catalog.get("metrics").preview())["test_rows"] == 6
    assert json.loads(catalog.get("model").preview())["settings"]["method"] == "tfidf"
    with pytest.raises(FileNotFoundError):
        catalog.get("contact_sheet").preview()
    status = get_run_status_response()
    assert len(status.nodes) == 1
    assert "metrics" in {dataset.name for dataset in status.datasets.values()}

    selected_catalog = load_catalog(**tiny_settings)
    assert json.loads(selected_catalog.get("metrics").preview())["test_rows"] == 72
    assert pd.DataFrame(**catalog.get("predictions").preview()).columns[2] == "prediction"


def test_predict_lists_the_models_of_other_settings(project):
    project.run(method="tfidf")
    (manifest_path,) = Path("data").rglob("model.json")
    output = project.run_with_error("--pipeline=predict", method="tfidf", seed=1, table="texts.csv")
    assert str(manifest_path.parent) in output


def test_only_missing_outputs_classifies_the_table(project, demo_table):
    project.run(method="tfidf")
    for row_count in (3, 5):  # the second run finds the predictions of another table
        demo_table[:row_count].to_csv("texts.csv", index=False)
        project.run("--pipeline=predict", "--only-missing-outputs", method="tfidf", table="texts.csv", out="out.csv")
        assert len(pd.read_csv("out.csv")) == row_count


def test_only_missing_outputs_updates_the_report_of_a_study(project):
    for seed_count in (1, 2):
        overrides = {"study.compare": "tfidf", "study.run": False, "study.seeds": seed_count, "study.out": "study"}
        project.run("--pipeline=study", "--only-missing-outputs", **overrides)
        assert pd.read_csv("study/comparison.csv").planned_seeds.tolist() == [seed_count]


def test_mlflow_has_the_false_rejection_rate_that_replaced_the_models(project, client, demo_table):
    def get_logged_rate():
        run = client.search_runs([client.get_experiment_by_name("vpt-pipeline").experiment_id])[0]
        return run.data.params["task.lost_share"]

    demo_table[:3].to_csv("texts.csv", index=False)
    project.run(method="tfidf", **{"task.lost_share": 0.2})
    project.run("--only-missing-outputs", method="tfidf")
    assert get_logged_rate() == "0.05"
    project.run("--pipeline=predict", method="tfidf", table="texts.csv")
    assert get_logged_rate() == "0.2"
    project.run("--pipeline=predict", method="tfidf", table="texts.csv", **{"task.lost_share": 0.1})
    assert get_logged_rate() == "0.1"
