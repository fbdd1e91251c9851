"""Aggregate cell results over seeds, and tabulate them beside the published values."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import mean, stdev

from vpt_pipeline.evaluation.reports import TextTable
from vpt_pipeline.study.design import Exhibit, StudyDesign, get_dataset_name
from vpt_pipeline.study.plan import StudyPlan
from vpt_pipeline.study.results import CellResult

MAJORITY_BASELINE = "majority baseline"
NOT_RUN = "not run"
FAILED = "failed"
_MEAN = "mean"  # a column header, and the key of a published mean in study.yml
_STATISTICS_COLUMNS = ("classes", "train", "validation", "test")  # also the keys of the published values


@dataclass(frozen=True)
class ArmScore:
    """The test accuracy of one arm on one dataset. The field names are the columns of the exhibit's CSV file."""

    arm: str
    dataset: str
    accuracy: float | None  # the mean over seeds, in percent; None if no cell is finished
    deviation: float | None  # the sample standard deviation over seeds
    seeds: int  # the number of finished cells
    planned_seeds: int
    rows: int | None  # the size of the test set
    paper: str  # the published value
    remark: str  # the first error message, or the reason why the arm is skipped
    cells: str  # the space-separated keys of the finished cells in cells.jsonl
    majority_accuracy: float | None  # in percent, on the same test rows; None for results of earlier releases
    val_accuracy: float | None  # like `accuracy`, on the validation examples; None for zero-shot
    val_deviation: float | None

    def __str__(self) -> str:
        if self.accuracy is None:
            return FAILED if self.remark.startswith(FAILED) else NOT_RUN
        return f"{format_mean(self.accuracy, self.deviation)} ({self.seeds} × {self.rows:,})"


def aggregate_scores(
    plan: StudyPlan, exhibit_name: str, results: Mapping[str, CellResult], failures: Mapping[str, str]
) -> Iterator[ArmScore]:
    """Yield the score of each arm of the exhibit on each of its datasets."""
    design = plan.study.design
    exhibit = design.exhibits[exhibit_name]
    for arm in exhibit.all_arms:
        for dataset in design.get_datasets(exhibit):
            arm_cells = plan.arm_cells[exhibit_name, arm, dataset]
            finished = {key: results[key] for key in arm_cells.keys if key in results}
            accuracy, deviation = _summarize_metric(finished.values(), "test_accuracy")
            val_accuracy, val_deviation = _summarize_metric(finished.values(), "val_accuracy")
            errors = [failures[key] for key in arm_cells.keys if key in failures]
            # All seeds have the same test rows, so any result gives their count and their majority baseline.
            row_counts = (result["test_rows"] for result in finished.values())
            baselines = (
                100 * result["test_majority_accuracy"]
                for result in finished.values()
                if "test_majority_accuracy" in result
            )
            yield ArmScore(
                arm=arm,
                dataset=dataset,
                accuracy=accuracy,
                deviation=deviation,
                seeds=len(finished),
                planned_seeds=len(arm_cells.keys),
                rows=next(row_counts, None),
                paper=str(exhibit.paper.get(arm, {}).get(design.get_published_dataset(dataset), "")),
                remark=f"{FAILED}: {errors[0]}" if errors else arm_cells.skip_reason,
                cells=" ".join(finished),
                majority_accuracy=next(baselines, None),
                val_accuracy=val_accuracy,
                val_deviation=val_deviation,
            )


def build_score_table(design: StudyDesign, exhibit: Exhibit, scores: list[ArmScore]) -> TextTable:
    """Return a table with one row per arm, each followed by its published values if any, and the majority baseline.

    With several datasets, the last column is the mean. It is blank for a row that lacks a dataset.
    """
    datasets = design.get_datasets(exhibit)
    has_mean_column = len(datasets) > 1
    header = [
        design.get_setting_label(exhibit.sweep.setting) if exhibit.sweep else "",
        *map(get_dataset_name, datasets),
    ]
    table = [[*header, _MEAN] if has_mean_column else header]
    for arm in exhibit.all_arms:
        arm_scores = [score for score in scores if score.arm == arm]
        measured_values = [str(score) for score in arm_scores]
        published_values = [score.paper for score in arm_scores]
        if has_mean_column:
            measured_values.append(_format_measured_mean(arm_scores))
            published_values.append(_format_published_mean(exhibit, arm, published_values))
        table.append([arm, *measured_values])
        if any(published_values):
            table.append([f"{arm} ({exhibit.published_by})", *published_values])

    baseline_ranges = [find_baseline_range(scores, dataset) for dataset in datasets]
    if known_ranges := [bounds for bounds in baseline_ranges if bounds]:
        if has_mean_column:
            mean_range = mean(low for low, _ in known_ranges), mean(high for _, high in known_ranges)
            baseline_ranges.append(mean_range if all(baseline_ranges) else None)
        table.append([MAJORITY_BASELINE, *map(format_range, baseline_ranges)])
    return table


def build_statistics_table(plan: StudyPlan, exhibit: Exhibit) -> TextTable:
    """Return a table of each dataset's class count and split sizes, followed by the published values if any."""
    design = plan.study.design
    table = [["dataset", *_STATISTICS_COLUMNS]]
    for dataset in design.datasets:
        statistics = plan.dataset_statistics[dataset]
        if isinstance(statistics, str):
            table.append([dataset, *("not loaded" for _ in _STATISTICS_COLUMNS)])
        else:
            counts = statistics.class_count, statistics.train_count, statistics.validation_count, statistics.test_count
            table.append([dataset, *(f"{count:,}" for count in counts)])
        published_dataset = design.get_published_dataset(dataset)
        if published_counts := exhibit.paper.get(published_dataset):
            values = (f"{published_counts[column]:,}" for column in _STATISTICS_COLUMNS)
            table.append([f"{published_dataset} (paper)", *values])
    return table


def find_baseline_range(scores: list[ArmScore], dataset: str) -> tuple[float, float] | None:
    """Return the lowest and highest majority baseline on `dataset`. They differ if the arms' `test_rows` do."""
    baselines = [score.majority_accuracy for score in scores if score.dataset == dataset and score.majority_accuracy]
    return (min(baselines), max(baselines)) if baselines else None


def format_mean(accuracy: float | None, deviation: float | None) -> str:
    """Return "MEAN ± DEVIATION", only the mean for one seed, or "" if there is no mean."""
    return " ± ".join(f"{value:.1f}" for value in (accuracy, deviation) if value is not None)


def format_range(bounds: tuple[float, float] | None) -> str:
    """Return "LOW to HIGH", one number if both round to the same value, or "" for None."""
    return " to ".join(dict.fromkeys(f"{bound:.1f}" for bound in bounds or ()))


def _summarize_metric(results: Iterable[CellResult], metric: str) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation of `metric` in percent, over the results that have it."""
    values = [100 * result[metric] for result in results if result.get(metric) is not None]
    return mean(values) if values else None, stdev(values) if len(values) > 1 else None


def _format_measured_mean(arm_scores: list[ArmScore]) -> str:
    accuracies = [score.accuracy for score in arm_scores if score.accuracy is not None]
    return f"{mean(accuracies):.1f}" if len(accuracies) == len(arm_scores) else ""


def _format_published_mean(exhibit: Exhibit, arm: str, published_values: list[str]) -> str:
    """Return the mean of values such as "74.73 ± 0.90". If one is missing, return the published mean, if any."""
    if all(published_values):
        return f"{mean(float(value.split()[0]) for value in published_values):.2f}"
    return str(exhibit.paper.get(arm, {}).get(_MEAN, ""))
