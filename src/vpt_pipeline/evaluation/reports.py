"""Report rendering: the evaluation report as text and HTML, and tables as Markdown and LaTeX."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from vpt_pipeline.errors import format_list
from vpt_pipeline.evaluation import figures
from vpt_pipeline.evaluation.error_analysis import group_errors_by_class, rank_errors
from vpt_pipeline.evaluation.metrics import (
    EvaluationResult,
    compute_majority_accuracy,
    compute_wilson_interval,
    describe_accuracy,
    describe_task_scores,
)
from vpt_pipeline.tables.provenance import MIN_SAMPLE_ROWS

TextTable = list[list[str]]  # the first row is the header

MAX_CONFIDENT_ERRORS = 10
MAX_CONFUSED_PAIRS = 15
# Every error is listed, so with many errors the excerpts are shortened to keep the page small.
MAX_TOTAL_EXCERPT_CHARACTERS = 8_000_000
MIN_EXCERPT_CHARACTERS = 60
MAX_EXCERPT_CHARACTERS = 300
MARKDOWN_SPECIAL_PATTERN = r"[\\|`*<\[&]|\b_|_\b"
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "[": "{[}",
    "*": "{*}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
}


@dataclass(frozen=True)
class EvaluationReport:
    """A model's results on a labelled table, for the terminal and for a self-contained HTML page."""

    model_name: str  # its directory and method
    table_name: str
    result: EvaluationResult
    texts: list[str]
    row_numbers: list[int]
    unknown_labels: dict[str, list[int]]  # label that is not a class of the model -> its row numbers
    training_overlap_count: int  # texts that are also training texts
    truncated_count: int
    length_setting: str  # the setting that limits the text length
    notes: list[str]  # on how the table was parsed
    is_sampled: np.ndarray  # whether each row of `result` belongs to a random sample

    def summarize(self) -> dict[str, Any]:
        """Return the result's metrics, with a confidence interval only if all rows are a random sample.

        Macro-F1 excludes unknown labels, so that one mistyped label does not have the weight of a class.
        """
        f1_scores = [scores["f1"] for scores in self.rank_classes_by_f1()]
        summary = self.result.summarize() | {"macro_f1": float(np.mean(f1_scores))}
        if not self.is_sampled.all():
            summary["accuracy_interval"] = None
        return summary

    def format_lines(self) -> Iterator[str]:
        """Yield the lines that `vpt evaluate` prints."""
        yield from self.notes
        summary = self.summarize()
        yield f"Accuracy {describe_accuracy(summary)}; macro-F1 {summary['macro_f1']:.1%}."
        yield from describe_task_scores(summary)
        coverage_line = f"{summary['sure_share']:.1%} of the rows are not flagged as unsure"
        coverage_line += f"; their accuracy is {summary['sure_accuracy']:.1%}." if summary["sure_share"] else "."
        if "other_rows" in summary:
            coverage_line += " An out-of-scope row among them counts as an error."
        yield coverage_line
        yield f"Expected calibration error {summary['calibration_error']:.3f}."
        yield from self.format_warnings()

    def format_warnings(self) -> Iterator[str]:
        """Yield a line for each property of the table that may bias the metrics."""
        if unsampled_count := int((~self.is_sampled).sum()):
            yield f"{unsampled_count:,} of these rows are not a random sample, so the scores may be biased either way."
            is_correct = self.result.is_correct[self.is_sampled]
            if len(is_correct) >= MIN_SAMPLE_ROWS:
                sample_summary = {
                    "rows": len(is_correct),
                    "accuracy": is_correct.mean(),
                    "accuracy_interval": compute_wilson_interval(int(is_correct.sum()), len(is_correct)),
                    "majority_accuracy": compute_majority_accuracy(self.result.targets[self.is_sampled]),
                }
                yield f"On the other rows the accuracy is {describe_accuracy(sample_summary)}."
        if self.training_overlap_count:
            yield f"{self.training_overlap_count:,} of these texts are training texts, so the scores are optimistic."
        if self.unknown_labels:
            labels = (f"{label} (row {format_list(numbers, 5)})" for label, numbers in self.unknown_labels.items())
            yield (
                f"The model has no class {format_list(labels)}. "
                "Those rows count as errors, and macro-F1 excludes those labels."
            )
        if self.truncated_count:
            yield f"{self.truncated_count:,} texts were longer than {self.length_setting}, and were truncated."

    def rank_classes_by_f1(self) -> list[dict[str, Any]]:
        """Return the scores of the model's classes by ascending F1 and then descending support, zero support last."""
        class_scores = [row for row in self.result.compute_class_scores() if row["class"] not in self.unknown_labels]
        return sorted(class_scores, key=lambda scores: (not scores["rows"], scores["f1"], -scores["rows"]))

    def find_scope_errors(self) -> dict[str, list[int]]:
        """Return the indices into `texts` of each kind of out-of-scope error, if the table has out-of-scope rows."""
        result = self.result
        if not len(result.out_of_scope_rejected):
            return {}
        out_of_scope_indices = np.setdiff1d(np.arange(len(self.texts)), result.row_indices)
        errors = {
            "Out of scope, but not flagged": out_of_scope_indices[~result.out_of_scope_rejected].tolist(),
            "In scope, but flagged": result.row_indices[result.in_scope_rejected].tolist(),
        }
        return {title: indices for title, indices in errors.items() if indices}

    def render_html(self) -> str:
        """Return the report page, with its figures embedded."""
        result = self.result
        error_groups = group_errors_by_class(result)
        scope_errors = self.find_scope_errors()
        listed_count = sum(len(group.indices) for groups in error_groups.values() for group in groups)
        listed_count += sum(map(len, scope_errors.values()))
        excerpt_length = MAX_TOTAL_EXCERPT_CHARACTERS // max(listed_count, 1)
        return render_template(
            "evaluation.html",
            report=self,
            result=result,
            summary=self.summarize(),
            classes=self.rank_classes_by_f1(),
            error_groups=error_groups,
            scope_errors=scope_errors,
            confident_errors=rank_errors(result, self.unknown_labels)[:MAX_CONFIDENT_ERRORS].tolist(),
            excerpt_length=min(max(excerpt_length, MIN_EXCERPT_CHARACTERS), MAX_EXCERPT_CHARACTERS),
            confused_pairs=result.find_confused_pairs(MAX_CONFUSED_PAIRS, self.unknown_labels),
            confusion_matrix=figures.plot_confusion_matrix(result, self.unknown_labels),
            reliability_diagram=figures.plot_reliability_diagram(result),
        )


def render_template(template_name: str, **context: Any) -> str:
    """Render one of this package's HTML templates. Every value is escaped, and an undefined name raises an error."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["thousands"] = "{:,}".format
    environment.filters["image"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return environment.get_template(template_name).render(context)


def format_markdown_table(table: TextTable, escape: bool = True) -> str:
    """Return `table` as Markdown. With `escape`, markup characters in the cells are shown literally."""
    if escape:
        table = [[re.sub(MARKDOWN_SPECIAL_PATTERN, r"\\\g<0>", cell) for cell in row] for row in table]
    header, *rows = table
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def format_latex_table(table: TextTable) -> str:
    """Return `table` as a LaTeX tabular environment for the booktabs package, with the cells escaped."""
    translation = str.maketrans(LATEX_ESCAPES)
    header, *rows = (" & ".join(cell.translate(translation) for cell in row) + r" \\" for row in table)
    alignment = "l" + "r" * (len(table[0]) - 1)
    begin = rf"\begin{{tabular}}{{{alignment}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])
