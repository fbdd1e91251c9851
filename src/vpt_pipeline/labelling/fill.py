"""`vpt fill`: fit a model on a table's human labels, and write predictions into its unlabelled rows.

If the output is an earlier filled copy that the user has edited, filling resumes from that copy. Events from
`vpt label` on the original table are then applied to it by a three-way merge.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, zip_longest
from pathlib import Path

from vpt_pipeline.classifier.model import Model, iter_prediction_batches
from vpt_pipeline.classifier.predictions import CONFIDENCE_THRESHOLD
from vpt_pipeline.config.paths import get_state_directory
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.data.labels import rename_classes
from vpt_pipeline.data.loading import build_task_classes
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.labelling.deduplicated_table import DeduplicatedTable
from vpt_pipeline.labelling.journal import Journal, build_journal_header, find_journal_path, read_events
from vpt_pipeline.labelling.label_state import Event, RenameEvent
from vpt_pipeline.labelling.trainer import TableTrainer, TrainingSet, get_predicted_labels, resolve_other_label
from vpt_pipeline.storage.files import write_text
from vpt_pipeline.storage.hashing import hash_values
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import TableFile, check_table_output
from vpt_pipeline.tables.filling import LabelUpdate, write_filled_table
from vpt_pipeline.tables.label_column import FillableTable, LabelEntry, read_fillable_table
from vpt_pipeline.tables.provenance import LabelSource, find_provenance_columns
from vpt_pipeline.tables.writing import check_new_columns

_MAX_LISTED_ROWS = 5


@dataclass(frozen=True)
class FillResult:
    table: DeduplicatedTable
    model: Model
    label_updates: list[LabelUpdate]  # one per row

    def count_sources(self) -> Counter[LabelSource | None]:
        """Return the number of rows with each label source, ignoring rows without a text."""
        return Counter(update.source for update in self.label_updates if update.entry.text)

    def format_summary(self) -> Iterator[str]:
        """Yield the lines that `vpt fill` prints."""
        yield from self.table.source_table.get_notes()
        yield from self._describe_training_labels()

        predictions = [update for update in self.label_updates if update.source is LabelSource.MODEL]
        uncertain_count = sum((update.confidence or 0) < CONFIDENCE_THRESHOLD for update in predictions)
        yield f"Filled {len(predictions):,} rows; {uncertain_count:,} have a confidence below {CONFIDENCE_THRESHOLD}."
        report = self.model.report
        if report.class_prior:
            yield report.class_prior.describe()
        yield from report.describe_estimate()
        if report.suspects:
            issues = (f"row {issue.row} ({issue.label}, predicted {issue.prediction})" for issue in report.suspects)
            yield f"Possibly mislabelled: {format_list(issues, _MAX_LISTED_ROWS)}."
        yield (
            "To improve the model, correct wrong predictions, enter y in the column "
            f"{self.table.source_table.checked_column!r} for correct ones, and run this command again."
        )

    def _describe_training_labels(self) -> Iterator[str]:
        if conflicts := self.table.find_conflicts():
            rows = (" and ".join(f"{number} ({label})" for number, label in pairs) for pairs in conflicts.values())
            yield f"Duplicate texts have conflicting labels in rows {format_list(rows, _MAX_LISTED_ROWS)}."
        counts = self.count_sources()
        training_rows = f"{counts[LabelSource.TYPED]:,} rows that you labelled"
        if reviewed_count := counts[LabelSource.CHOSEN] + counts[LabelSource.RANDOM]:
            training_rows += f" and {reviewed_count:,} that you corrected or checked"
        yield f"Fitted {len(self.model.class_names):,} classes on {training_rows}."
        if counts[LabelSource.BULK]:
            yield (
                f"Kept {counts[LabelSource.BULK]:,} labels that were accepted or replaced in bulk. They are not used "
                f"for training until you enter y in the column {self.table.source_table.checked_column!r}."
            )


def fill_table(file: TableFile, output: Output, settings: Settings, declared_classes: Classes) -> FillResult:
    """Fit a model on the human labels in `file` and its journal, and write the filled table to `output`."""
    original_table, source_table, output = _resolve_input(file, output, settings)
    check_new_columns(source_table.table, output.path, source_table.added_columns)
    if source_table.provenance is None and not _has_unlabelled_rows(source_table):
        raise VptError(
            f"The column {source_table.label_column!r} has no blank cells. To fill another one, pass --label-column."
        )
    settings = resolve_other_label(settings, source_table)
    task = settings.task
    notes = source_table.table.grid.source.notes
    original_journal_path = find_journal_path(original_table)
    original_events = read_events(original_journal_path, build_journal_header(original_table, task))

    initial_rows = None
    if source_table is not original_table and original_events:
        base_events = _read_merge_base(output.path, original_journal_path, original_events)
        base = DeduplicatedTable(original_table, task, declared_classes, base_events)
        current = DeduplicatedTable(original_table, task, declared_classes, original_events)
        initial_rows = _merge_labels(source_table, base, current)
        declared_classes = current.state.get_declared_classes()
        notes.extend(_describe_journal(current))

    with ExitStack() as stack:
        events = original_events
        journal = None
        if output.path.exists() and output.path.samefile(source_table.table.grid.path):
            journal_path = find_journal_path(source_table)
            if journal_path.exists():  # its lock prevents overwriting a table that `vpt label` has open
                journal = Journal(journal_path, build_journal_header(source_table, task))
                stack.callback(journal.close)
            events = journal.initial_events if journal else []
        table = DeduplicatedTable(source_table, task, declared_classes, events, initial_rows)
        notes.extend(_describe_journal(table))
        training_set = table.build_training_set()
        _validate_classes(table, training_set)
        model = fit_table(table, training_set, TableTrainer(settings, [entry.text for entry in table.entries]))
        label_updates = write_predictions(table, model, output)
        if journal and events:
            journal.append_checkpoint(table.iter_unwritten_events())
    if original_events:
        _write_merge_base(output.path, original_journal_path, original_events)
    return FillResult(table, model, label_updates)


def fit_table(table: DeduplicatedTable, training_set: TrainingSet, trainer: TableTrainer) -> Model:
    """Return a model of `training_set`, whose report has an accuracy estimate and the row numbers of `table`."""
    model = trainer.fit(training_set)
    issues = [issue.model_copy(update={"row": table.entries[issue.row].row_number}) for issue in model.report.suspects]
    return model.with_report(estimate=trainer.estimate_accuracy(training_set, model), suspects=issues)


def write_predictions(table: DeduplicatedTable, model: Model, output: Output) -> list[LabelUpdate]:
    """Write `table` with a prediction in each unlabelled row, and return one LabelUpdate per row.

    A text that has a human label in another row gets that label, unless its rows' labels conflict.
    """
    state = table.state
    updates = table.build_label_updates()
    conflicts = table.find_conflicts()
    row_indices = [index for index, key in enumerate(table.row_keys) if key and not updates[index].is_human]
    for batch in iter_prediction_batches(row_indices, len(row_indices)):
        predictions = model.predict([updates[row_index].entry.text for row_index in batch])
        confidences = predictions.confidence.round(2).tolist()
        for row_index, label, confidence in zip(batch, get_predicted_labels(predictions), confidences, strict=True):
            key = table.row_keys[row_index]
            if state.has_human_label(key) and key not in conflicts:
                label = state.labels[key]
                confidence = 1.0
            elif label == predictions.task.other:
                confidence = None
            update = updates[row_index]
            if not update.label:
                updates[row_index] = LabelUpdate(update.entry, label, LabelSource.MODEL, confidence)
            elif update.label == label:  # a bulk label that agrees with the prediction
                updates[row_index] = update._replace(confidence=confidence)
    dropdown_labels = list(state.classes)
    if table.task.other and table.task.other in state.labels.values():
        dropdown_labels.append(table.task.other)
    write_filled_table(table.source_table, output, updates, dropdown_labels)
    return updates


def _has_unlabelled_rows(source_table: FillableTable) -> bool:
    return any(entry.text and not entry.label for entry in source_table.entries)


def _validate_classes(table: DeduplicatedTable, training_set: TrainingSet) -> None:
    """Raise VptError if no model can be fitted on the table's classes. This runs before an encoder is loaded."""
    if not training_set.classes:
        raise VptError(
            f"Found no labels in {table.source_table.file.path}. If it has a label column, pass --label-column. "
            "Otherwise label a few rows, name the classes with --class, or run `vpt label`."
        )
    if not training_set.is_binary(table.task):
        build_task_classes(training_set.examples.labels, training_set.classes, table.task)


def _describe_journal(table: DeduplicatedTable) -> Iterator[str]:
    if event_count := len(table.state.applied_events):
        yield f"Applied {event_count:,} changes that were made to {table.source_table.table.grid.path} in `vpt label`."
    if orphan_count := len(table.get_orphaned_labels()):
        yield f"Ignored {orphan_count:,} labels from `vpt label` whose texts are no longer in the table."


def _resolve_input(file: TableFile, output: Output, settings: Settings) -> tuple[FillableTable, FillableTable, Output]:
    """Return the table in `file`, the table to fill, and the output to write.

    A filled table may be its own output, because its human labels are kept. If `output` is a filled copy that was
    edited, or in which another label column was filled, that copy is the table to fill.
    """

    def read_table(table_file: TableFile, label_column: str | None) -> FillableTable:
        return read_fillable_table(table_file, settings.columns.text, label_column, settings.task.multi_label)

    original = read_table(file, settings.columns.label)
    # The file is recorded under another command name, so that a later `vpt fill` never treats it as replaceable.
    in_place_output = replace(output, command="fill in place", force=True)
    if output.path.exists() and output.path.samefile(file.path):
        if find_provenance_columns(original.table.columns):
            return original, original, in_place_output
    elif output.path.is_file() and not output.force:
        sheet_name = file.sheet if output.path.suffix == file.path.suffix else None
        filled_copy = None
        with suppress(VptError):  # `check_table_output` then handles it like any other existing file
            filled_copy = read_table(TableFile(output.path, sheet_name), original.label_column)
        if filled_copy and _should_resume(filled_copy, original, output):
            _check_contains_original_rows(filled_copy, original)
            note = f"Resumed from {output.path}, whose labels take precedence over those in {file.path}."
            filled_copy.table.grid.source.notes.append(note)
            return original, filled_copy, in_place_output
    check_table_output(output, file.path, preserves_workbook=True)
    return original, original, output


def _should_resume(filled_copy: FillableTable, original: FillableTable, output: Output) -> bool:
    """Return whether overwriting `filled_copy` would lose user edits, or the predictions of another label column."""
    if not find_provenance_columns(filled_copy.table.columns):
        return False
    return not output.is_replaceable() or (filled_copy.provenance is None and filled_copy.entries == original.entries)


def _check_contains_original_rows(filled_copy: FillableTable, original: FillableTable) -> None:
    """Raise VptError if `original` has a text, or a human-labelled text, that `filled_copy` lacks."""
    texts = {entry.text for entry in filled_copy.entries}
    labelled_texts = {entry.text for entry in filled_copy.entries if entry.is_human}
    missing_row_numbers = [
        entry.row_number
        for entry in original.entries
        if entry.text and entry.text not in (labelled_texts if entry.is_human else texts)
    ]
    if missing_row_numbers:
        copy_path = filled_copy.table.grid.path
        raise VptError(
            f"{copy_path} has corrections, but lacks the text or label of {original.table.grid.path}, "
            f"row {format_list(missing_row_numbers, _MAX_LISTED_ROWS)}. "
            f"To resume from the corrections, pass {copy_path} as TABLE. To start again, choose another --out."
        )


def _merge_labels(filled_copy: FillableTable, base: DeduplicatedTable, current: DeduplicatedTable) -> list[LabelUpdate]:
    """Return the copy's labels with the changes from `base` to `current`. Edits in the copy win conflicts."""
    update_pairs = zip(base.build_label_updates(), current.build_label_updates(), strict=True)
    changes_by_text = {new.entry.text: (old, new) for old, new in update_pairs if old != new}
    event_pairs = zip_longest(base.state.applied_events, current.state.applied_events)
    new_events = [event for _, event in dropwhile(lambda pair: pair[0] == pair[1], event_pairs)]
    renames = [{event.name: event.to} for event in new_events if isinstance(event, RenameEvent)]

    def merge_entry(entry: LabelEntry) -> LabelUpdate:
        if entry.text in changes_by_text:
            old, new = changes_by_text[entry.text]
            is_edited_in_copy = entry.is_human and not (old.is_human and entry.label == old.label)
            if not is_edited_in_copy:
                return new._replace(entry=entry)
        label = entry.label
        for rename in renames:
            label = rename_classes(label, rename, current.task)
        return LabelUpdate.from_entry(entry)._replace(label=label)

    return list(map(merge_entry, filled_copy.entries))


def _write_merge_base(copy_path: Path, journal_path: Path, events: Sequence[Event]) -> None:
    """Record that the journal's `events` have been applied to the filled copy at `copy_path`."""
    with suppress(VptError):  # without the record, the copy's human labels take precedence in the next merge
        write_text(_get_merge_base_path(copy_path, journal_path), f"{len(events)} {_hash_events(events)}")


def _read_merge_base(copy_path: Path, journal_path: Path, events: Sequence[Event]) -> Sequence[Event]:
    """Return the prefix of `events` that has already been applied to the filled copy at `copy_path`."""
    with suppress(OSError, ValueError):
        event_count, checksum = _get_merge_base_path(copy_path, journal_path).read_text("utf-8").split()
        base_events = events[: int(event_count)]
        if _hash_events(base_events) == checksum:
            return base_events
    return []


def _get_merge_base_path(copy_path: Path, journal_path: Path) -> Path:
    return get_state_directory() / "merged" / hash_values(str(copy_path.resolve()), str(journal_path.resolve()))[:32]


def _hash_events(events: Sequence[Event]) -> str:
    return hash_values([event.model_dump(exclude_defaults=True) for event in events])
