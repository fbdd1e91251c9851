"""The state of one `vpt label` run, and its exports.

An event is written to the journal before it is applied. Background threads encode the texts and refit the model.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from vpt_pipeline.classifier.fit_report import AccuracyEstimate
from vpt_pipeline.classifier.persistence import ModelOutput, save_model
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.errors import BilingualError, VptError
from vpt_pipeline.labelling.active_learning import (
    ActiveLearner,
    PoolPredictions,
    PredictionChurn,
    should_query_random_row,
)
from vpt_pipeline.labelling.deduplicated_table import DeduplicatedTable
from vpt_pipeline.labelling.fill import fit_table, write_predictions
from vpt_pipeline.labelling.journal import Journal, build_journal_header
from vpt_pipeline.labelling.label_state import Event, LabelEvent, SkipEvent
from vpt_pipeline.labelling.trainer import TableTrainer, TrainingSet, resolve_other_label
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables.label_column import FillableTable, read_fillable_table
from vpt_pipeline.tables.writing import check_new_columns, get_output_suffix

logger = logging.getLogger(__name__)

METRICS_UPDATE_INTERVAL = 10  # events between metric updates, while events arrive faster than fits end
REFIT_GROWTH_FACTOR = 1.3  # refit when the number of encoded texts has grown by this factor
THREAD_JOIN_TIMEOUT_SECONDS = 10  # a model download may take longer, and is then abandoned


class LabellingSession:
    """One table that is being labelled. Hold `lock` to read `state`; it is never held during a fit.

    An index refers to `keys` and `entries`, which have one item per distinct text.
    """

    def __init__(
        self, source_table: FillableTable, settings: Settings, declared_classes: Classes, journal_path: Path
    ) -> None:
        settings = resolve_other_label(settings, source_table)
        self.source_table = source_table
        self.task = settings.task
        self._declared_classes = declared_classes
        self.journal = Journal(journal_path, build_journal_header(source_table, self.task))
        try:
            self.table = DeduplicatedTable(source_table, self.task, declared_classes, self.journal.initial_events)
            texts = [entry.text for entry in self.table.entries]
            self.active_learner = ActiveLearner(TableTrainer(settings, texts), texts)
        except BaseException:
            self.journal.close()
            raise
        self.keys = self.table.keys
        self.entries = self.table.entries
        self.index_by_key = self.table.index_by_key
        self.state = self.table.state
        self._saved_table = self.table

        self.lock = threading.Condition()
        self.version = 0  # incremented by each event
        self.pool_predictions: PoolPredictions | None = None
        self.accuracy_estimate: AccuracyEstimate | None = None
        self.churn: PredictionChurn | None = None
        self.is_model_current = False  # whether the three attributes above reflect every event
        self.background_errors: dict[str, Exception] = {}  # by task name: "encoding" or "fitting"
        self._metrics_version = 0
        self._is_closed = False
        self._threads = [
            threading.Thread(target=target, daemon=True) for target in (self._run_encoding_loop, self._run_fitting_loop)
        ]

    def start(self) -> None:
        """Start encoding and fitting in background threads."""
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            self.journal.close()
            self.lock.notify_all()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(THREAD_JOIN_TIMEOUT_SECONDS)

    def apply_event(self, event: Event) -> None:
        """Validate `event`, append it to the journal, apply it to `state`, and trigger a refit."""
        if not all(key in self.index_by_key for key in _get_event_keys(event)):
            raise BilingualError(
                "The row is no longer in the table. Reload the page.", "这一行已不在表格中。请刷新页面。"
            )
        with self.lock:
            event = self.state.normalize_event(event)
            if isinstance(event, LabelEvent):
                event = self._record_replaced_labels(self._drop_stale_rows(event))
            self.state.validate_event(event)
            self.journal.append(event)
            self.state.add_event(event)
            self.version += 1
            self.is_model_current = False
            self.lock.notify_all()

    def _drop_stale_rows(self, event: LabelEvent) -> LabelEvent:
        """Return `event` without the rows whose labels have changed since the page displayed them."""
        rows = {
            key: label
            for key, label in event.rows.items()
            if event.displayed_labels.get(key) in (None, self.state.labels.get(key, ""))
        }
        if event.rows and not (rows or event.classes):
            raise BilingualError(
                "The row has been labelled in another tab, so it was not changed.",
                "这一行刚在另一个标签页中标注过，因此未作改动。",
            )
        return event.model_copy(update={"rows": rows})

    def _record_replaced_labels(self, event: LabelEvent) -> LabelEvent:
        """Return `event` with the table's current labels in `replaced` and `conflicts`, to detect later edits."""
        tables = [self.table]
        with suppress(VptError, OSError):  # another program is saving the file, or it was moved
            tables.append(self._read_saved_table())
        table_labels = self.state.table_labels
        replaced = {key: table_labels[key] for key in event.rows if key in table_labels}
        conflicts = {}
        for key in event.rows:
            labels = {label for table in tables for label in table.get_table_labels(key)}
            if other_labels := labels - {replaced.get(key)}:
                conflicts[key] = sorted(other_labels)
        return event.model_copy(update={"replaced": replaced, "conflicts": conflicts})

    def _read_saved_table(self) -> DeduplicatedTable:
        """Return the table as it is on disk. The file is read again only if its modification time has changed."""
        previous = self._saved_table.source_table
        if previous.file.path.stat().st_mtime_ns != previous.mtime_ns:
            source_table = read_fillable_table(
                previous.file, previous.text_column, previous.label_column, self.task.multi_label
            )
            self._saved_table = DeduplicatedTable(source_table, self.task, self._declared_classes, [])
        return self._saved_table

    def create_snapshot(self) -> DeduplicatedTable:
        """Return the table as it is on disk, with the events so far applied to it."""
        with self.lock:
            events = list(self.state.applied_events)
        return DeduplicatedTable(self._read_saved_table().source_table, self.task, self._declared_classes, events)

    def select_next_row(self, at_random: bool = False) -> tuple[int, bool] | None:
        """Return the next query's index and whether it is random, or None if every text is reviewed.

        Queries come from the last completed fit, so this never waits for a running one.
        """
        with self.lock:
            next_random_index = self.table.count_reviewed_prefix()
            if next_random_index == len(self.keys):
                return None
            is_random = at_random or should_query_random_row(
                len(self.table.get_random_sample_keys()), len(self.state.page_labelled_keys)
            )
            if not is_random and (pool_predictions := self.pool_predictions):
                for index in pool_predictions.query_indices:
                    if self.keys[index] not in self.state.labels and self.keys[index] not in self.state.skipped_keys:
                        return index, False
            return next_random_index, True

    def build_training_set(self) -> TrainingSet:
        """Return the current human labels, and unlabelled texts among those encoded so far."""
        with self.lock:
            return self.table.build_training_set(self.active_learner.encoded_count)

    def refit(self) -> TrainingSet:
        """Fit a model on the current labels, update `pool_predictions`, and return the training set."""
        with self.lock:
            training_set = self.build_training_set()
            excluded_keys = self.state.skipped_keys | self.state.bulk_keys
        excluded_indices = [self.index_by_key[key] for key in excluded_keys if key in self.index_by_key]
        try:
            self.pool_predictions = self.active_learner.fit_and_predict(training_set, excluded_indices)
        except VptError:
            self.pool_predictions = None
            self.accuracy_estimate = None
            self.churn = None
            needs_more_labels = len(training_set.classes) < 2 or (self.task.multi_label and not training_set.examples)
            if not needs_more_labels:
                raise
        return training_set

    def update_metrics(self, training_set: TrainingSet) -> None:
        """Update `accuracy_estimate` and `churn` for the last fit, whose training set was `training_set`."""
        if not (pool_predictions := self.pool_predictions):
            return
        self.accuracy_estimate = self.active_learner.trainer.estimate_accuracy(training_set, pool_predictions.model)
        try:
            self.churn = self.active_learner.measure_churn(training_set, pool_predictions)
        except VptError:  # no model can be fitted without the most recent labels
            self.churn = None

    def _run_encoding_loop(self) -> None:
        while self.active_learner.encoded_count < len(self.active_learner.texts) and not self._is_closed:
            if not self._run_background_task("encoding", self.active_learner.encode_next_batch):
                return
            with self.lock:
                self.lock.notify_all()

    def _run_fitting_loop(self) -> None:
        fitted_version = -1
        fitted_text_count = 0
        while True:
            should_wake = partial(self._should_wake_fitting_loop, fitted_version, fitted_text_count)
            with self.lock:
                self.is_model_current = fitted_text_count > 0 and not should_wake()
                self.lock.wait_for(should_wake)
                if self._is_closed:
                    return
                fitted_version = self.version
                fitted_text_count = self.active_learner.encoded_count
                self.is_model_current = False
            self._run_background_task("fitting", partial(self._refit_and_update_metrics, fitted_version))

    def _should_wake_fitting_loop(self, fitted_version: int, fitted_text_count: int) -> bool:
        """Return whether the session is closed, or the last fit lacks an event or many of the encoded texts."""
        if self._is_closed:
            return True
        encoded_count = self.active_learner.encoded_count
        has_pool_grown = encoded_count > REFIT_GROWTH_FACTOR * fitted_text_count
        has_encoding_finished = fitted_text_count < encoded_count == len(self.active_learner.texts)
        return encoded_count > 0 and (fitted_version != self.version or has_pool_grown or has_encoding_finished)

    def _refit_and_update_metrics(self, version: int) -> None:
        """Refit at `version`. The metrics are slow, so most updates are skipped while newer events are pending."""
        training_set = self.refit()
        if version == self.version or version >= self._metrics_version + METRICS_UPDATE_INTERVAL:
            self.update_metrics(training_set)
            self._metrics_version = version

    def _run_background_task(self, task_name: str, function: Callable[[], None]) -> bool:
        """Call `function` and return whether it succeeded. An error is stored for the page, and labelling continues."""
        try:
            function()
        except Exception as error:
            if not isinstance(error, VptError):
                logger.exception("Background %s failed.", task_name)
            self.background_errors = self.background_errors | {task_name: error}
            return False
        self.background_errors = {name: error for name, error in self.background_errors.items() if name != task_name}
        return True


def export_filled_table(session: LabellingSession) -> Path:
    """Fit a model, write TABLE-filled in the table's directory, and return its path."""
    table = session.create_snapshot()
    output = _find_available_output(Output, session, "filled", get_output_suffix(session.source_table.table.grid.path))
    check_new_columns(table.source_table.table, output.path, table.source_table.added_columns)
    write_predictions(table, session.active_learner.trainer.fit(table.build_training_set()), output)
    return output.path


def export_session_model(session: LabellingSession) -> Path:
    """Fit a model, save it as TABLE-model in the table's directory, and return its path."""
    output = _find_available_output(ModelOutput, session, "model", "")
    table = session.create_snapshot()
    save_model(fit_table(table, table.build_training_set(), session.active_learner.trainer), output)
    return output.path


def _find_available_output[OutputT: Output](
    output_class: type[OutputT], session: LabellingSession, name: str, suffix: str
) -> OutputT:
    """Return the output TABLE-`name`, numbered if that path was edited or belongs to another label column."""
    table_path = session.source_table.table.grid.path
    stem = f"{table_path.stem}-{name}"
    command = f"label --label-column {session.source_table.label_column}"
    output = output_class(table_path.with_name(f"{stem}{suffix}"), command)
    copy_number = 1
    while not output.is_replaceable():
        copy_number += 1
        output = output_class(table_path.with_name(f"{stem}-{copy_number}{suffix}"), command)
    output.check_writable()
    return output


def _get_event_keys(event: Event) -> list[str]:
    """Return the keys of the texts that `event` labels or skips."""
    if isinstance(event, LabelEvent):
        return list(event.rows)
    return [event.row] if isinstance(event, SkipEvent) else []
