"""Label provenance: the columns that `vpt fill` adds for each label column, and the label sources that they imply.

Each label column has a set of three provenance columns: `confidence`, `checked` and `filled_as`. A `filled_as` cell
records the label that was written, with checksums of the row's text and of the label column's name.
"""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables.cells import MAX_HEAD_ROWS, cell_to_text, make_unique_names
from vpt_pipeline.tables.grid import Grid

CONFIDENCE = "confidence"
CHECKED = "checked"
FILLED_AS = "filled_as"
PROVENANCE_NAMES = (CONFIDENCE, CHECKED, FILLED_AS)
CHECK_MARK = "✓"
MIN_SAMPLE_ROWS = 10  # for an accuracy estimate from a subset of the labelled rows

_CHECKED_VALUES = {*"✓✔√☑✅1yv是对", "yes", "true", "ok", "checked", "done", "正确", "已核对", "已检查", "已确认"}
_RECORD_PATTERN = re.compile(
    r"(?P<label>.*) #(?P<text>[0-9a-f]{3})(-(?P<column>[0-9a-f]{4}))?( (?P<source>typed|random|chosen|bulk))?",
    re.DOTALL,
)
_LABEL_SEPARATOR_PATTERN = re.compile(r"[|｜\n,，;；、]")
_TEXT_CHECKSUM_MODULUS = 0x1000
_COLUMN_CHECKSUM_MODULUS = 0x10000
_MAX_EDITED_FRACTION = 0.2  # of the records; more mismatched text checksums indicate misaligned columns

# Thresholds for detecting Find and Replace, counted over the predictions of one class.
_MIN_RENAMED_ROWS = 5  # fewer may have been corrected individually
_MIN_REPLACED_ROWS = 10  # if other rows still have the class
_MIN_REPLACED_FRACTION = 0.9

# Thresholds on agreement: the fraction of records whose label equals a column's cell.
_MIN_AGREEMENT = 0.5  # to identify the label column by its contents
_MIN_SWAPPED_AGREEMENT = 0.9  # of another column, to conclude that headers were swapped
_MIN_SWAPPED_MARGIN = 0.25  # of that column's agreement over the named column's


class LabelSource(StrEnum):
    """Who assigned a label, and how its row was selected. The values are stored in filled tables."""

    TYPED = "typed"  # a person, in the table, with no prediction in the row
    RANDOM = "random"  # a person, on a row that the labelling page sampled at random
    CHOSEN = "chosen"  # a person, on a row selected by its prediction or by the active learner
    BULK = "bulk"  # a prediction that was accepted or replaced in bulk: kept, but never used for training
    MODEL = "model"  # a prediction, which the next run replaces

    @property
    def is_human(self) -> bool:
        """Whether the label is ground truth."""
        return self not in (LabelSource.BULK, LabelSource.MODEL)


class ProvenanceRecord(NamedTuple):
    """One row's parsed `filled_as` and `checked` cells."""

    label: str = ""  # the value that was written to the label cell
    source: LabelSource | None = None  # None if `filled_as` is blank
    checked_value: str = ""
    column_checksum: str | None = None  # None in format 2
    text_checksum: str = ""  # as recorded
    actual_text_checksum: str = ""  # of the row's current text

    @property
    def is_checked(self) -> bool:
        return self.checked_value.lower().rstrip("\ufe0f") in _CHECKED_VALUES


class ProvenanceColumns(NamedTuple):
    """The provenance columns of one label column."""

    prefix: str  # of the headers: empty for a table's first set, and the label column's name and "_" for later sets
    indices: dict[str, int]  # column indices by the members of PROVENANCE_NAMES; a deleted column is absent

    def read_cell(self, cells: Sequence[Any], name: str) -> str:
        """Return the row's text in the provenance column `name`, or "" if that column was deleted."""
        return cell_to_text(cells[self.indices[name]]) if name in self.indices else ""

    def read_record(self, cells: Sequence[Any], text: str) -> ProvenanceRecord:
        """Parse the row's record. `text` is the row's current text."""
        return _parse_record(self.read_cell(cells, FILLED_AS), self.read_cell(cells, CHECKED), text)


class _ColumnEvidence(NamedTuple):
    """What the first records of a set of provenance columns indicate about its label column."""

    columns: ProvenanceColumns
    checksum: str | None  # of the label column's name
    agreement: dict[int, float]  # by column index; empty if there is no record


def select_sample_indices(sources: Sequence[LabelSource]) -> list[int]:
    """Return the indices of the rows that support a confidence interval for accuracy.

    These are the random rows. If there are fewer than MIN_SAMPLE_ROWS, typed rows are assumed to be random too.
    """
    random_indices = [index for index, source in enumerate(sources) if source is LabelSource.RANDOM]
    if len(random_indices) >= MIN_SAMPLE_ROWS:
        return random_indices
    return [index for index, source in enumerate(sources) if source in (LabelSource.RANDOM, LabelSource.TYPED)]


def format_record(label: str, source: LabelSource, text: str, label_column: str) -> str:
    """Return a `filled_as` cell, such as `体育 #a1f-09c2` for a prediction or `体育 #a1f-09c2 random`."""
    record = f"{label} #{_hash_text(text)}-{hash_column_name(label_column)}"
    return record if source is LabelSource.MODEL else f"{record} {source}"


def hash_column_name(name: str) -> str:
    """Return a checksum that ignores case, spaces and punctuation, which other tools change in headers."""
    normalized_name = "".join(filter(str.isalnum, name.casefold())) or name
    return f"{zlib.crc32(normalized_name.encode()) % _COLUMN_CHECKSUM_MODULUS:04x}"


def infer_sources(labels: Sequence[str], records: Sequence[ProvenanceRecord]) -> list[LabelSource | None]:
    """Return each label's source, given what was recorded when the table was filled. A blank label has None."""
    _check_alignment(records)
    replacements = _find_replaced_classes(labels, records)

    def infer_source(label: str, record: ProvenanceRecord) -> LabelSource:
        if record.source is None:
            return LabelSource.TYPED
        if record.source.is_human:
            return record.source
        if record.is_checked:
            return LabelSource.CHOSEN
        recorded_classes = _split_label(record.label)
        renamed_classes = {replacements.get(name, name) for name in recorded_classes}
        if _split_label(label) in (recorded_classes, renamed_classes):
            return record.source
        return LabelSource.BULK if None in renamed_classes else LabelSource.CHOSEN

    return [infer_source(label, record) if label else None for label, record in zip(labels, records, strict=True)]


def find_provenance_columns(headers: Sequence[str], anchor: str = FILLED_AS) -> list[ProvenanceColumns]:
    """Return each set that has the column `anchor`. Headers that another tool restyled, such as `Filled As`, match."""
    normalized_headers = [re.sub(r"[\s-]+", "_", header.lower()) for header in headers]
    column_sets = []
    for index, normalized_header in enumerate(normalized_headers):
        if normalized_header == anchor or normalized_header.endswith(f"_{anchor}"):
            candidates = headers if headers[index].endswith(anchor) else normalized_headers
            prefix = candidates[index].removesuffix(anchor)
            indices = {
                name: candidates.index(prefix + name) for name in PROVENANCE_NAMES if prefix + name in candidates
            }
            column_sets.append(ProvenanceColumns(prefix, indices))
    return column_sets


def get_provenance_indices(headers: Sequence[str]) -> set[int]:
    """Return the column indices of all sets of provenance columns."""
    return {index for columns in find_provenance_columns(headers) for index in columns.indices.values()}


def find_filled_columns(grid: Grid, text_index: int) -> list[int]:
    """Return the indices of the label columns that have provenance columns."""
    assigned, _ = _assign_provenance_columns(grid, text_index)
    return sorted(assigned)


def match_provenance_columns(
    grid: Grid, text_index: int, label_index: int | None, label_column: str
) -> ProvenanceColumns | None:
    """Return the set that describes one label column, if any. `label_index` is None for a column yet to be added."""
    assigned, unassigned = _assign_provenance_columns(grid, text_index)
    if label_index in assigned:
        return assigned[label_index]
    for evidence in unassigned:
        if not evidence.agreement or evidence.checksum == hash_column_name(label_column):
            return evidence.columns
        if label_index is not None and evidence.checksum is None:  # format 2, with its classes renamed
            return evidence.columns
    if unassigned and label_index is not None:
        raise VptError(
            f"{grid.path}: {unassigned[0].columns.prefix}{FILLED_AS} matches no column, so {label_column!r} may hold "
            "predictions. Restore the header of the column that was filled or, if that column was deleted, "
            f"delete its {CONFIDENCE}, {CHECKED} and {FILLED_AS} columns too."
        )
    return None


def _parse_record(filled_as: str, checked_value: str, text: str) -> ProvenanceRecord:
    """Invert `format_record`. A cell that does not match its format is read as a bare predicted label."""
    if not filled_as:
        return ProvenanceRecord(checked_value=checked_value)
    match = _RECORD_PATTERN.fullmatch(filled_as)
    if not match:
        return ProvenanceRecord(filled_as, LabelSource.MODEL, checked_value, actual_text_checksum=_hash_text(text))
    source = LabelSource(match["source"] or LabelSource.MODEL)
    return ProvenanceRecord(match["label"], source, checked_value, match["column"], match["text"], _hash_text(text))


def _hash_text(text: str) -> str:
    """Return a checksum that ignores whitespace."""
    return f"{zlib.crc32(''.join(text.split()).encode()) % _TEXT_CHECKSUM_MODULUS:03x}"


@lru_cache(maxsize=4096)
def _split_label(label: str) -> set[str]:
    """Return the class names in a label cell, which may be multi-label."""
    return {name.strip() for name in _LABEL_SEPARATOR_PATTERN.split(label)} - {""}


def _check_alignment(records: Sequence[ProvenanceRecord]) -> None:
    """Raise VptError if records have moved to other rows. A few that match no text are attributed to edited texts."""
    mismatched = [record for record in records if record.text_checksum != record.actual_text_checksum]
    mismatch_count = len(mismatched)
    recorded_checksums = Counter(record.text_checksum for record in mismatched)
    actual_checksums = Counter(record.actual_text_checksum for record in mismatched)
    moved_count = (recorded_checksums & actual_checksums).total()
    # This is well above the expected number of checksum collisions.
    max_moved_count = min(1 + 2 * mismatch_count**2 / _TEXT_CHECKSUM_MODULUS, 0.9 * mismatch_count)
    max_edited_count = max(1, _MAX_EDITED_FRACTION * sum(record.source is not None for record in records))
    if moved_count > max_moved_count or mismatch_count > max_edited_count:
        raise VptError(
            f"In {mismatch_count:,} rows, {FILLED_AS} belongs to another text, so predictions cannot be distinguished "
            "from corrections. If the rows were sorted without that column, undo the sort. "
            "Otherwise fill the original table again."
        )


def _find_replaced_classes(labels: Sequence[str], records: Sequence[ProvenanceRecord]) -> dict[str, str | None]:
    """Return the predicted classes that were removed from all or nearly all of their rows, as by Find and Replace.

    A renamed class maps to its new name. A class maps to None if it may have been merged into another class, which
    cannot be distinguished from individual corrections.
    """
    current_classes = {name for label in set(labels) for name in _split_label(label)}
    recorded_classes = {name for label in {record.label for record in records} for name in _split_label(label)}
    pair_counts = Counter(
        (label, record.label)
        for label, record in zip(labels, records, strict=True)
        if label and record.source and not record.source.is_human
    )
    removed_counts = Counter[str]()
    retained_counts = Counter[str]()
    successor_counts = defaultdict[str, Counter[str]](Counter)
    for (label, prediction), row_count in pair_counts.items():
        label_classes = _split_label(label)
        predicted_classes = _split_label(prediction)
        retained_counts.update(dict.fromkeys(label_classes & predicted_classes, row_count))
        for name in predicted_classes - label_classes:
            removed_counts[name] += row_count
            successor_counts[name].update(dict.fromkeys(sorted(label_classes - predicted_classes), row_count))

    replacements: dict[str, str | None] = {}
    for name, removed_count in removed_counts.items():
        min_removed_count = max(_MIN_REPLACED_ROWS, _MIN_REPLACED_FRACTION * (removed_count + retained_counts[name]))
        if name not in current_classes or removed_count >= min_removed_count:
            successor, row_count = max(successor_counts[name].items(), key=lambda item: item[1], default=("", 0))
            is_new_name = name not in current_classes and successor not in recorded_classes
            is_renamed = is_new_name and row_count >= _MIN_RENAMED_ROWS and 2 * row_count > removed_count
            replacements[name] = successor if is_renamed else None
    return replacements


def _assign_provenance_columns(
    grid: Grid, text_index: int
) -> tuple[dict[int, ProvenanceColumns], list[_ColumnEvidence]]:
    """Return the sets of provenance columns by label column index, and the sets that match no column.

    A set is matched by the checksum of the column's name or, in format 2 or after a header is renamed, by contents.
    """
    column_names = make_unique_names(grid.headers)
    column_sets = find_provenance_columns(column_names)
    if not column_sets:
        return {}, []
    excluded_indices = {text_index, *get_provenance_indices(column_names)}
    checksums = {
        index: hash_column_name(name) for index, name in enumerate(column_names) if index not in excluded_indices
    }
    pending = [_collect_evidence(grid, columns, list(checksums)) for columns in column_sets]
    assigned: dict[int, ProvenanceColumns] = {}

    checksum_matches = [
        (evidence, index) for evidence in pending for index in checksums if checksums[index] == evidence.checksum
    ]
    for evidence, index in sorted(checksum_matches, key=lambda match: -match[0].agreement.get(match[1], 0)):
        if index not in assigned and evidence in pending:
            _check_headers_not_swapped(grid, evidence, index, column_names)
            assigned[index] = evidence.columns
            pending.remove(evidence)

    unassigned = []
    for evidence in pending:
        agreement = {index: fraction for index, fraction in evidence.agreement.items() if index not in assigned}
        if max(agreement.values(), default=0) >= _MIN_AGREEMENT:
            assigned[max(agreement, key=agreement.__getitem__)] = evidence.columns
        elif evidence.checksum or not evidence.columns.prefix:  # otherwise it is a user's column with a similar name
            unassigned.append(evidence)
    return assigned, unassigned


def _collect_evidence(grid: Grid, columns: ProvenanceColumns, candidate_indices: Sequence[int]) -> _ColumnEvidence:
    recorded_rows = (cells for _, cells in grid.iter_rows() if columns.read_cell(cells, FILLED_AS))
    rows = list(islice(recorded_rows, MAX_HEAD_ROWS))
    if not rows:
        return _ColumnEvidence(columns, hash_column_name(columns.prefix) if columns.prefix else None, {})
    records = [columns.read_record(cells, "") for cells in rows]

    def compute_agreement(index: int) -> float:
        matches = (cell_to_text(cells[index]) == record.label for cells, record in zip(rows, records, strict=True))
        return sum(matches) / len(rows)

    checksum, _ = Counter(record.column_checksum for record in records).most_common(1)[0]
    return _ColumnEvidence(columns, checksum, {index: compute_agreement(index) for index in candidate_indices})


def _check_headers_not_swapped(
    grid: Grid, evidence: _ColumnEvidence, label_index: int, column_names: Sequence[str]
) -> None:
    """Raise VptError if the records agree far better with another column than with the one that they name."""
    threshold = max(_MIN_SWAPPED_AGREEMENT, evidence.agreement.get(label_index, 0) + _MIN_SWAPPED_MARGIN)
    if matches := [column_names[index] for index, fraction in evidence.agreement.items() if fraction > threshold]:
        raise VptError(
            f"{grid.path}: {evidence.columns.prefix}{FILLED_AS} was written for {column_names[label_index]!r}, but its "
            f"labels are now in {matches[0]!r}. Restore the headers, or remove {matches[0]!r} if it is a copy."
        )
