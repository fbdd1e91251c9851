"""The append-only log of labelling events, in JSON Lines. It stores labels and text hashes, never the texts."""

import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from vpt_pipeline.config.settings import TaskSettings
from vpt_pipeline.errors import VptError
from vpt_pipeline.labelling.label_state import Event
from vpt_pipeline.storage.artifact import FORMAT_VERSION
from vpt_pipeline.storage.files import wrap_os_errors, write_bytes
from vpt_pipeline.tables.label_column import FillableTable
from vpt_pipeline.tables.provenance import hash_column_name

_EVENT_ADAPTER: TypeAdapter[Event] = TypeAdapter(Event)
_LINE_PREFIXES = (b'{"do":"', b'{"format"')  # of an event and of the header
_CHECKPOINT_LINE = b'{"do":"checkpoint"}'  # the earlier events were written to the table, and are not replayed
_NEW_COLUMN_KEY = "new_column"  # whether the table lacked the label column; absent in format 2

JournalHeader = dict[str, Any]  # identifies the worksheet, the label column and the task options


class _JournalContents(NamedTuple):
    header: JournalHeader | None  # None if the file has no header line
    body_lines: list[bytes]
    events: list[Event]  # since the last checkpoint


def build_journal_header(source_table: FillableTable, task: TaskSettings) -> JournalHeader:
    return _get_column_identity(source_table) | {
        "other": task.other,
        "--multi-label": task.multi_label,
        _NEW_COLUMN_KEY: source_table.table.label_index is None,
    }


def find_journal_path(source_table: FillableTable) -> Path:
    """Return the label column's journal path: TABLE.labels.jsonl, or a column-specific name if that is in use."""
    table_path = source_table.table.grid.path
    identity = _get_column_identity(source_table)
    column_name = "-".join(filter(None, identity.values()))
    slug = re.sub(r"\W+", "-", column_name)[:30]
    column_path = table_path.with_name(f"{table_path.name}.{slug}-{hash_column_name(column_name)}.labels.jsonl")
    if column_path.exists():
        return column_path

    default_path = table_path.with_name(f"{table_path.name}.labels.jsonl")
    header, _, events = _parse_journal(default_path)
    if not header or identity.items() <= header.items():
        return default_path
    is_same_sheet = header.get("sheet") == identity["sheet"]
    is_column_missing = not header.get(_NEW_COLUMN_KEY) and header.get("column") not in source_table.table.columns
    if events and is_same_sheet and is_column_missing:
        raise VptError(
            f"{default_path} has labels for the column {header.get('column')!r}, which is not in {table_path}. "
            "Restore that header or pass it as --label-column. To discard those labels, move the journal."
        )
    source_table.table.grid.source.notes.append(f"Ignoring {default_path}, the journal for {_format_header(header)}.")
    return column_path


def read_events(path: Path, expected_header: JournalHeader) -> list[Event]:
    """Return a journal's events without locking or modifying it, so a running session may have it open."""
    return _load_journal(path, expected_header).events


class Journal:
    """A journal file that is open for appending, under an exclusive inter-process lock."""

    def __init__(self, path: Path, header: JournalHeader) -> None:
        """Open or create `path`, and read its `initial_events`. A truncated last line is removed."""
        self.path = path
        self._lock = FileLock(path.with_name(f".{path.name}.lock"), thread_local=False)
        with wrap_os_errors(path):
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise VptError(f"{path} is locked by another `vpt label` or `vpt fill`. Stop that process.") from None
            try:
                _, body_lines, self.initial_events = _load_journal(path, header)
                header_line = json.dumps({"format": FORMAT_VERSION, **header}).encode()
                content = b"\n".join([header_line, *body_lines, b""])
                if not path.exists() or path.read_bytes() != content:
                    write_bytes(path, content)
                self._file = path.open("a+b", buffering=0)
            except BaseException:
                self._lock.release()
                raise

    def append(self, event: Event) -> None:
        """Write `event` and sync it to disk."""
        self._write_lines([_serialize_event(event)])

    def append_checkpoint(self, unwritten_events: Iterable[Event]) -> None:
        """Record that all events so far were written to the table, except for the state in `unwritten_events`."""
        self._write_lines([_CHECKPOINT_LINE, *map(_serialize_event, unwritten_events)])

    def _write_lines(self, lines: list[bytes]) -> None:
        """Append and sync `lines`. On failure, truncate the file to its previous size."""
        content = b"\n".join([*lines, b""])
        with wrap_os_errors(self.path):
            previous_size = self._file.seek(0, os.SEEK_END)
            try:
                if self._file.write(content) < len(content):
                    raise OSError("the disk is full")
                os.fsync(self._file.fileno())
            except OSError:
                self._file.truncate(previous_size)
                raise

    def close(self) -> None:
        self._file.close()
        self._lock.release()


def _serialize_event(event: Event) -> bytes:
    return event.model_dump_json(exclude_defaults=True).encode()


def _get_column_identity(source_table: FillableTable) -> JournalHeader:
    return {"sheet": source_table.table.grid.source.sheet, "column": source_table.label_column}


def _format_header(header: JournalHeader) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in header.items() if value and key != _NEW_COLUMN_KEY)


def _load_journal(path: Path, expected_header: JournalHeader) -> _JournalContents:
    """Parse a journal. Raise VptError if it has events and its header differs from `expected_header`."""
    contents = _parse_journal(path)
    if not (contents.events and contents.header):
        return contents
    if contents.header | {_NEW_COLUMN_KEY: expected_header[_NEW_COLUMN_KEY]} != expected_header:
        raise VptError(
            f"{path} was created with different options: {_format_header(contents.header)}. "
            "Pass the same options, or move that file to start a new journal."
        )
    return contents


def _parse_journal(path: Path) -> _JournalContents:
    """Parse a journal, which may not exist. Ignore blank lines, and a truncated last line: it was never confirmed."""
    lines = path.read_bytes().removeprefix(BOM_UTF8).split(b"\n") if path.exists() else []
    header = None
    body_lines: list[bytes] = []
    events: list[Event] = []
    for line_number, line in enumerate(map(bytes.strip, lines), 1):
        if not line:
            continue
        try:
            if header is None and not body_lines and (parsed_header := _parse_header(path, line)):
                header = parsed_header
                continue
            if line == _CHECKPOINT_LINE:
                events.clear()
            else:
                events.append(_EVENT_ADAPTER.validate_json(line))
            body_lines.append(line)
        except VptError:
            raise
        except ValueError:
            if line_number < len(lines) or not _is_truncated(line):
                raise VptError(
                    f"{path}, line {line_number} is not a valid journal entry. Fix that line, or move the file."
                ) from None
    return _JournalContents(header, body_lines, events)


def _parse_header(path: Path, line: bytes) -> JournalHeader | None:
    """Return the header without its format version, or None if `line` is not a header."""
    header = json.loads(line)
    if not (isinstance(header, dict) and isinstance(header.get("format"), int)):
        return None
    if (version := header.pop("format")) > FORMAT_VERSION:
        raise VptError(
            f"{path} has format version {version}, but this release supports up to {FORMAT_VERSION}. "
            "Upgrade vpt-pipeline."
        )
    return header


def _is_truncated(line: bytes) -> bool:
    """Return whether `line` is an incomplete event or header, or the null bytes that a power failure may leave."""
    line = line.rstrip(b"\0")
    with suppress(ValueError):
        json.loads(line)
        return False
    return any(prefix.startswith(line[: len(prefix)]) for prefix in _LINE_PREFIXES)
