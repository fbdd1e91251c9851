"""The scores of a grid's points, with each method's best point selected on validation accuracy."""

from dataclasses import dataclass, replace
from typing import Any

from vpt_pipeline.evaluation.reports import TextTable
from vpt_pipeline.study.grid import Grid, GridPoint
from vpt_pipeline.study.scores import MAJORITY_BASELINE, ArmScore, find_baseline_range, format_mean, format_range

ANY_VALUE = "any"  # shown for an axis that the method ignores
# The fields of `ArmScore` in the CSV file.
_SCORE_COLUMNS = (
    *("val_accuracy", "val_deviation", "accuracy", "deviation"),
    *("seeds", "planned_seeds", "rows", "majority_accuracy", "remark", "cells"),
)


@dataclass(frozen=True)
class PointScore:
    point: GridPoint  # has `ANY_VALUE` on the axes that its method ignores
    score: ArmScore
    is_best: bool = False


def collect_point_scores(grid: Grid, ignored_axes: dict[str, set[str]], scores: list[ArmScore]) -> list[PointScore]:
    """Return the scores of the grid's points. Points that differ only in their method's `ignored_axes` are merged."""
    scores_by_arm = {score.arm: score for score in scores}
    point_scores: dict[str, PointScore] = {}
    for point in grid.points:
        merged_point = GridPoint(point.method, point.values | dict.fromkeys(ignored_axes[point.method], ANY_VALUE))
        point_scores.setdefault(merged_point.name, PointScore(merged_point, scores_by_arm[point.name]))

    for method in grid.methods:
        # An unfinished point is excluded, because its mean is over different seeds from the others'.
        val_accuracies = {
            name: entry.score.val_accuracy
            for name, entry in point_scores.items()
            if entry.point.method == method
            and entry.score.val_accuracy is not None
            and entry.score.seeds == entry.score.planned_seeds
        }
        if len(val_accuracies) > 1:
            best_name = max(val_accuracies, key=val_accuracies.__getitem__)  # a tie selects the first point
            point_scores[best_name] = replace(point_scores[best_name], is_best=True)
    return list(point_scores.values())


def build_grid_table(grid: Grid, point_scores: list[PointScore]) -> TextTable:
    """Return a table with one row per point, followed by the majority baseline. A sole method has no column."""
    label_columns = ["method", *grid.axes] if len(grid.methods) > 1 else list(grid.axes)
    table = [[*label_columns, "validation", "test"]]
    for entry in point_scores:
        labels = {"method": entry.point.method} | entry.point.values
        validation = format_mean(entry.score.val_accuracy, entry.score.val_deviation)
        if entry.is_best:
            validation += " (best)"
        table.append([*(labels[column] for column in label_columns), validation, str(entry.score)])
    scores = [entry.score for entry in point_scores]
    if baseline_range := find_baseline_range(scores, scores[0].dataset):
        table.append([MAJORITY_BASELINE, *("" for _ in label_columns), format_range(baseline_range)])
    return table


def build_grid_csv_rows(grid: Grid, point_scores: list[PointScore]) -> list[list[Any]]:
    """Return the header and one row per point, with unformatted numbers."""
    rows: list[list[Any]] = [["method", *grid.axes, "best_on_validation", *_SCORE_COLUMNS]]
    for entry in point_scores:
        score_values = (getattr(entry.score, column) for column in _SCORE_COLUMNS)
        rows.append([entry.point.method, *entry.point.values.values(), entry.is_best, *score_values])
    return rows
