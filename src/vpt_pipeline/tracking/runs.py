"""Create MLflow runs, and log parameters, metrics, artifacts and models to them."""

import atexit
import json
import logging
import os
import platform
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from click import format_filename
from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, LoggedModelInput, LoggedModelOutput, Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.persistence import (
    MLMODEL,
    ModelOutput,
    compute_model_digest,
    get_used_settings,
    save_model,
)
from vpt_pipeline.classifier.predictions import BOOLEAN_COLUMNS, get_prediction_columns
from vpt_pipeline.config.paths import get_state_directory
from vpt_pipeline.config.resolution import flatten_config
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.examples import Corpus, Examples
from vpt_pipeline.errors import VptError
from vpt_pipeline.evaluation.metrics import describe_baseline
from vpt_pipeline.storage.hashing import hash_values
from vpt_pipeline.study.design import get_dataset_name
from vpt_pipeline.tracking.run_names import RunName, create_fit_name, format_model_name

_DISTRIBUTION_NAME = "vpt-pipeline"
_DEFAULT_EXPERIMENT_NAME = "vpt-pipeline"
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # otherwise the UI opens its GenAI view
_PARENT_RUN_TAG = "mlflow.parentRunId"
_DESCRIPTION_TAG = "mlflow.note.content"
_DATABASE_LOCK_FILENAME = "database"
_COMPARED_RUN_COUNT = 10  # a run's name starts with the parameters that differ in this many preceding runs
# Fitting may turn these off even if they are true, when the examples do not allow them.
_DEFERRED_SETTINGS = ("multiview.kernel", "multiview.self_training")


def open_experiment() -> tuple[MlflowClient, str]:
    """Return a client and the experiment's ID. A missing experiment is created, and a deleted one is an error."""
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT_NAME
    # MLflow crashes if several processes create the same database concurrently.
    with FileLock(_create_lock_directory() / _DATABASE_LOCK_FILENAME):
        client = MlflowClient(_get_tracking_uri())
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            return client, client.create_experiment(name, tags=_EXPERIMENT_TAGS)
    if experiment.lifecycle_stage == "deleted":
        raise VptError(
            f"The MLflow experiment {name!r} is deleted, and MLflow keeps its name reserved. "
            "Set MLFLOW_EXPERIMENT_NAME to another name, or restore it and its runs with "
            f"`mlflow experiments restore --experiment-id {experiment.experiment_id}`."
        )
    return client, experiment.experiment_id


class TrackedRun:
    """An MLflow run that reaches a terminal status even if its process is killed.

    The process holds a file lock until `finish`. If it exits first, the run ends as KILLED. After SIGKILL or a power
    failure, the next run finds the lock free and sets that status.

    MLflow cannot change a logged parameter. So a null setting is not logged until a model supplies the value that was
    used, and the others are logged at once, so that a failed run has them too.
    """

    def __init__(self, name: RunName, parameters: Mapping[str, Any], tags: Mapping[str, str]) -> None:
        self._requested_parameters = dict(flatten_config(parameters))
        self._logged_parameters: dict[str, str] = {}
        self._description_paragraphs: list[str] = []
        self._tracking_uri = _get_tracking_uri()
        self._lock_directory = _create_lock_directory()
        self._client, self._experiment_id = open_experiment()
        self._model_id: str | None = None
        self.has_model = False  # whether a fitted or loaded model has supplied its settings
        # MLFLOW_RUN_CONTEXT is MLflow's variable for extra tags. It passes the parent run's ID to a study's cells.
        tags = {**json.loads(os.environ.get("MLFLOW_RUN_CONTEXT", "{}")), **tags}
        self._name = name.format(self._find_varying_keys(name, tags))
        with FileLock(self._lock_directory / _DATABASE_LOCK_FILENAME):
            self._mark_orphaned_runs_killed()
            self.id = self._client.create_run(self._experiment_id, tags=tags, run_name=self._name).info.run_id
            self._liveness_lock = FileLock(self._lock_directory / f"{self.id}.run")
            self._liveness_lock.acquire()
        atexit.register(self.finish, "KILLED")
        self.log_parameters(self._requested_parameters | dict.fromkeys(_DEFERRED_SETTINGS))

    def finish(self, status: str) -> None:
        atexit.unregister(self.finish)
        self.log_parameters(self._requested_parameters)
        self._client.set_terminated(self.id, status)
        self._liveness_lock.release()
        Path(self._liveness_lock.lock_file).unlink(missing_ok=True)

    def log_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Log the `parameters` that are neither null nor logged already."""
        new_parameters = {
            key: str(value)
            for key, value in flatten_config(parameters)
            if value is not None and key not in self._logged_parameters
        }
        self._client.log_batch(self.id, params=[Param(key, value) for key, value in new_parameters.items()])
        self._logged_parameters |= new_parameters

    def log_used_settings(self, model: Model) -> None:
        self.log_parameters(get_used_settings(model))
        self.has_model = True

    def log_dataset(self, dataset: str, path: Path, corpus: Corpus) -> None:
        """Log `dataset` as an input, with a digest of the texts and labels that were read from `path`."""
        splits = [(split.texts, split.labels) for split in (corpus.train, corpus.validation, corpus.test)]
        digest = hash_values(splits, corpus.unlabelled)[:8]
        entity = Dataset(get_dataset_name(dataset), digest, "local", json.dumps({"uri": str(path)}))
        self._client.log_inputs(self.id, [DatasetInput(entity)])

    def log_metrics(self, *steps: Mapping[str, Any], prefix: str = "", model_id: str | None = None) -> None:
        """Log the numeric values of each mapping in `steps`, at the step that its `step` key gives, or at step 0."""
        timestamp_ms = int(time.time() * 1000)
        metrics = [
            Metric(prefix + key, float(value), timestamp_ms, int(values.get("step", 0)), model_id=model_id)
            for values in steps
            for key, value in values.items()
            if key != "step" and isinstance(value, int | float)
        ]
        self._client.log_batch(self.id, metrics=metrics)

    def log_scores(self, scores: Mapping[str, Any]) -> None:
        """Log final `scores` to the run and to its logged model, and start the run's name with the accuracy."""
        self.log_metrics(scores, model_id=self._model_id)
        split, title = ("test", "Test") if "test_accuracy" in scores else ("val", "Estimated")
        if (accuracy := scores.get(f"{split}_accuracy")) is not None:
            # MLflow's run list shows no metric columns by default.
            self._client.update_run(self.id, name=f"{accuracy:.1%} {self._name}")
            baseline_clause = describe_baseline(scores.get(f"{split}_majority_accuracy"))
            self._extend_description(f"{title} accuracy {accuracy:.1%}{baseline_clause}.")

    def log_training_curves(self, model: Model) -> None:
        # Without the prefix, the last step's val_accuracy would be shown in place of the selected step's.
        self.log_metrics(*model.report.history, prefix="curve/")

    def log_artifact(self, path: Path) -> None:
        self._client.log_artifact(self.id, str(path))

    def log_json(self, filename: str, value: Any) -> None:
        self._client.log_text(self.id, json.dumps(value, ensure_ascii=False, indent=1), filename)

    def log_bytes(self, filename: str, content: bytes) -> None:
        with TemporaryDirectory() as directory:
            path = Path(directory, filename)
            path.write_bytes(content)
            self.log_artifact(path)

    def log_model(self, model: Model, model_directory: Path) -> str:
        """Log `model`, which is saved in `model_directory`, and return its URI for `mlflow models serve`."""
        self.log_used_settings(model)
        self.log_training_curves(model)
        client = self._client
        logged_model = client.create_logged_model(
            self._experiment_id,
            format_model_name(self._name),
            source_run_id=self.id,
            tags={"digest": compute_model_digest(model_directory)},
            params=self._logged_parameters,
        )
        self._model_id = model_id = logged_model.model_id
        client.log_model_artifacts(model_id, str(model_directory))
        with TemporaryDirectory() as metadata_directory:
            _write_model_metadata(model, Path(metadata_directory))
            client.log_model_artifacts(model_id, metadata_directory)
        client.finalize_logged_model(model_id, "READY")
        client.log_outputs(self.id, [LoggedModelOutput(model_id, 0)])
        return logged_model.model_uri

    def log_reused_model(self, model: Model, model_directory: Path) -> None:
        """Log the settings of a model that this run loaded. If the experiment has it, link it and its source run."""
        self.log_used_settings(model)
        query = f"tags.digest = '{compute_model_digest(model_directory)}'"
        for logged_model in self._client.search_logged_models([self._experiment_id], query, max_results=1):
            self._model_id = logged_model.model_id
            self._client.log_inputs(self.id, models=[LoggedModelInput(logged_model.model_id)])
            if logged_model.source_run_id:
                self._link_run(logged_model.source_run_id, "model_run", "The model was fitted by")

    def mark_partial(self, node_names: list[str]) -> None:
        """Record that only `node_names` ran, so that a query can exclude scores that repeat an earlier run's."""
        self._client.set_tag(self.id, "partial", "true")
        self._extend_description(f"Only these nodes ran: `{', '.join(node_names)}`." if node_names else "No node ran.")

    def add_visual_prompts_link(self, version: str) -> None:
        """Link to the run that created `version` of the visual prompts, if it is in this experiment."""
        query = f"params.visual_prompts_version = '{version}' and tags.pipeline != 'fewshot'"
        for source_run in self._client.search_runs(
            [self._experiment_id], query, max_results=1, order_by=["start_time"]
        ):
            self._link_run(source_run.info.run_id, "visual_prompts_run", "The visual prompts were created by")

    def get_child_environment(self) -> dict[str, str]:
        """Return the environment variables that make another process's runs children of this run."""
        return {
            "MLFLOW_TRACKING_URI": self._tracking_uri,
            "MLFLOW_EXPERIMENT_NAME": self._client.get_experiment(self._experiment_id).name,
            "MLFLOW_RUN_CONTEXT": json.dumps({_PARENT_RUN_TAG: self.id}),
        }

    def attach_children(self, run_ids: Iterable[str]) -> None:
        """Make this run the parent of `run_ids`. Runs that are not in the database are skipped."""
        for run_id in run_ids:
            with suppress(MlflowException):
                self._client.set_tag(run_id, _PARENT_RUN_TAG, self.id)

    def _find_varying_keys(self, name: RunName, tags: Mapping[str, str]) -> set[str]:
        """Return the keys of `name` that have another value in a recent run of the same pipeline and parent."""
        query = " and ".join(f"tags.`{key}` = '{tags[key]}'" for key in ("pipeline", _PARENT_RUN_TAG) if key in tags)
        recent_runs = self._client.search_runs([self._experiment_id], query, max_results=_COMPARED_RUN_COUNT)
        values = {key: str(value) for key, value in self._requested_parameters.items() if value is not None}
        return {key for key in name.parts if any(run.data.params.get(key) != values.get(key) for run in recent_runs)}

    def _link_run(self, run_id: str, tag: str, phrase: str) -> None:
        link = f"#/experiments/{self._experiment_id}/runs/{run_id}?workflowType=machine_learning"
        self._client.set_tag(self.id, tag, run_id)
        self._extend_description(f"{phrase} [this run]({link}).")

    def _extend_description(self, paragraph: str) -> None:
        self._description_paragraphs.append(paragraph)
        self._client.set_tag(self.id, _DESCRIPTION_TAG, "\n\n".join(self._description_paragraphs))

    def _mark_orphaned_runs_killed(self) -> None:
        """Set the status KILLED on each RUNNING run whose liveness lock no process holds."""
        for lock_path in self._lock_directory.glob("*.run"):
            run_id = lock_path.stem
            try:
                with FileLock(lock_path, timeout=0):
                    query = f"attributes.run_id = '{run_id}' and attributes.status = 'RUNNING'"
                    if self._client.search_runs([self._experiment_id], query):
                        self._client.set_terminated(run_id, "KILLED")
            except Timeout:
                continue
            lock_path.unlink(missing_ok=True)


def log_fit(
    model: Model, settings: Settings, examples: Examples, table_path: Path | None, output_directory: Path
) -> str:
    """Log the result of `vpt fit` as a finished run, and return the model's URI.

    `settings` are the requested ones. `table_path` is the source of `examples`, and is None for zero-shot.
    """
    dataset = format_filename(table_path.name) if table_path else "class names"
    model_name = format_filename(output_directory.resolve().name)
    name = create_fit_name(settings, model.settings.method, dataset, model_name)
    run = TrackedRun(name, {"dataset": dataset, "out": model_name, **get_used_settings(model)}, {"pipeline": "fit"})
    if table_path:
        run.log_dataset(dataset, table_path.absolute(), Corpus(model.fitted_classes, examples))
    # The user's output directory may hold unrelated files, so a fresh copy is uploaded.
    with TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        save_model(model, ModelOutput(model_directory, "fit"))
        model_uri = run.log_model(model, model_directory)
    if estimate := model.report.estimate:
        run.log_scores({"val_accuracy": estimate.accuracy, "val_majority_accuracy": estimate.majority_accuracy})
    run.finish("FINISHED")
    return model_uri


def _get_tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('mlflow.db').resolve()}"


def _create_lock_directory() -> Path:
    directory = get_state_directory() / "runs" / hash_values(_get_tracking_uri())[:16]
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _write_model_metadata(model: Model, directory: Path) -> None:
    """Write the files in which MLflow finds a logged model's signature and Python environment."""
    columns = get_prediction_columns(len(model.class_names), model.settings.task)
    # With an input schema, MLflow would drop or reorder columns before the model identifies the text column.
    signature = ModelSignature(outputs=Schema([ColSpec(_get_column_type(column), column) for column in columns]))
    flavor = MLMODEL["flavors"]["python_function"] | {"env": {"virtualenv": "python_env.yaml"}}
    python_environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    files = {
        "MLmodel": yaml.safe_dump({"flavors": {"python_function": flavor}, "signature": signature.to_dict()}),
        "python_env.yaml": yaml.safe_dump(python_environment),
        "requirements.txt": _format_requirements(),
    }
    for filename, content in files.items():
        (directory / filename).write_text(content, "utf-8")


def _format_requirements() -> str:
    """Return a requirements file that pins the installed version of each required dependency."""
    package_version = metadata.version(_DISTRIBUTION_NAME)
    lines = [f"# Also install {_DISTRIBUTION_NAME} {package_version} from its repository; it is not on PyPI."]
    for requirement in metadata.requires(_DISTRIBUTION_NAME) or ():
        if "extra ==" not in requirement:
            name = re.split(r"[^\w.-]", requirement)[0]
            lines.append(f"{name}=={metadata.version(name)}")
    return "\n".join(lines) + "\n"


def _get_column_type(column: str) -> str:
    if "confidence" in column:
        return "double"
    return "boolean" if column in BOOLEAN_COLUMNS else "string"
