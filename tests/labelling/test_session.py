import errno
import os
from pathlib import Path

import pandas as pd
import pytest
from synthetic_data import CLASS_NAMES, make_single_label_rows, write_labelled_csv

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.labelling.deduplicated_table import get_text_key
from vpt_pipeline.labelling.label_state import DescribeEvent, LabelEvent, RemoveEvent, RenameEvent, SkipEvent, UndoEvent
from vpt_pipeline.labelling.session import export_filled_table, export_session_model
from vpt_pipeline.web.labelling_app import query_rows, serialize_session

TEXTS, LABELS = make_single_label_rows(CLASS_NAMES, 40)
KEYS = list(map(get_text_key, TEXTS))
TRUE_LABELS = dict(zip(KEYS, LABELS, strict=True))
JOURNAL_PATH = Path("in.csv.labels.jsonl")


def write_table(labels):
    """Write TEXTS to in.csv, with `labels` in the first rows."""
    write_labelled_csv("in.csv", TEXTS, [*labels, *[""] * (len(TEXTS) - len(labels))])


def label_rows(session, labels_by_key):
    session.apply_event(LabelEvent(do="label", rows=labels_by_key))


@pytest.fixture(autouse=True)
def _write_default_table(_change_directory):
    write_table(LABELS[:3])


def test_events_survive_a_crash_and_can_be_undone_afterwards(open_session):
    with open_session("in.csv") as session:
        label_rows(session, {KEYS[3]: "体育", KEYS[4]: "财经"})
        session.apply_event(SkipEvent(do="skip", row=KEYS[5]))
        session.apply_event(DescribeEvent(do="describe", name="体育", description="比赛"))
        session.apply_event(RenameEvent(do="rename", name="财经", to="体育"))
    with JOURNAL_PATH.open("ab") as file:
        file.write(b'{"do":"label","ro')  # an interrupted write
    with open_session("in.csv") as session:
        assert session.state.classes == {"体育": "比赛", "美食": ""}
        assert [session.state.labels[key] for key in KEYS[:5]] == ["体育", "体育", "美食", "体育", "体育"]
        session.apply_event(UndoEvent(do="undo"))
    with open_session("in.csv") as session:
        assert [session.state.labels[key] for key in KEYS[:5]] == LABELS[:5]
        assert session.state.skipped_keys == {KEYS[5]}


def test_journal_contains_keys_and_no_texts(open_session):
    with open_session("in.csv") as session:
        label_rows(session, {KEYS[3]: "体育"})
        session.apply_event(SkipEvent(do="skip", row=KEYS[5]))
    content = JOURNAL_PATH.read_text("utf-8")
    assert KEYS[3] in content
    assert not any(text in content for text in TEXTS)


def test_second_session_on_one_journal_is_rejected(open_session, expect_error):
    with open_session("in.csv"), expect_error(str(JOURNAL_PATH), "vpt label"):
        open_session("in.csv")


def test_session_with_different_task_options_is_rejected(open_session, expect_error):
    with open_session("in.csv") as session:
        label_rows(session, {KEYS[3]: "体育"})
    with expect_error(str(JOURNAL_PATH), "column='label'"):
        open_session("in.csv", multi_label=True)


def test_labels_survive_sorting_and_later_table_edits_take_precedence(open_session):
    with open_session("in.csv") as session:
        label_rows(session, {KEYS[0]: "财经", KEYS[3]: "体育", KEYS[6]: "体育"})
    write_labelled_csv("in.csv", TEXTS[::-1], [*LABELS[:3], "美食", *[""] * 116][::-1])
    with open_session("in.csv") as session:
        assert [session.state.labels[KEYS[index]] for index in (0, 3, 6)] == ["财经", "美食", "体育"]


@pytest.fixture
def conflicting_session(open_session):
    """Yield a session whose first text occurs three times: unlabelled, and with two different labels."""
    write_labelled_csv("in.csv", [*[TEXTS[0]] * 3, *TEXTS[1:9]], ["", "体育", "财经", *LABELS[1:9]])
    with open_session("in.csv") as session:
        yield session


def test_conflicting_labels_are_reported_and_not_copied_to_duplicates(conflicting_session):
    row = serialize_session(conflicting_session, row_key=KEYS[0])["nextRow"]
    assert (row["number"], row["label"]) == (3, "体育")
    assert conflicting_session.table.find_conflicts() == {KEYS[0]: [(3, "体育"), (4, "财经")]}
    exported = pd.read_csv(export_filled_table(conflicting_session))
    assert exported.label[1:3].tolist() == ["体育", "财经"]
    assert exported.confidence[0] < 1  # a copied label would have confidence 1


def test_label_event_resolves_conflicting_labels(conflicting_session):
    label_rows(conflicting_session, {KEYS[0]: "美食"})
    assert conflicting_session.table.find_conflicts() == {}
    assert pd.read_csv(export_filled_table(conflicting_session)).label[:3].tolist() == ["美食"] * 3


@pytest.mark.parametrize(
    ("event", "expected_text"),
    [
        pytest.param(LabelEvent(do="label", rows={KEYS[3]: "军事"}), "'军事'", id="unknown class"),
        pytest.param(LabelEvent(do="label", rows={"unknown": "体育"}), "Reload", id="unknown key"),
        pytest.param(
            LabelEvent(do="label", rows={KEYS[0]: "财经"}, displayed_labels={KEYS[0]: ""}),
            "another tab",
            id="concurrent edit",
        ),
        pytest.param(DescribeEvent(do="describe", name="甲|乙"), "'甲|乙'", id="separator in name"),
        pytest.param(RemoveEvent(do="remove", name="体育"), "'体育'", id="class with rows"),
        pytest.param(UndoEvent(do="undo"), "undo", id="empty history"),
    ],
)
def test_invalid_event_is_rejected_without_side_effects(open_session, expect_error, event, expected_text):
    with open_session("in.csv") as session:
        initial_content = JOURNAL_PATH.read_bytes()
        with expect_error(expected_text):
            session.apply_event(event)
        assert JOURNAL_PATH.read_bytes() == initial_content
        assert list(session.state.labels.values()) == LABELS[:3]


def test_event_is_not_applied_if_fsync_fails(open_session, expect_error, monkeypatch):
    with open_session("in.csv") as session:
        initial_content = JOURNAL_PATH.read_bytes()
        monkeypatch.setattr(os, "fsync", lambda descriptor: os.write(-1, b""))
        with expect_error(str(JOURNAL_PATH), os.strerror(errno.EBADF)):
            label_rows(session, {KEYS[3]: "体育"})
        assert JOURNAL_PATH.read_bytes() == initial_content
        assert len(session.state.labels) == 3


def test_class_names_are_normalized_as_in_tables(open_session, expect_error):
    write_table(["Bill/Refund", "医学/内科"])
    with open_session("in.csv", levels=True) as session:
        session.apply_event(DescribeEvent(do="describe", name="医学／药学", description="药物", is_new=True))
        for name, existing_name in (("bill/refund", "Bill/Refund"), ("医学 / 药学", "医学/药学")):
            with expect_error(existing_name) as error:
                session.apply_event(DescribeEvent(do="describe", name=name, is_new=True))
            assert f"“{existing_name}”" in error.value.chinese
        session.apply_event(RenameEvent(do="rename", name="Bill/Refund", to="bill/refund"))
        assert session.state.classes == {"bill/refund": "", "医学/内科": "", "医学/药学": "药物"}


@pytest.mark.slow
def test_accuracy_is_estimated_on_the_random_fifth_of_the_queries(open_session):
    with open_session("in.csv") as session:
        session.active_learner.encode_next_batch()
        random_query_count = 0
        for step in range(60):
            if step % 10 == 0:
                session.refit()
            index, is_random = session.select_next_row()
            random_query_count += is_random
            label_rows(session, {session.keys[index]: TRUE_LABELS[session.keys[index]]})
        session.update_metrics(session.refit())
        estimate = session.accuracy_estimate
        assert 5 <= random_query_count <= 12
        assert 12 <= estimate.rows == len(session.table.get_random_sample_keys()) < 25
        assert estimate.accuracy > 0.9
        assert session.churn.has_converged
        assert FewShotClassifier.load(export_session_model(session)).model_.report.estimate.is_random_sample


def test_label_issue_is_listed_until_its_label_is_confirmed(open_session):
    write_table(LABELS[:60])
    with open_session("in.csv") as session:
        session.active_learner.encode_next_batch()
        mislabelled_key = next(key for key in KEYS[60:] if TRUE_LABELS[key] == "体育")
        label_rows(session, {mislabelled_key: "财经"})
        session.refit()
        first_row = query_rows(session, "label_issue")["rows"][0]
        assert (first_row["key"], first_row["prediction"]) == (mislabelled_key, "体育")
        label_rows(session, {mislabelled_key: "财经"})
        assert mislabelled_key not in [row["key"] for row in query_rows(session, "label_issue")["rows"]]


def test_exported_table_has_renamed_classes_and_checked_rows(open_session):
    with open_session("in.csv", levels=True) as session:
        label_rows(session, {key: TRUE_LABELS[key] for key in KEYS[3:12]} | {KEYS[12]: session.task.other})
        session.apply_event(RenameEvent(do="rename", name="体育", to="生活/体育"))
        exported = pd.read_csv(export_filled_table(session)).fillna({"checked": ""})
    assert exported.label[:4].tolist() == ["生活/体育", "财经", "美食", "生活/体育"]
    assert exported.checked[:14].tolist() == ["", "", "", *"✓" * 10, ""]
    assert exported.label[12] == "以上都不是"
    assert (exported.label.str[-2:] == LABELS).mean() > 0.8


def test_export_does_not_overwrite_an_edited_export(training_sets, open_session):
    with open_session("in.csv") as session:
        first_path = export_filled_table(session)
        first_path.write_text("corrected")
        assert export_filled_table(session).name == "in-filled-2.csv"
    assert (first_path.name, first_path.read_text()) == ("in-filled.csv", "corrected")


def test_one_class_and_other_label_fit_a_binary_model(open_session):
    write_table([])
    with open_session("in.csv", classes=["体育"]) as session:
        expected = [label if label == "体育" else session.task.other for label in LABELS]
        label_rows(session, dict(zip(KEYS[:18], expected, strict=False)))
        assert (pd.read_csv(export_filled_table(session)).label == expected).mean() > 0.9
        assert set(FewShotClassifier.load(export_session_model(session)).classes_) == set(expected)


def test_variant_of_hierarchical_other_label_is_rejected_as_a_class_name(open_session, expect_error):
    with open_session("in.csv", levels=True, other="其他/无") as session, expect_error("'其他/无'"):
        session.apply_event(DescribeEvent(do="describe", name="其他／无", is_new=True))
