"""The study's figures, as PNG files.

Error bars show the standard deviation over seeds. A dashed line shows a dataset's highest majority baseline.
"""

import textwrap
from typing import TYPE_CHECKING

import numpy as np

from vpt_pipeline.evaluation.figures import plot_pseudo_images, render_as_png
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.visual_prompts import make_visual_prompts
from vpt_pipeline.study.design import Sweep, get_dataset_name
from vpt_pipeline.study.grid import Grid
from vpt_pipeline.study.grid_scores import ANY_VALUE, PointScore
from vpt_pipeline.study.plan import ContactSheet
from vpt_pipeline.study.scores import MAJORITY_BASELINE, ArmScore, find_baseline_range, format_mean

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ACCURACY_LABEL = "test accuracy, %"
_MIN_LOG_SCALE_RATIO = 100  # of a sweep's largest value to its smallest
_ROW_LABEL_WIDTH = 26  # in characters
_COLUMN_LABEL_WIDTH = 18
_CHARACTER_INCHES = 0.09
_LINE_INCHES = 0.22
_MAX_LABEL_CHARACTERS = 40


@render_as_png
def plot_bars(figure: Figure, title: str, scores: list[ArmScore]) -> None:
    """Draw a grouped bar chart, with one group per dataset and one bar per arm."""
    arms = list(dict.fromkeys(score.arm for score in scores))
    datasets = list(dict.fromkeys(score.dataset for score in scores))
    axes = figure.add_subplot(title=title, ylabel=_ACCURACY_LABEL, ylim=(0, 110))
    bar_width = 0.8 / len(arms)
    for arm_index, arm in enumerate(arms):
        arm_scores = [score for score in scores if score.arm == arm]
        positions = np.arange(len(arm_scores)) + (arm_index - (len(arms) - 1) / 2) * bar_width
        accuracies = [score.accuracy or 0 for score in arm_scores]
        deviations = [score.deviation or np.nan for score in arm_scores]
        axes.bar(positions, accuracies, bar_width, yerr=deviations, label=arm)
        for position, score in zip(positions, arm_scores, strict=True):
            label, rotation = (str(score), 90) if score.accuracy is None else (f"{score.accuracy:.1f}", 0)
            label_height = (score.accuracy or 0) + (score.deviation or 0) + 1
            axes.text(position, label_height, label, ha="center", va="bottom", fontsize=8, rotation=rotation)

    baselines = {}  # by dataset index
    for index, dataset in enumerate(datasets):
        if baseline_range := find_baseline_range(scores, dataset):
            baselines[index] = max(baseline_range)
    if baselines:
        centers = np.array(list(baselines))
        heights = list(baselines.values())
        axes.hlines(heights, centers - 0.45, centers + 0.45, colors="0.2", linestyles="dashed", label=MAJORITY_BASELINE)
    axes.set_xticks(range(len(datasets)), [get_dataset_name(dataset) for dataset in datasets])
    figure.legend(loc="outside lower center", ncols=4)


@render_as_png
def plot_sweep(figure: Figure, title: str, sweep: Sweep, setting_label: str, scores: list[ArmScore]) -> None:
    """Draw accuracy against the swept setting, with one curve per dataset."""
    axes = figure.add_subplot(title=title, xlabel=setting_label, ylabel=_ACCURACY_LABEL)
    if min(sweep.values) > 0 and max(sweep.values) >= _MIN_LOG_SCALE_RATIO * min(sweep.values):
        axes.set_xscale("log")
    for dataset in dict.fromkeys(score.dataset for score in scores):
        dataset_scores = [score for score in scores if score.dataset == dataset]
        accuracies = np.array([score.accuracy for score in dataset_scores], float)  # None becomes NaN, a gap
        deviations = [score.deviation or 0 for score in dataset_scores]
        curve, *_ = axes.errorbar(sweep.values, accuracies, deviations, marker="o", label=dataset)
        if baseline_range := find_baseline_range(scores, dataset):
            heights = [max(baseline_range)] * len(sweep.values)
            axes.plot(sweep.values, heights, "--", color=curve.get_color(), label=f"{dataset}, {MAJORITY_BASELINE}")
    axes.set_xticks(sweep.values, [f"{value:g}" for value in sweep.values])
    axes.legend()


@render_as_png
def plot_heat_maps(figure: Figure, grid: Grid, point_scores: list[PointScore]) -> None:
    """Draw validation accuracy above test accuracy, each with its own color scale.

    The grid's last axis is on the columns. A row is one method with one value of each other axis.
    """
    *row_settings, column_setting = grid.axes
    column_values = grid.axes[column_setting]
    rows: dict[tuple[str, ...], list[PointScore]] = {}
    for entry in point_scores:
        values = entry.point.values
        label_parts = [entry.point.method] if len(grid.methods) > 1 or not row_settings else []
        label_parts += [f"{setting}={values[setting]}" for setting in row_settings if values[setting] != ANY_VALUE]
        rows.setdefault(tuple(label_parts), []).append(entry)
    # A method that ignores the last axis has one score, which fills its row.
    matrix = [entries * (len(column_values) // len(entries)) for entries in rows.values()]
    row_labels = ["\n".join(_wrap_label(part, _ROW_LABEL_WIDTH) for part in parts) for parts in rows]
    column_labels = [_wrap_label(value, _COLUMN_LABEL_WIDTH) for value in column_values]

    row_label_width, row_label_height = _measure_labels(row_labels)
    column_label_width, column_label_height = _measure_labels(column_labels)
    width = 0.4 + row_label_width + max(0.85, column_label_width) * len(column_values)
    panel_height = 0.9 + column_label_height + max(0.55, row_label_height) * len(rows)
    figure.set_size_inches(max(4, width), 2 * panel_height)
    panels = figure.subplots(2, gridspec_kw={"hspace": 0.4 / panel_height})
    for axes, split_name in zip(panels, ("Validation", "Test"), strict=True):
        _draw_heat_map(axes, matrix, is_validation=split_name == "Validation")
        axes.set_title(f"{split_name} accuracy, %", loc="left")
        axes.set_xlabel(column_setting)
        axes.set_xticks(range(len(column_labels)), column_labels)
        axes.set_yticks(range(len(row_labels)), row_labels)


def _draw_heat_map(axes: Axes, matrix: list[list[PointScore]], is_validation: bool) -> None:
    """Draw each point's mean and standard deviation. A point without a score is blank, and a best one is outlined."""
    from matplotlib.patches import Rectangle

    def get_statistics(score: ArmScore) -> tuple[float | None, float | None]:
        return (score.val_accuracy, score.val_deviation) if is_validation else (score.accuracy, score.deviation)

    means = np.array([[get_statistics(entry.score)[0] for entry in entries] for entries in matrix], float)
    image = axes.imshow(means, cmap="Blues", aspect="auto")
    for (row_index, column_index), accuracy in np.ndenumerate(means):
        entry = matrix[row_index][column_index]
        if np.isnan(accuracy):
            label, color = str(entry.score) if entry.score.accuracy is None else "none", "0.4"
        else:
            label = format_mean(*get_statistics(entry.score)).replace(" ± ", "\n± ")
            color = "white" if np.asarray(image.norm(accuracy)) > 0.6 else "black"
        axes.text(column_index, row_index, label, ha="center", va="center", color=color)
        if entry.is_best:
            corner = column_index - 0.5, row_index - 0.5
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, color="C1", linewidth=3, clip_on=False, zorder=3))


def _wrap_label(label: str, line_width: int) -> str:
    """Wrap `label`, eliding the middle of a long one. Paths and model names often differ only at the end."""
    if len(label) > _MAX_LABEL_CHARACTERS:
        half_length = _MAX_LABEL_CHARACTERS // 2
        label = f"{label[:half_length]}...{label[-half_length:]}"
    return textwrap.fill(label, line_width if label.isascii() else line_width // 2 + 1)


def _measure_labels(labels: list[str]) -> tuple[float, float]:
    """Return the approximate width and height, in inches, that fit each of `labels`."""
    lines = [line for label in labels for line in label.splitlines()]
    character_count = max(len(line) * (1 if line.isascii() else 2) for line in lines)
    return _CHARACTER_INCHES * character_count, _LINE_INCHES * max(len(label.splitlines()) for label in labels)


def plot_contact_sheet(sheet: ContactSheet) -> bytes:
    """Invert the sheet's class names, and draw the resulting pseudo images."""
    prompts = make_visual_prompts(create_backbone(sheet.settings), sheet.class_names, sheet.settings.inversion)
    return plot_pseudo_images(prompts.final_cosines, prompts.images)
