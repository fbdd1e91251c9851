"""Backward compatibility with a journal and a filled workbook of format 2."""

import json
import shutil
from pathlib import Path

import pytest

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.labelling.deduplicated_table import get_text_key
from vpt_pipeline.labelling.label_state import UndoEvent
from vpt_pipeline.tables.provenance import LabelSource

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "stored" / "2" / "labelling"
EXPECTED = json.loads((SAMPLE_DIRECTORY / "expected.json").read_bytes())


@pytest.fixture(autouse=True)
def _copy_samples(tmp_path, training_sets):
    shutil.copytree(SAMPLE_DIRECTORY, tmp_path, dirs_exist_ok=True)


def test_format_2_journal_replays_to_stored_labels_and_classes(open_session):
    expected = EXPECTED["journal"]
    for _ in range(2):  # before and after its header is upgraded
        with open_session("tickets.csv") as session:
            assert session.state.labels == {get_text_key(text): label for text, label in expected["labels"].items()}
            assert session.state.classes == expected["classes"]
            assert session.state.skipped_keys == set(map(get_text_key, expected["skipped"]))
            assert len(session.state.bulk_keys) == 3


def test_format_2_event_can_be_undone(open_session):
    with open_session("tickets.csv") as session:
        assert "多余" not in session.state.classes
        session.apply_event(UndoEvent(do="undo"))
        assert "多余" in session.state.classes


def test_format_2_correction_of_several_rows_is_not_a_bulk_accept(open_session):
    with open_session("tickets.csv") as session:
        journal_keys = session.state.page_labelled_keys - session.state.table_labels.keys()
    keys = [key for key in map(get_text_key, EXPECTED["journal"]["labels"]) if key in journal_keys][:2]
    with Path("tickets.csv.labels.jsonl").open("a", encoding="utf-8") as file:
        print(json.dumps({"do": "label", "rows": {key[:16]: "美食" for key in keys}}), file=file)
    with open_session("tickets.csv") as session:
        assert [session.state.labels[key] for key in keys] == ["美食"] * 2
        assert all(session.state.sources[key].is_human for key in keys)


def test_format_2_workbook_keeps_its_human_labels(run_fill, training_sets):
    for _ in range(2):  # before and after it is filled again
        examples = read_labelled_table(Path("filled.xlsx"))
        assert dict(zip(examples.texts, examples.labels, strict=True)) == EXPECTED["workbook"]
        assert examples.label_sources == [LabelSource.TYPED] * 6 + [LabelSource.CHOSEN] * 2
        run_fill("filled.xlsx", "filled.xlsx")
    assert training_sets == [EXPECTED["workbook"]] * 2
