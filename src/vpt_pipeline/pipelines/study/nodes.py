"""Nodes that measure the study's datasets, run its unfinished cells, and record each cell's result."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.persistence import get_used_settings
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.methods import get_method
from vpt_pipeline.storage.hashing import hash_values
from vpt_pipeline.study.dataset_statistics import StatisticsOrError, compute_dataset_statistics
from vpt_pipeline.study.design import COMPARISON_EXHIBIT, Study
from vpt_pipeline.study.grid_scores import collect_point_scores
from vpt_pipeline.study.plan import StudyPlan, estimate_hours
from vpt_pipeline.study.report import check_report_writable
from vpt_pipeline.study.results import CellResult, load_cell_results
from vpt_pipeline.study.scores import aggregate_scores
from vpt_pipeline.tracking.runs import TrackedRun

logger = logging.getLogger(__name__)

_CELL_METRICS = ("test_accuracy", "test_majority_accuracy", "test_macro_f1", "test_rows", "val_accuracy")
_RECORDED_SETTINGS = ("alpha", "prompt_length", "tuning.steps", "tuning.learning_rate")
_MAX_LISTED_ERRORS = 3
_MAX_METRIC_LABEL_CHARACTERS = 200  # MLflow allows 250 in a metric's name


def describe_datasets(study: Study) -> dict[str, StatisticsOrError]:
    return {
        dataset: compute_dataset_statistics(study, study.get_settings({"dataset": dataset}))
        for dataset in study.design.all_datasets
    }


def run_cells(plan: StudyPlan, parent_run: TrackedRun) -> tuple[dict[str, CellResult], dict[str, str]]:
    """Run the selected cells and contact sheets that are not finished, unless `study.run` is false.

    Return all stored results by cell key, and error messages by cell key, exhibit name or dataset name.
    """
    study_settings = plan.study.get_settings().study
    output_directory = Path(study_settings.out)
    selection = plan.selection
    failures = {dataset: error for dataset, error in plan.dataset_errors.items() if dataset in selection.datasets}
    if failures and failures.keys() == selection.datasets:
        raise VptError(format_list(failures.values(), _MAX_LISTED_ERRORS))
    check_report_writable(plan)

    finished = {key: result for key, result in load_cell_results(output_directory).items() if key in plan.cells}
    pending_cells = [cell for key, cell in plan.cells.items() if key in selection.cell_keys and key not in finished]
    pending_sheets = {
        name: sheet
        for name, sheet in plan.get_contact_sheets().items()
        if name in selection.exhibits and not sheet.path.exists()
    }
    logger.info(
        "%d of %d cells are finished, and %d are pending. Estimated time on two CPU cores: %.1f hours.",
        len(finished),
        len(plan.cells),
        len(pending_cells),
        estimate_hours(pending_cells),
    )
    if study_settings.run:
        parent_run.attach_children(result["mlflow_run"] for result in finished.values())
        if pending_cells or pending_sheets:
            from vpt_pipeline.pipelines.study.execution import execute_on_cluster  # imports Dask

            failures |= execute_on_cluster(plan.study, pending_cells, pending_sheets, parent_run)
    results = load_cell_results(output_directory)
    parent_run.log_metrics(compute_comparison_metrics(plan, results))
    return results, failures


def compute_comparison_metrics(plan: StudyPlan, results: Mapping[str, CellResult]) -> dict[str, float]:
    """Return the mean and standard deviation over seeds of each point of a comparison, by MLflow metric name.

    The values are fractions, like the cells' own metrics. The result is empty if the study is not a comparison.
    """
    if not (grid := plan.study.grid):
        return {}
    scores = list(aggregate_scores(plan, COMPARISON_EXHIBIT, results, {}))
    metrics: dict[str, float] = {}
    for entry in collect_point_scores(grid, plan.ignored_axes, scores):
        percentages = {
            "test_accuracy_mean": entry.score.accuracy,
            "test_accuracy_std": entry.score.deviation,
            "val_accuracy_mean": entry.score.val_accuracy,
            "val_accuracy_std": entry.score.val_deviation,
        }
        label = _format_metric_label(entry.point.name)
        metrics |= {f"{name}/{label}": value / 100 for name, value in percentages.items() if value is not None}
    return metrics


def _format_metric_label(point_name: str) -> str:
    """Return `point_name` in the characters that MLflow accepts. If any are lost, a hash keeps the label unique."""
    label = point_name.replace("=", " ")
    valid_label = re.sub(r"[^\w.\- ]+", "_", label)[:_MAX_METRIC_LABEL_CHARACTERS].rstrip(".")
    return label if valid_label == label else f"{valid_label} {hash_values(point_name)[:6]}"


def finish_study(report_path: Path, failures: dict[str, str]) -> None:
    """Log `report_path`, and raise `VptError` if there are `failures`. This node runs after the report is saved."""
    logger.info("report: %s", report_path)
    if failures:
        errors = format_list(dict.fromkeys(failures.values()), _MAX_LISTED_ERRORS)
        raise VptError(f"{len(failures)} task(s) of the study failed. Rerun it to retry only those. {errors}")


def create_cell_result(metrics: dict[str, Any], model: Model, run: TrackedRun) -> CellResult:
    """Return the used settings, metrics, MLflow run ID and hardware description to store for a finished cell."""
    from vpt_pipeline.encoders.devices import describe_hardware

    uses_int8 = any(map(model.featurizer.uses_int8, model.featurizer.encoders))
    return {
        **_get_recorded_settings(model),
        **{name: metrics[name] for name in _CELL_METRICS},
        "mlflow_run": run.id,
        "hardware": describe_hardware(model.settings.compute, uses_int8),
    }


def _get_recorded_settings(model: Model) -> dict[str, Any]:
    """Return the values that fitting used, for each of `_RECORDED_SETTINGS` that the model's method has.

    A setting that this configuration does not use, such as a zero-shot cell's `tuning.steps`, is 0.
    """
    section_settings = get_method(model.settings.method).get_section_settings(model.settings)
    values = get_used_settings(model)
    return {name: values.get(name, 0) for name in _RECORDED_SETTINGS if name in section_settings}
