"""A table's distinct texts, and their labels after a journal's events."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile

from vpt_pipeline.config.settings import TaskSettings
from vpt_pipeline.data.examples import Classes, Examples
from vpt_pipeline.data.labels import flatten_labels, normalize_classes, normalize_labels, rename_classes
from vpt_pipeline.data.loading import check_single_labels
from vpt_pipeline.data.normalization import get_class_key, is_placeholder, normalize_text, strip_punctuation
from vpt_pipeline.labelling.label_state import (
    MAX_DESCRIPTION_LENGTH,
    DescribeEvent,
    Event,
    LabelEvent,
    LabelState,
    SkipEvent,
    remove_undone_events,
)
from vpt_pipeline.labelling.trainer import MAX_SELF_TRAINING_TEXTS, TrainingSet
from vpt_pipeline.storage.hashing import compute_fingerprint
from vpt_pipeline.tables.filling import LabelUpdate
from vpt_pipeline.tables.label_column import FillableTable
from vpt_pipeline.tables.provenance import LabelSource

_FORMAT_2_KEY_LENGTH = 16


def get_text_key(text: str) -> str:
    """Return a hash that is equal for texts that are equal after normalization.

    Its first half is the key of format 2, which ignored case and punctuation, so those journals keep their row order.
    """
    normalized_text = normalize_text(text)
    return (compute_fingerprint(strip_punctuation(normalized_text)) + compute_fingerprint(normalized_text)).hex()


class DeduplicatedTable:
    """Maps a table's rows to its distinct texts, whose labels are in `state`.

    `keys` and `entries` have one item per distinct text, sorted by key. That order is pseudo-random, and does not
    change when the table is sorted. An `index` refers to those lists, and a `row_index` to the table's rows.
    """

    def __init__(
        self,
        source_table: FillableTable,
        task: TaskSettings,
        declared_classes: Classes,
        events: Iterable[Event],
        initial_rows: Sequence[LabelUpdate] | None = None,
    ) -> None:
        """Replay `events` on the labels in `initial_rows`, which default to those of `source_table`."""
        self.source_table = source_table
        self.task = task
        self._rows = initial_rows or list(map(LabelUpdate.from_entry, source_table.entries))
        declared_classes = normalize_classes(declared_classes, task)
        raw_labels = [row.label if row.entry.text else "" for row in self._rows]
        self._row_labels = normalize_labels(raw_labels, task, declared_classes, [row.source for row in self._rows])
        class_names = flatten_labels(list(set(self._row_labels) - {""}), task)
        table_classes = dict.fromkeys(sorted(set(class_names)), "")
        if not task.multi_label:
            check_single_labels(table_classes, declared_classes, task.levels)

        self.row_keys = list(map(_get_row_key, self._rows))
        self._primary_rows = self._find_primary_rows()
        self._conflicting_rows = self._find_conflicting_rows()
        self.keys = sorted(self._primary_rows)
        self.entries = [self._rows[self._primary_rows[key]].entry for key in self.keys]
        self.index_by_key = {key: index for index, key in enumerate(self.keys)}

        table_labels: dict[str, str] = {}
        table_sources: dict[str, LabelSource] = {}
        for key, row_index in self._primary_rows.items():
            if label := self._row_labels[row_index]:
                table_labels[key] = label
                table_sources[key] = self._rows[row_index].source or LabelSource.TYPED
        key_by_format_2_key = {key[:_FORMAT_2_KEY_LENGTH]: key for key in reversed(self._primary_rows)}
        events = _migrate_events(remove_undone_events(events), key_by_format_2_key)
        self.state = LabelState(table_labels, table_sources, table_classes, declared_classes, task, events)

    def _find_primary_rows(self) -> dict[str, int]:
        """Return the row index that represents each text: its first, preferring human labels, then any label."""
        ranks = [(not row.is_human, not row.label) for row in self._rows]
        primary_rows: dict[str, int] = {}
        for row_index in sorted(range(len(ranks)), key=ranks.__getitem__):
            primary_rows.setdefault(self.row_keys[row_index], row_index)
        primary_rows.pop("", None)
        return primary_rows

    def _find_conflicting_rows(self) -> dict[str, list[int]]:
        """Return the human-labelled row indices of each text that has different human labels in the table."""
        human_rows = defaultdict(list)
        for row_index, key in enumerate(self.row_keys):
            if key and self._rows[row_index].is_human:
                human_rows[key].append(row_index)
        return {
            key: row_indices
            for key, row_indices in human_rows.items()
            if len({self._row_labels[row_index] for row_index in row_indices}) > 1
        }

    def get_table_labels(self, key: str) -> set[str]:
        """Return the labels of the text `key` before any event. There are several if its rows conflict."""
        conflicting_labels = {self._row_labels[row_index] for row_index in self._conflicting_rows.get(key, ())}
        return (conflicting_labels | {self.state.table_labels.get(key, "")}) - {""}

    def find_conflicts(self) -> dict[str, list[tuple[int, str]]]:
        """Return (row number, label) pairs, by key, for each duplicate text whose rows still have different labels."""
        conflicts = {}
        for key, row_indices in self._conflicting_rows.items():
            pairs = [
                (self._rows[row_index].entry.row_number, self._get_current_label(row_index))
                for row_index in row_indices
            ]
            if len({label for _, label in pairs} - {""}) > 1:
                conflicts[key] = pairs
        return conflicts

    def get_orphaned_labels(self) -> dict[str, str]:
        """Return the journal's human labels, by key, for texts that are no longer in the table."""
        labels = self.state.labels
        return {
            key: labels[key] for key in self.state.page_labelled_keys if key not in self.index_by_key and key in labels
        }

    def iter_unwritten_events(self) -> Iterator[Event]:
        """Yield events for the state that a filled table cannot store: declared classes, skips and orphaned labels."""
        for name, description in self.state.get_declared_classes().items():
            yield DescribeEvent(do="describe", name=name, description=description[:MAX_DESCRIPTION_LENGTH])
        for key in sorted(self.state.skipped_keys):
            yield SkipEvent(do="skip", row=key)
        for key, label in self.get_orphaned_labels().items():
            yield LabelEvent(do="label", rows={key: label})

    def count_reviewed_prefix(self) -> int:
        """Return the length of the longest prefix of `keys` in which the user has labelled or skipped every text."""
        return sum(1 for _ in takewhile(self.state.is_reviewed, self.keys))

    def get_random_sample_keys(self) -> list[str]:
        """Return the evaluation sample: the reviewed prefix of `keys`, without labels that were typed in the table.

        It includes texts in that prefix that the active learner queried. Sampling only among the unlabelled texts
        would be biased, because the uncertain ones have been removed from them.
        """
        state = self.state
        keys = self.keys[: self.count_reviewed_prefix()]
        while keys and keys[-1] not in state.page_labelled_keys and keys[-1] not in state.skipped_keys:
            keys.pop()  # labelled in the table, at an index that random sampling has not reached
        return [key for key in keys if state.sources.get(key) is not LabelSource.TYPED]

    def _get_label_sources(self) -> dict[str, LabelSource]:
        """Return `state.sources`, with CHOSEN replaced by RANDOM for the texts in the evaluation sample."""
        sources = self.state.sources
        random_keys = (key for key in self.get_random_sample_keys() if sources.get(key) is LabelSource.CHOSEN)
        return sources | dict.fromkeys(random_keys, LabelSource.RANDOM)

    def build_training_set(self, encoded_count: int | None = None) -> TrainingSet:
        """Return the human labels, and unlabelled texts from the first `encoded_count` (by default, all) texts.

        The examples' `row_numbers` are indices into `keys`. A text with conflicting labels appears once per label.
        """
        state = self.state
        keys = [key for key in state.labels if key in self.index_by_key and key not in state.bulk_keys]
        labels = [state.labels[key] for key in keys]
        for key, pairs in self.find_conflicts().items():
            for label in sorted({label for _, label in pairs} - {"", state.labels.get(key)}):
                keys.append(key)
                labels.append(label)
        indices = [self.index_by_key[key] for key in keys]
        sources = self._get_label_sources()
        examples = Examples(
            texts=[self.entries[index].text for index in indices],
            labels=labels,
            row_numbers=indices,
            label_sources=[sources.get(key, LabelSource.TYPED) for key in keys],
            text_column=self.source_table.text_column,
            label_column=self.source_table.label_column,
        )
        candidates = islice(zip(self.keys, self.entries, strict=True), encoded_count)
        unlabelled_texts = (entry.text for key, entry in candidates if not state.has_human_label(key))
        return TrainingSet(
            examples,
            dict(state.classes),
            set(state.declared_classes),
            list(islice(unlabelled_texts, MAX_SELF_TRAINING_TEXTS)),
        )

    def build_label_updates(self) -> list[LabelUpdate]:
        """Return each row's label and source after the events. The label is empty if the row needs a prediction."""
        sources = self._get_label_sources()
        updates = []
        for row_index, (update, key) in enumerate(zip(self._rows, self.row_keys, strict=True)):
            if (label := self._get_current_label(row_index)) != self._row_labels[row_index]:
                update = update._replace(label=label)
            if self._is_relabelled(row_index):
                is_reviewed = key in sources and sources[key].is_human
                update = update._replace(source=sources.get(key), is_reviewed=is_reviewed)
            elif self._primary_rows.get(key) == row_index:
                update = update._replace(source=sources.get(key))
            updates.append(update)
        return updates

    def _get_current_label(self, row_index: int) -> str:
        if self._is_relabelled(row_index):
            return self.state.labels.get(self.row_keys[row_index], "")
        label = self._row_labels[row_index]
        return label and rename_classes(label, self.state.renames, self.task)

    def _is_relabelled(self, row_index: int) -> bool:
        """Return whether a label event applies to the row.

        An event applies to its text's primary row, and to duplicates with a bulk label or a label that it replaced.
        """
        key = self.row_keys[row_index]
        if key not in self.state.replaced_labels:
            return False
        if self._primary_rows[key] == row_index:
            return True
        if not (label := self._row_labels[row_index]):
            return False
        return not self._rows[row_index].is_human or get_class_key(label) in self.state.replaced_labels[key]


def _get_row_key(row: LabelUpdate) -> str:
    """Return the row's text key, or an empty string if its text is blank or an unlabelled placeholder."""
    text = row.entry.text
    if not text or (not row.label and is_placeholder(text)):
        return ""
    return get_text_key(text)


def _migrate_events(events: Iterable[Event], key_by_format_2_key: dict[str, str]) -> Iterator[Event]:
    """Yield `events`, with those of format 2 converted to current text keys and label sources.

    Format 2 did not record bulk accepts. An event is one if it labels several unlabelled texts and adds no class.
    """

    def migrate_keys(labels: dict[str, str]) -> dict[str, str]:
        return {key_by_format_2_key.get(key, key): label for key, label in labels.items()}

    previous_labels: dict[str, str] = {}
    for event in events:
        if isinstance(event, SkipEvent):
            event = event.model_copy(update={"row": key_by_format_2_key.get(event.row, event.row)})
        elif isinstance(event, LabelEvent) and any(len(key) == _FORMAT_2_KEY_LENGTH for key in event.rows):
            rows = migrate_keys(event.rows)
            replaced = migrate_keys(event.replaced)
            is_correction = replaced or any(map(previous_labels.get, rows))
            is_bulk = len(rows) > 1 and all(rows.values()) and not (event.classes or is_correction)
            event = event.model_copy(update={"rows": rows, "replaced": replaced, "source": "bulk" if is_bulk else None})
            previous_labels |= rows
        yield event
