"""Figures rendered to PNG bytes, in a font that has Chinese glyphs. matplotlib is imported on first use."""

import io
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache, wraps
from importlib.metadata import distribution
from typing import TYPE_CHECKING, Any, Concatenate

import numpy as np

from vpt_pipeline.encoders.tokenization import count_common_prefix
from vpt_pipeline.evaluation.metrics import EvaluationResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FIGURE_CLASSES = 120
MAX_LEGEND_CLASSES = 10
MAX_ANNOTATED_CLASSES = 20  # a larger confusion matrix has smaller cells, without counts
# The widths of class names, in half-width characters.
MAX_NAME_WIDTH = 30
MAX_IMAGE_TITLE_WIDTH = 18


def render_as_png[**Parameters](draw: Callable[Concatenate[Figure, Parameters], None]) -> Callable[Parameters, bytes]:
    """Decorate `draw` so that it receives a new figure as its first argument, and returns the figure as PNG bytes."""

    @wraps(draw)
    def render(*args: Parameters.args, **kwargs: Parameters.kwargs) -> bytes:
        import matplotlib
        from matplotlib.figure import Figure

        # With parse_math, a class name such as $5-$10 would be parsed as a formula.
        style: Any = {"font.family": ["DejaVu Sans", _register_chinese_font()], "text.parse_math": False}
        buffer = io.BytesIO()
        with matplotlib.rc_context(style), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # neither font has all emoji
            figure = Figure(figsize=(7, 4), layout="constrained")
            draw(figure, *args, **kwargs)
            figure.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()

    return render


@render_as_png
def plot_pseudo_images(figure: Figure, similarities: dict[str, float], images: np.ndarray) -> None:
    """Plot a grid of the classes' pseudo images. `similarities` maps each class name to its image's cosine with it."""
    shown_classes = list(similarities.items())[:MAX_FIGURE_CLASSES]
    column_count = math.ceil(math.sqrt(1.8 * len(shown_classes)))
    row_count = math.ceil(len(shown_classes) / column_count)
    figure.set_layout_engine(None)
    height = max(1.9 * row_count + 0.4, 1.6 * max(column_count, 3) / 1.5)
    figure.set_size_inches(1.5 * height, height)  # Kedro-Viz stretches every preview to this aspect ratio
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.75 / figure.get_figheight(), 0.08, 0.28)
    subset_suffix = _describe_class_subset(len(shown_classes), len(similarities))
    figure.suptitle(f"Pseudo images and their cosine with the name{subset_suffix}")
    short_names = shorten_names([name for name, _ in shown_classes], MAX_IMAGE_TITLE_WIDTH)
    for index, (_, similarity) in enumerate(shown_classes):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.imshow(images[index])
        axes.set_title(f"{short_names[index]} {similarity:.2f}", fontsize=9)
        axes.set_axis_off()


@render_as_png
def plot_inversion_curves(figure: Figure, class_names: list[str], curves: np.ndarray) -> None:
    """Plot the [classes, steps] cosine similarities between each pseudo image and its class name."""
    axes = figure.add_subplot(title="Inversion", xlabel="step", ylabel="cosine of image and class name")
    if len(class_names) <= MAX_LEGEND_CLASSES:
        axes.legend(axes.plot(curves.T), shorten_names(class_names), ncols=2)
    else:
        axes.plot(curves.T, color="0.75", linewidth=0.6)
        axes.legend(axes.plot(curves.mean(axis=0)), [f"mean of {len(class_names)} classes"])


@render_as_png
def plot_training_curve(figure: Figure, history: Sequence[dict[str, float]]) -> None:
    """Plot the loss and the validation accuracy at each step of `history`, and mark the selected step."""
    if not history:
        figure.set_size_inches(7, 1)
        figure.text(0.5, 0.5, "This run took no gradient steps.", ha="center", va="center")
        return
    steps = [metrics["step"] for metrics in history]
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    for axes, key, label, color in (
        (loss_axes, "train_loss", "training", "C0"),
        (loss_axes, "val_loss", "validation", "C1"),
        (accuracy_axes, "val_accuracy", "validation", "C1"),
    ):
        if key in history[0]:
            axes.plot(steps, [metrics[key] for metrics in history], label=label, color=color)
    if "val_accuracy" in history[0]:
        best_step = max(history, key=lambda metrics: (metrics["val_accuracy"], -metrics["val_loss"]))["step"]
        accuracy_axes.axvline(best_step, color="0.4", linestyle=":", label=f"selected: step {best_step}")
        accuracy_axes.legend()
    loss_axes.set(title="Cross-entropy", xlabel="step")
    accuracy_axes.set(title="Accuracy", xlabel="step")
    loss_axes.legend()


@render_as_png
def plot_confusion_matrix(figure: Figure, result: EvaluationResult, excluded_labels: Collection[str] = ()) -> None:
    """Plot the row-normalized confusion matrix of the `MAX_FIGURE_CLASSES` classes with the most errors."""
    is_included = np.array([name not in excluded_labels for name in result.classes])
    class_names = [name for name in result.classes if name not in excluded_labels]
    counts = result.confusion_matrix[np.ix_(is_included, is_included)]
    error_counts = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    class_indices = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_FIGURE_CLASSES])
    fractions = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[np.ix_(class_indices, class_indices)]
    names = shorten_names([class_names[index] for index in class_indices])
    is_annotated = len(names) <= MAX_ANNOTATED_CLASSES

    font_size = 10 if is_annotated else 6.5
    name_inches = max(map(_measure_width, names)) * font_size / 130
    height = 2.4 + name_inches + len(names) * (0.36 if is_annotated else 0.11)
    figure.set_size_inches(height + 1, height)
    title = f"Confusion matrix{_describe_class_subset(len(names), len(counts))}"
    axes = figure.add_subplot(title=title, xlabel="predicted", ylabel="label")
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="fraction of the label's rows", shrink=0.6)
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=font_size)
    axes.set_yticks(range(len(names)), names, fontsize=font_size)
    if is_annotated:
        for row_index, column_index in np.argwhere(fractions).tolist():
            color = "white" if fractions[row_index, column_index] > 0.5 else "black"
            count = counts[class_indices[row_index], class_indices[column_index]]
            axes.text(column_index, row_index, str(count), ha="center", va="center", color=color, fontsize=8)


@render_as_png
def plot_reliability_diagram(figure: Figure, result: EvaluationResult) -> None:
    """Plot accuracy against mean confidence for each confidence bin, annotated with its example count."""
    confidence, accuracy, counts = result.compute_reliability_curve().T
    figure.set_size_inches(5, 4.6)
    axes = figure.add_subplot(title="Reliability diagram, with rows per bin", xlabel="confidence", ylabel="accuracy")
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    axes.plot(confidence, accuracy, marker="o")
    for x, y, count in zip(confidence, accuracy, counts, strict=True):
        label = f"{count:,.0f}" if count < 10_000 else f"{count / 1000:.0f}k"  # a wider label would overlap the next
        axes.annotate(label, (x, y), (4, -12), textcoords="offset points", fontsize=8)


@cache
def _register_chinese_font() -> str:
    """Add Noto Sans CJK from the mplfonts package to matplotlib's fonts, and return its family name."""
    from matplotlib import font_manager

    path = str(distribution("mplfonts").locate_file("mplfonts/fonts/NotoSansCJKsc-Regular.otf"))
    font_manager.fontManager.addfont(path)
    return font_manager.FontProperties(fname=path).get_name()


def shorten_names(names: Sequence[str], max_width: int = MAX_NAME_WIDTH) -> list[str]:
    """Return `names` abbreviated to `max_width` half-width characters, or more if needed to keep them distinct.

    An abbreviation keeps the name's start, and the characters from each index at which another name diverges from it.
    """
    return [_shorten_name(name, names, max_width) for name in names]


def _shorten_name(name: str, names: Sequence[str], max_width: int) -> str:
    divergence_indices = {0} | {count_common_prefix(name, other) for other in names if other != name}
    short_name = name
    for segment_length in range(max_width, 0, -1):
        if _measure_width(short_name) <= max_width:
            break
        kept_indices: set[int] = set()
        for index in divergence_indices:
            word_start = len(re.sub(r"[A-Za-z0-9]{1,8}\Z", "", name[:index]))
            kept_indices.update(range(word_start, index + segment_length))
        characters = (character if index in kept_indices else "…" for index, character in enumerate(name))
        short_name = re.sub("…+", "…", "".join(characters))
    return short_name


def _measure_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _describe_class_subset(shown_count: int, class_count: int) -> str:
    """Return a title suffix if only some classes are shown, and otherwise an empty string."""
    return f" ({shown_count} of {class_count:,} classes)" if shown_count < class_count else ""
