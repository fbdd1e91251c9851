"""Whole Kedro runs on tiny models: their output files, their MLflow runs and their errors."""

import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pandas as pd
import pytest
from matplotlib.figure import Figure
from mlflow import MlflowClient
from PIL import Image

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.classifier import persistence
from vpt_pipeline.data.corpus import DEMO_PATH
from vpt_pipeline.encoders.base import TextEncoder
from vpt_pipeline.storage import files

pytestmark = pytest.mark.slow(seconds=2)


def format_params_option(settings):
    return "--params=" + ",".join(f"{key}={value}" for key, value in settings.items())


def enter_project(monkeypatch, directory, tracking_uri):
    """Make `directory` the working directory, and log to an MLflow experiment of the same name."""
    monkeypatch.chdir(directory)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", directory.name)


def list_mlflow_runs(client):
    """Return the runs of the current project's experiment, oldest first."""
    experiment = client.get_experiment_by_name(Path.cwd().name)
    return client.search_runs([experiment.experiment_id], order_by=["start_time"]) if experiment else []


def list_artifact_names(client, run):
    return {artifact.path for artifact in client.list_artifacts(run.info.run_id)}


def find_output(filename):
    """Return the path of the only file called `filename` under data/."""
    (path,) = Path("data").resolve().rglob(filename)
    return path


def load_metrics():
    return json.loads(find_output("metrics.json").read_bytes())


def start_pipeline_process(settings):
    command = [Path(sys.executable).with_name("vpt"), "run", format_params_option(settings)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A client of one database that all tests share, because creating one takes seconds."""
    directory = tmp_path_factory.mktemp("mlflow")
    with chdir(directory):  # MLflow creates its artifact store in the working directory
        return MlflowClient(f"sqlite:///{directory / 'runs.db'}")


@pytest.fixture(autouse=True)
def _enter_temporary_project(client, tmp_path, monkeypatch):
    enter_project(monkeypatch, tmp_path, client.tracking_uri)


@pytest.fixture(scope="module")
def run_pipeline(run_cli, tiny_settings):
    """Return a function that calls `vpt run` on tiny models, with its keyword arguments as --params."""

    def run(*options, expect_failure=False, **overrides):
        return run_cli("run", *options, format_params_option(tiny_settings | overrides), expect_failure=expect_failure)

    return run


@pytest.fixture
def skip_rasterization(monkeypatch):
    """Write placeholder figures. Rasterization is half of a run's time on tiny models, and other tests cover it."""
    monkeypatch.setattr(Figure, "savefig", lambda _, file, **__: Image.new("L", (1, 1)).save(file, "png"))


@pytest.fixture(scope="module")
def trial(run_pipeline, client, tmp_path_factory):
    """The outputs and MLflow runs of the visual_prompts pipeline followed by the fewshot pipeline."""
    with pytest.MonkeyPatch.context() as patch:
        enter_project(patch, tmp_path_factory.mktemp("trial"), client.tracking_uri)
        run_pipeline("--pipeline=visual_prompts")
        run_pipeline("--pipeline=fewshot", seed=3)
        inversion_run, fewshot_run = list_mlflow_runs(client)
        return SimpleNamespace(
            prompts_manifest_path=find_output("visual_prompts.json"),
            model_directory=find_output("model.json").parent,
            predictions=pd.read_csv(find_output("predictions.csv")),
            metrics=load_metrics(),
            inversion_run=inversion_run,
            fewshot_run=fewshot_run,
        )


def test_visual_prompts_pipeline_stores_one_cosine_per_class(trial):
    assert len(json.loads(trial.prompts_manifest_path.read_bytes())["final_cosine"]) == 6


def test_metrics_match_the_saved_predictions(trial):
    labels = trial.predictions.label
    assert trial.metrics["test_accuracy"] == (labels == trial.predictions.prediction).mean()
    assert trial.metrics["test_majority_accuracy"] == pytest.approx(labels.value_counts(normalize=True).max())


def test_saved_model_reproduces_the_saved_predictions(trial):
    classifier = FewShotClassifier.load(trial.model_directory)
    assert classifier.predict(trial.predictions.text).tolist() == trial.predictions.prediction.tolist()


def test_each_pipeline_ends_as_one_finished_mlflow_run(trial):
    assert (trial.inversion_run.info.status, trial.fewshot_run.info.status) == ("FINISHED", "FINISHED")


def test_run_name_has_the_accuracy_and_the_non_default_settings(trial):
    accuracy, baseline = trial.metrics["test_accuracy"], trial.metrics["test_majority_accuracy"]
    assert trial.fewshot_run.info.run_name == f"{accuracy:.1%} vpt demo N=3 backbone=siglip inversion.steps=4 seed=3 +2"
    assert f"majority baseline {baseline:.1%}" in trial.fewshot_run.data.tags["mlflow.note.content"]


def test_fewshot_run_links_to_its_visual_prompts(trial):
    assert trial.fewshot_run.data.tags["visual_prompts_run"] == trial.inversion_run.info.run_id
    assert trial.fewshot_run.data.params["visual_prompts_version"] == trial.prompts_manifest_path.parents[1].name


def test_fewshot_run_logs_its_dataset_and_settings(trial):
    assert [dataset_input.dataset.name for dataset_input in trial.fewshot_run.inputs.dataset_inputs] == ["demo"]
    assert {"alpha", "prompt_length", "k", "seed", "dataset", "backbone"} < trial.fewshot_run.data.params.keys()


def test_fewshot_run_logs_its_metrics_and_training_curve(trial, client):
    for name in ("test_accuracy", "test_majority_accuracy", "val_accuracy", "zero_shot_accuracy", "test_macro_f1"):
        assert trial.fewshot_run.data.metrics[name] == pytest.approx(trial.metrics[name])
    assert len(client.get_metric_history(trial.fewshot_run.info.run_id, "curve/train_loss")) == 5


def test_runs_log_their_figures(trial, client):
    assert {"contact_sheet.png", "convergence.png"} <= list_artifact_names(client, trial.inversion_run)
    expected = {"contact_sheet.png", "training_curve.png", "confusion_matrix.png"}
    assert expected <= list_artifact_names(client, trial.fewshot_run)


def test_logged_model_has_its_scores_and_loads_as_pyfunc(trial, client):
    (model_output,) = client.get_run(trial.fewshot_run.info.run_id).outputs.model_outputs
    logged_model = client.get_logged_model(model_output.model_id)
    logged_metrics = {metric.key: metric.value for metric in logged_model.metrics}
    assert logged_metrics["test_accuracy"] == trial.metrics["test_accuracy"]
    pyfunc_model = mlflow.pyfunc.load_model(logged_model.artifact_location)
    assert pyfunc_model.metadata.get_output_schema().input_names()[:3] == ["prediction", "confidence", "unsure"]
    predictions = pyfunc_model.predict(trial.predictions[["label", "text"]])
    assert predictions.prediction.tolist() == trial.predictions.prediction.tolist()


def test_compare_rejects_a_directory_without_a_test_table(run_cli, demo_table):
    Path("dataset").mkdir()
    demo_table.to_csv("dataset/train.csv", index=False)
    assert "test.csv" in run_cli("compare", "dataset", "--out", "out", expect_failure=True)


@pytest.fixture(scope="module")
def comparison(run_cli, client, demo_table, tmp_path_factory):
    """One `vpt compare` on a directory with train and test tables, into a directory that has an unrelated file."""
    directory = tmp_path_factory.mktemp("comparison")
    with pytest.MonkeyPatch.context() as patch:
        enter_project(patch, directory, client.tracking_uri)
        dataset = Path("my, data")  # --params could not pass this comma
        dataset.mkdir()
        demo_table[:120].to_csv(dataset / "train.csv", index=False)
        demo_table[120:].to_excel(dataset / "test.xlsx", index=False)
        Path("out").mkdir()
        Path("out/thesis.txt").write_text("unrelated")
        options = ["--out=out", "--method=tfidf", "--shots=4", "--seeds=2", "--set=study.workers=1"]
        arguments = ["compare", dataset, *options]
        return SimpleNamespace(
            directory=directory,
            arguments=arguments,
            output=run_cli(*arguments, "--label-column=label"),
            predictions=[pd.read_csv(path) for path in Path("data").rglob("predictions.csv")],
            parent_run=list_mlflow_runs(client)[0],
        )


def test_compare_scores_every_seed_on_the_given_test_table(comparison, demo_table):
    assert [table.text.tolist() for table in comparison.predictions] == [demo_table.text[120:].tolist()] * 2


def test_compare_prints_the_accuracy_and_the_majority_baseline(comparison, demo_table):
    accuracies = pd.Series([100 * (table.label == table.prediction).mean() for table in comparison.predictions])
    baseline = 100 * demo_table.label[120:].value_counts(normalize=True).max()
    assert f"| tfidf | {accuracies.mean():.1f} ± {accuracies.std():.1f} (2 × 60) |" in comparison.output
    assert f"| majority baseline | {baseline:.1f} |" in comparison.output


def test_compare_writes_its_report_and_uploads_no_unrelated_file(comparison, client):
    filenames = {path.name for path in (comparison.directory / "out").iterdir()}
    assert {"comparison.png", "comparison.csv", "report.html"} < filenames
    artifact_names = list_artifact_names(client, comparison.parent_run)
    assert "report.html" in artifact_names
    assert "thesis.txt" not in artifact_names


def test_compare_overwrites_its_report_unless_it_was_modified(comparison, run_cli, client, monkeypatch):
    enter_project(monkeypatch, comparison.directory, client.tracking_uri)
    run_cli(*comparison.arguments)
    Path("out/comparison.md").write_text("my notes")
    assert "--force" in run_cli(*comparison.arguments, expect_failure=True)
    assert Path("out/comparison.md").read_text() == "my notes"


@pytest.mark.usefixtures("skip_rasterization")
def test_load_versions_pins_the_visual_prompts(run_pipeline, client):
    run_pipeline("--pipeline", "visual_prompts")
    first_version = find_output("visual_prompts.json").parents[1].name
    run_pipeline("--pipeline=visual_prompts")
    run_pipeline("--pipeline=fewshot", f"--load-versions=visual_prompts:{first_version}")
    run_pipeline("--pipeline=fewshot")
    versions = [run.data.params["visual_prompts_version"] for run in list_mlflow_runs(client)]
    _, second_version, pinned_version, default_version = versions
    assert pinned_version == first_version != second_version == default_version
    output = run_pipeline("--pipeline=fewshot", "--load-versions=visual_prompts:2020", expect_failure=True)
    assert "version 2020" in output


@pytest.mark.usefixtures("skip_rasterization")
def test_missing_or_mismatched_visual_prompts_error_gives_a_working_command(
    run_pipeline, run_cli, client, tiny_checkpoints, demo_table
):
    def run_fewshot(**keywords):
        return run_pipeline("--pipeline=fewshot", dataset="news.csv", **keywords)

    demo_table.to_csv("news.csv", index=False)
    suggested_command = run_fewshot(expect_failure=True).splitlines()[-1]
    assert not list_mlflow_runs(client)
    run_cli(*suggested_command.replace("'", "").split()[1:])
    run_fewshot()

    assert "--pipeline=visual_prompts" in run_fewshot(backbone=tiny_checkpoints["clip"], expect_failure=True)
    demo_table.replace("体育", "运动").to_csv("news.csv", index=False)
    assert re.search("(?s)运动.*--pipeline=visual_prompts", run_fewshot(expect_failure=True))
    assert list_mlflow_runs(client)[-1].info.status == "FAILED"


@pytest.mark.parametrize(
    "overrides", [{"alpha": 0}, {"alpha": 0, "k": 0}, {"method": "multiview"}, {"method": "tfidf"}], ids=str
)
def test_default_pipeline_skips_inversion_if_visual_prompts_are_unused(run_pipeline, overrides):
    run_pipeline(test_rows=12, **overrides)
    assert load_metrics()["test_rows"] == 12
    assert not list(Path("data/04_feature").rglob("visual_prompts")) + list(Path("data/04_feature").rglob("*.png"))


@pytest.mark.usefixtures("skip_rasterization")
def test_paper_environment_overrides_the_defaults(run_pipeline, client):
    run_pipeline("--env=paper", k=2)
    assert list_mlflow_runs(client)[0].data.params["inversion.learning_rate"] == "0.02"


def test_class_names_are_logged_as_an_artifact_without_truncation(run_pipeline, client):
    class_names = [f"{index}号计算机科学与技术及其应用" * 4 for index in range(119)]
    rows = [(f"{name}{index}", name) for name in class_names for index in range(3)]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("dataset.csv")
    run_pipeline(dataset="dataset.csv", method="tfidf", k=1)
    path = client.download_artifacts(list_mlflow_runs(client)[0].info.run_id, "classes.json", ".")
    assert list(json.loads(Path(path).read_bytes())) == sorted(class_names)


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [({"sede": 3}, "sede.*seed"), ({"seed": "abc"}, "seed.*abc"), ({"dataset": "tutiao"}, "toutiao")],
)
def test_invalid_parameter_starts_no_mlflow_run(run_pipeline, client, overrides, error_pattern):
    assert re.search(error_pattern, run_pipeline(expect_failure=True, **overrides))
    assert not list_mlflow_runs(client)


@pytest.mark.parametrize(
    ("options", "overrides", "error_pattern"),
    [
        (["--pipeline=predict"], {"model": "absent", "table": DEMO_PATH}, "absent.*model.json"),
        (["--pipeline=predict"], {"table": DEMO_PATH}, "fewshot.*model="),
        (["--pipeline=fewshots"], {}, "fewshots"),
        (["--load-versions=visualprompts:1"], {}, "visualprompts"),
        (["--pipeline=fewshot", "--from-nodes=training.train_model"], {}, "shots.*--only-missing-outputs"),
        (["--from-nodes=train"], {}, "train"),
        (["--runner=ParallelRunner"], {}, "ParallelRunner.*one process"),
        ([], {"inversion.learning_rate": 1e30}, "inversion.learning_rate"),
    ],
)
@pytest.mark.usefixtures("skip_rasterization")
def test_user_error_is_reported_without_a_traceback(run_pipeline, options, overrides, error_pattern):
    assert re.search(error_pattern, run_pipeline(*options, expect_failure=True, **overrides))


@pytest.mark.usefixtures("skip_rasterization")
def test_interrupted_save_leaves_the_previous_model_version_loadable(run_pipeline, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("disk full")

    def keep_temporary_directory(path, **_):
        path.rename(path.with_name(f".leftover{path.name}"))  # a killed process would not delete it

    run_pipeline(method="tfidf")
    with monkeypatch.context() as patch:
        patch.setattr(persistence, "render_model_card", raise_disk_full)
        patch.setattr(files, "shutil", SimpleNamespace(rmtree=keep_temporary_directory, copymode=shutil.copymode))
        assert "disk full" in run_pipeline(method="tfidf", expect_failure=True)
    run_pipeline("--pipeline=predict", method="tfidf", table=DEMO_PATH, out="out.csv")
    assert len(pd.read_csv("out.csv")) == 180


def test_concurrent_runs_can_create_the_mlflow_database(tiny_settings, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    processes = [start_pipeline_process(tiny_settings | {"seed": seed, "method": "tfidf"}) for seed in range(3)]
    for process in processes:
        _, stderr = process.communicate()
        assert process.returncode == 0, stderr
        assert "Warning" not in stderr
    runs = list_mlflow_runs(MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}"))
    expected = [(str(seed), "FINISHED") for seed in range(3)]
    assert sorted((run.data.params["seed"], run.info.status) for run in runs) == expected


@pytest.mark.usefixtures("skip_rasterization")
def test_sigterm_ends_the_mlflow_run_as_killed(tiny_settings, run_pipeline, client):
    """tests/study/test_execution.py covers SIGKILL, after which the next run sets the status."""

    def has_second_run_started():
        runs = list_mlflow_runs(client)
        return len(runs) == 2 and runs[1].data.params

    run_pipeline(method="tfidf")
    process = start_pipeline_process(tiny_settings | {"inversion.steps": 10**7})
    deadline = time.monotonic() + 120
    while not has_second_run_started() and time.monotonic() < deadline:
        time.sleep(0.2)
    process.terminate()
    try:
        process.communicate(timeout=60)
    finally:
        process.kill()
    assert list_mlflow_runs(client)[1].info.status == "KILLED"


def test_compute_settings_also_apply_to_the_test_set(run_pipeline, monkeypatch):
    devices = set()
    original_encode = TextEncoder.encode

    def record_device_and_encode(encoder, texts):
        devices.add(encoder.compute.device)
        return original_encode(encoder, texts)

    monkeypatch.setattr(TextEncoder, "encode", record_device_and_encode)
    run_pipeline(k=0, **{"compute.device": "cpu"})
    assert devices == {"cpu"}
    metrics = load_metrics()
    assert metrics["test_accuracy"] == metrics["zero_shot_accuracy"]


@pytest.mark.usefixtures("skip_rasterization")
def test_conf_local_is_read_from_the_working_directory(run_cli, client):
    Path("conf/local").mkdir(parents=True)
    Path("conf/local/parameters.yml").write_text("method: nonsense")
    assert "'nonsense'" in run_cli("run", "--params", "alpha=0,k=0", expect_failure=True)
    Path("conf/local/parameters.yml").write_text("method: tfidf")
    run_cli("run")
    assert list_mlflow_runs(client)[-1].data.params["method"] == "tfidf"


@pytest.mark.usefixtures("skip_rasterization")
def test_test_rows_above_the_test_set_size_logs_a_warning(run_pipeline, caplog):
    run_pipeline(method="tfidf", test_rows=100)
    assert re.search(r"test_rows.*\b100\b.*\b72\b", caplog.text)
