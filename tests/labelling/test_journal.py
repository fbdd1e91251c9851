import json
from contextlib import closing
from pathlib import Path

import pytest

from vpt_pipeline.labelling.journal import Journal
from vpt_pipeline.labelling.label_state import SkipEvent

JOURNAL_PATH = Path("labels.jsonl")
HEADER = {"sheet": None, "column": "label", "other": "none", "--multi-label": False, "new_column": False}
HEADER_LINE = json.dumps({"format": 3} | HEADER)
EVENT_LINES = '{"do":"skip","row":"a"}\n{"do":"skip","row":"b"}'


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(f"{HEADER_LINE}\n{EVENT_LINES}", id="no final newline"),
        pytest.param(f"{EVENT_LINES}\n", id="no header"),
        pytest.param(f"{HEADER_LINE}\n\n{EVENT_LINES}\n\n \n", id="blank lines"),
        pytest.param(f"\ufeff{HEADER_LINE}\n{EVENT_LINES}\n".replace("\n", "\r\n"), id="BOM and CRLF"),
        pytest.param(f'{HEADER_LINE}\n{EVENT_LINES}\n{{"do":"ski', id="truncated last line"),
        pytest.param(f"{HEADER_LINE}\n{EVENT_LINES}\n\0\0\0", id="trailing null bytes"),
    ],
)
def test_reopening_preserves_every_valid_event(content):
    JOURNAL_PATH.write_bytes(content.encode())
    with closing(Journal(JOURNAL_PATH, HEADER)) as journal:
        journal.append(SkipEvent(do="skip", row="c"))
    with closing(Journal(JOURNAL_PATH, HEADER)) as journal:
        assert [event.row for event in journal.initial_events] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("content", "line_number"),
    [
        (f'{HEADER_LINE}\n{EVENT_LINES}\n{{"do":"ski\n', 4),
        (f'{HEADER_LINE}\n{EVENT_LINES}\n{{"do":"unknown"}}', 4),
        (f"{HEADER_LINE}\n{EVENT_LINES}\nnotes", 4),
        ("my notes", 1),
    ],
    ids=["truncated inner line", "unknown event", "trailing text", "not a journal"],
)
def test_invalid_line_is_reported_and_file_is_unchanged(expect_error, content, line_number):
    JOURNAL_PATH.write_text(content)
    with expect_error(str(JOURNAL_PATH), f"line {line_number}"):
        Journal(JOURNAL_PATH, HEADER)
    assert JOURNAL_PATH.read_text() == content
