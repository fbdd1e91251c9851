"""Applying a model to a user's table: prediction, query suggestion and evaluation."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from vpt_pipeline.classifier.explanation import explain_predictions
from vpt_pipeline.classifier.model import PREDICTION_BATCH_SIZE, Model
from vpt_pipeline.classifier.predictions import Predictions, get_prediction_columns
from vpt_pipeline.classifier.suggestion import suggest_queries
from vpt_pipeline.config.settings import ColumnSettings
from vpt_pipeline.data.labels import flatten_labels
from vpt_pipeline.data.loading import build_classes, load_examples
from vpt_pipeline.data.splits import group_indices_by_class
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import (
    RowBatch,
    StreamOutput,
    Table,
    TableFile,
    TableRow,
    check_table_output,
    open_table,
    write_batches,
    write_with_added_columns,
)
from vpt_pipeline.tables.cells import Column, cell_to_text

if TYPE_CHECKING:
    from vpt_pipeline.evaluation.reports import EvaluationReport

logger = logging.getLogger(__name__)


@dataclass
class PredictionCounts:
    """Running totals of a prediction job."""

    text_column: str
    length_setting: str  # the setting that limits the text length
    row_count: int = 0
    unsure_count: int = 0
    blank_count: int = 0
    out_of_scope_count: int = 0
    truncated_count: int = 0
    notes: list[str] = field(default_factory=list)  # on how the table was parsed

    def add(self, predictions: Predictions, truncated_count: int) -> None:
        """Add one batch to the totals."""
        self.row_count += len(predictions.is_blank)
        self.unsure_count += int(predictions.unsure.sum())
        self.blank_count += int(predictions.is_blank.sum())
        self.out_of_scope_count += int(predictions.out_of_scope.sum())
        self.truncated_count += truncated_count

    def __str__(self) -> str:
        summary = (
            f"Classified {self.row_count:,} rows by column {self.text_column!r}: "
            f"{self.unsure_count:,} unsure, of which {self.blank_count:,} blank "
            f"and {self.out_of_scope_count:,} out of scope."
        )
        if self.truncated_count:
            summary += f" {self.truncated_count:,} were longer than {self.length_setting}, and were truncated."
        return "\n".join([*self.notes, summary])


def open_text_table(model: Model, file: TableFile, text_column: str | None) -> Table:
    """Open an unlabelled table. Without `text_column`, detection prefers the column that `model` was fitted on."""
    return open_table(file, text_column=text_column, labelled=False, text_hint=model.report.text_column)


def predict_table(
    model: Model, file: TableFile, output: Output | StreamOutput, text_column: str | None, explain: bool = False
) -> PredictionCounts:
    """Write the table to `output` with prediction columns appended. Rows are streamed, so memory use is bounded."""
    if isinstance(output, Output):
        check_table_output(output, file.path, preserves_workbook=True)
    table = open_text_table(model, file, text_column)
    # Counting reads the whole table, so a malformed row is reported before any prediction.
    row_count = sum(len(batch.texts) for batch in table.iter_batches(PREDICTION_BATCH_SIZE))
    counts = PredictionCounts(table.columns[table.text_index], model.featurizer.length_setting, notes=table.get_notes())
    output_columns = _get_output_columns(model, explain)
    batches = _predict_batches(model, table.iter_batches(PREDICTION_BATCH_SIZE), counts, explain, row_count)
    if isinstance(output, Output):
        write_with_added_columns(output, table, row_count, output_columns, batches)
    else:
        write_batches(output, table.columns, output_columns, batches)
    return counts


def predict_texts(model: Model, text_groups: Iterable[list[str]], output: Output | StreamOutput, explain: bool) -> None:
    """Write predictions for texts that are not in a table. Each group is predicted as soon as it arrives."""
    if isinstance(output, Output):
        check_table_output(output, None)
    text_batches = (batch for texts in text_groups for batch in batched(texts, PREDICTION_BATCH_SIZE, strict=False))
    row_batches = (RowBatch((), [texts], [cell_to_text(text) for text in texts]) for texts in text_batches)
    counts = PredictionCounts("text", model.featurizer.length_setting)
    batches = _predict_batches(model, row_batches, counts, explain)
    write_batches(output, ["text"], _get_output_columns(model, explain), batches)
    if counts.truncated_count:
        logger.warning(
            "%d text(s) were longer than %s, and were truncated.", counts.truncated_count, counts.length_setting
        )


def _get_output_columns(model: Model, explain: bool = False) -> list[str]:
    columns = get_prediction_columns(len(model.class_names), model.settings.task)
    return [*columns, "explanation"] if explain else columns


def _predict_batches(
    model: Model, batches: Iterable[RowBatch], counts: PredictionCounts, explain: bool, total: int | None = None
) -> Iterator[tuple[RowBatch, list[Column]]]:
    """Yield each batch with its output columns, and update `counts`. Progress is shown if the row `total` is known."""
    with create_progress_bar(total, "Classifying", "rows", is_enabled=total is not None) as progress_bar:
        for batch in batches:
            predictions = model.predict(batch.texts)
            counts.add(predictions, model.featurizer.count_truncated_texts(batch.texts))
            columns: list[Column] = [*predictions.to_columns()]
            if explain:
                columns.append([" | ".join(words) for words in explain_predictions(model, batch.texts)])
            yield batch, columns
            progress_bar.update(len(batch.texts))


def suggest_rows(
    model: Model, file: TableFile, output: Output | None, text_column: str | None, count: int
) -> tuple[list[TableRow], list[str]]:
    """Select up to `count` rows to label next, and write them with their predictions to `output`, if given.

    Return the rows, and notes on how the table was parsed.
    """
    if output:
        check_table_output(output, file.path)
    table = open_text_table(model, file, text_column)
    rows = suggest_queries(model, ((row, row.text) for row in table.iter_rows()), count)
    if not rows:
        raise VptError(f"{file.path} has no text to suggest: each one is a training text or has no letters.")
    if output:
        batch = RowBatch.from_rows(rows)
        columns = [*model.predict_in_batches(batch.texts).to_columns(), batch.row_numbers]
        write_batches(output, table.columns, [*_get_output_columns(model), "source_row"], [(batch, columns)])
    return rows, table.get_notes()


def evaluate_table(model: Model, model_name: str, file: TableFile, columns: ColumnSettings) -> EvaluationReport:
    """Score `model` on the labelled table in `file`. `model_name` appears in the report's title."""
    from vpt_pipeline.evaluation.reports import EvaluationReport  # deferred, because prediction does not need it

    task = model.settings.task
    if task.other in model.class_names:
        raise VptError(f"{task.other} is a class of this model, so it cannot be the out-of-scope label (--other).")
    column_hints = (model.report.text_column, model.report.label_column)
    examples = load_examples(file, columns, task, column_hints, model.class_names)
    labelled_classes = flatten_labels(examples.labels, task)
    if set(labelled_classes).isdisjoint(model.class_names):
        label_list = format_list(dict.fromkeys(examples.labels), 5) or "none found"
        raise VptError(
            f"No label in {file.path} ({label_list}) is a class of the model ({format_list(model.class_names, 5)}). "
            "Check the label column, or pass --label-column."
        )

    indices_by_class = group_indices_by_class(examples.labels, task.multi_label)
    unknown_classes = build_classes(labelled_classes, model.fitted_classes).keys() - set(model.class_names)
    result = model.predict_in_batches(examples.texts).evaluate_against(examples.labels)
    return EvaluationReport(
        model_name=f"{model_name} ({model.settings.method})",
        table_name=file.path.name,
        result=result,
        texts=examples.texts,
        row_numbers=examples.row_numbers,
        unknown_labels={
            name: [examples.row_numbers[index] for index in indices_by_class[name]] for name in sorted(unknown_classes)
        },
        training_overlap_count=int(model.is_training_text(examples.texts).sum()),
        truncated_count=model.featurizer.count_truncated_texts(examples.texts),
        length_setting=model.featurizer.length_setting,
        notes=examples.notes,
        is_sampled=np.isin(result.row_indices, examples.get_sample_indices()),
    )
