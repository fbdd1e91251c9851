"""Label sources across `vpt fill`, labelling sessions and edits to the table, with a fake trainer."""

from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from synthetic_data import CLASS_NAMES, make_single_label_rows, write_labelled_csv

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.labelling.deduplicated_table import get_text_key
from vpt_pipeline.labelling.label_state import DescribeEvent, LabelEvent, RenameEvent, UndoEvent
from vpt_pipeline.labelling.session import export_filled_table
from vpt_pipeline.tables.provenance import LabelSource, ProvenanceRecord, infer_sources

pytestmark = pytest.mark.usefixtures("training_sets")

TEXTS, LABELS = make_single_label_rows(CLASS_NAMES, 20)
KEYS = list(map(get_text_key, TEXTS))
TYPED, RANDOM, CHOSEN, BULK, MODEL = LabelSource


def pad_labels(labels):
    return [*labels, *[""] * (len(TEXTS) - len(labels))]


def write_table(labelled_count):
    write_labelled_csv("in.csv", TEXTS, pad_labels(LABELS[:labelled_count]))


def read_frame(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def edit_cells(path, values_by_index, column="label"):
    frame = read_frame(path)
    frame.loc[list(values_by_index), column] = list(values_by_index.values())
    frame.to_csv(path, index=False)


def label_rows(session, labels_by_key, **event_fields):
    session.apply_event(LabelEvent(do="label", rows=labels_by_key, **event_fields))


def map_first_texts(labels):
    return dict(zip(TEXTS, labels, strict=False))


@pytest.fixture
def two_column_table():
    """Write in.csv with 12 labels in the column `topic` and 8 in `tone`."""
    tones = pad_labels(["好评", "差评"] * 4)[::-1]
    pd.DataFrame({"text": TEXTS, "topic": pad_labels(LABELS[:12]), "tone": tones}).to_csv("in.csv", index=False)


@pytest.mark.parametrize("input_name", ["in.csv", "out.csv"])
def test_each_label_column_has_separate_provenance(two_column_table, run_fill, training_sets, input_name):
    run_fill("in.csv", "out.csv", "topic")
    run_fill(input_name, "out.csv", "tone")
    assert run_fill(input_name, "out.csv", "topic").count_sources() == {TYPED: 12, MODEL: 48}
    assert list(map(len, training_sets)) == [12, 8, 12]
    frame = read_frame("out.csv")
    assert list(frame)[3:6] == ["confidence", "checked", "filled_as"]
    assert list(frame)[6:] == ["tone_confidence", "tone_checked", "tone_filled_as"]
    assert (frame[["topic", "tone"]] != "").all(axis=None)
    assert [len(read_labelled_table(Path("out.csv"), label_column=name).texts) for name in ("topic", "tone")] == [12, 8]


def test_two_filled_columns_require_label_column_option(two_column_table, run_fill, expect_error):
    run_fill("in.csv", "out.csv", "topic")
    run_fill("out.csv", "out.csv", "tone")
    with expect_error("topic, tone", "--label-column"):
        run_fill("out.csv", "out.csv")


def test_swapped_headers_and_deleted_columns_are_rejected(two_column_table, run_fill, expect_error):
    run_fill("in.csv", "out.csv", "topic")
    filled_once = read_frame("out.csv")
    run_fill("out.csv", "out.csv", "tone")
    filled_twice = read_frame("out.csv")
    for edited_frame, expected_values in (
        (filled_twice.rename(columns={"topic": "tone", "tone": "topic"}), ["filled_as", "'topic'", "'tone'"]),
        (filled_twice.drop(columns="tone_filled_as"), ["tone_filled_as", "tone_confidence"]),
        (filled_once.drop(columns="topic"), ["filled_as", "'tone'", "confidence", "checked"]),
    ):
        edited_frame.to_csv("edited.csv", index=False)
        with expect_error(*expected_values):
            read_labelled_table(Path("edited.csv"), label_column="tone")


def test_swapped_headers_of_columns_with_equal_classes_are_rejected(run_fill, expect_error):
    labels = pad_labels(["yes", "no"] * 3)
    pd.DataFrame({"text": TEXTS, "urgent": labels, "spam": labels}).to_csv("in.csv", index=False)
    for column in ("urgent", "spam"):
        run_fill("in.csv", "out.csv", column)
    read_frame("out.csv").rename(columns={"urgent": "spam", "spam": "urgent"}).to_csv("out.csv", index=False)
    with expect_error("filled_as", "'urgent'", "'spam'"):
        read_labelled_table(Path("out.csv"), label_column="spam")


def test_highlighted_workbook_without_provenance_columns_is_rejected(run_fill, expect_error):
    write_table(12)
    run_fill("in.csv", "out.xlsx")
    workbook = openpyxl.load_workbook("out.xlsx")
    workbook.active.delete_cols(3, 3)
    workbook.save("out.xlsx")
    with expect_error("out.xlsx", "48", "filled_as"):
        read_labelled_table(Path("out.xlsx"))


def test_partially_sorted_rows_are_rejected(run_fill, expect_error):
    write_table(3)
    run_fill("in.csv", "out.csv")
    frame = read_frame("out.csv")
    frame.loc[:7, ["text", "label"]] = frame.loc[7::-1, ["text", "label"]].to_numpy()
    frame.to_csv("out.csv", index=False)
    with expect_error("5 rows", "filled_as"):
        read_labelled_table(Path("out.csv"))


def test_edited_texts_keep_their_provenance(run_fill):
    write_table(3)
    run_fill("in.csv", "out.csv")
    edit_cells("out.csv", {index: f"edited {index}" for index in range(10, 18)}, "text")
    edit_cells("out.csv", {10: "军事"})
    assert read_labelled_table(Path("out.csv")).label_sources == [TYPED] * 3 + [CHOSEN]


@pytest.mark.parametrize(
    ("label_prediction_pairs", "expected"),
    [
        ([("运动", "体育")] * 5 + [("财经", "体育")], [MODEL] * 5 + [CHOSEN]),  # a rename, and one correction
        ([("运动", "体育"), ("运动", "")], [BULK, TYPED]),
        ([("运动|财经", "体育|财经"), ("运动", "体育"), ("运动", "")], [BULK, BULK, TYPED]),
        ([("财经", "体育")] * 3 + [("财经", "财经")], [BULK] * 3 + [MODEL]),  # a merge
        ([("财经", "体育"), ("财经", "财经"), ("体育", "")], [CHOSEN, MODEL, TYPED]),
        ([("财经", "体育")] * 10 + [("体育", "")], [BULK] * 10 + [TYPED]),
        ([("财经", "体育")] * 20 + [("体育", "体育")], [BULK] * 20 + [MODEL]),
        ([("财经, 体育", "体育|财经")], [MODEL]),
    ],
)
def test_replacing_a_class_in_all_predictions_is_not_a_correction(label_prediction_pairs, expected):
    labels, predictions = zip(*label_prediction_pairs, strict=True)
    records = [ProvenanceRecord(prediction, MODEL if prediction else None) for prediction in predictions]
    assert infer_sources(list(labels), records) == expected


@pytest.mark.parametrize(
    ("labelled_text", "unlabelled_text", "is_duplicate"),
    [
        ("Arrived today :)", "Arrived today :(", False),
        ("余额-500元", "余额500元", False),
        ("4.5", "45", False),
        ("體育ＡＢ  news", "体育AB news", True),
    ],
)
def test_label_is_copied_only_between_texts_equal_after_normalization(
    run_fill, open_session, labelled_text, unlabelled_text, is_duplicate
):
    write_labelled_csv("in.csv", [*TEXTS[:6], labelled_text, unlabelled_text], [*LABELS[:6], "体育", ""])
    assert (run_fill("in.csv", "out.csv").label_updates[-1].confidence == 1) == is_duplicate
    with open_session("in.csv") as session:
        assert len(session.keys) == (7 if is_duplicate else 8)


def test_bulk_labels_are_exported_but_excluded_from_training_and_evaluation(run_fill, open_session, training_sets):
    write_table(0)
    with open_session("in.csv", classes=CLASS_NAMES) as session:
        for key in session.keys[:12]:
            label_rows(session, {key: "体育"})
        label_rows(session, dict.fromkeys(session.keys, "财经"), source="bulk")
        assert session.build_training_set().examples.label_sources == [RANDOM] * 12
        assert session.select_next_row(at_random=True) == (12, True)  # a bulk-labelled row can still be queried
        path = export_filled_table(session)
    assert read_frame(path).checked.tolist().count("✓") == 12
    assert run_fill(path, path).count_sources() == {RANDOM: 12, BULK: 48}
    assert read_frame(path).label.value_counts().to_dict() == {"财经": 48, "体育": 12}
    assert read_labelled_table(path).label_sources == [RANDOM] * 12
    assert set(map(len, training_sets)) == {12}


def test_batch_labelled_rows_are_used_for_training_but_not_evaluation(open_session):
    write_table(0)
    with open_session("in.csv", classes=CLASS_NAMES) as session:
        label_rows(session, dict.fromkeys(session.keys[:20], "财经"))
        examples = session.build_training_set().examples
    assert examples.label_sources == [CHOSEN] * 20
    assert examples.get_sample_indices() == []


def test_rename_event_does_not_mark_rows_as_checked(open_session):
    write_table(12)
    with open_session("in.csv") as session:
        session.apply_event(RenameEvent(do="rename", name="体育", to="运动"))
        label_rows(session, {KEYS[20]: "运动"})
        path = export_filled_table(session)
    frame = read_frame(path)
    assert frame.index[frame.checked != ""].tolist() == [20]
    assert frame.label[:3].tolist() == ["运动", "财经", "美食"]
    assert read_labelled_table(path).label_sources[:12] == [TYPED] * 12


def test_fill_applies_journal_events_except_over_corrections(run_fill, open_session, training_sets):
    write_table(3)
    with open_session("in.csv") as session:
        for key in KEYS[3:5]:
            label_rows(session, {key: "美食"})
        run_fill("in.csv", "out.csv")
        assert training_sets[-1] == map_first_texts([*LABELS[:3], "美食", "美食"])
        edit_cells("out.csv", {4: "军事"})
        for key in KEYS[3:6]:
            label_rows(session, {key: "财经"})
        session.apply_event(RenameEvent(do="rename", name="体育", to="运动"))
    for _ in range(2):
        run_fill("in.csv", "out.csv")
        assert training_sets[-1] == map_first_texts(["运动", "财经", "美食", "财经", "军事", "财经"])


def test_journal_events_are_merged_into_an_edited_copy_once(run_fill, open_session, training_sets):
    write_table(3)
    with open_session("in.csv") as session:
        label_rows(session, {KEYS[3]: "体育"})
        session.apply_event(RenameEvent(do="rename", name="财经", to="美食"))
        run_fill("in.csv", "out.csv")
        edit_cells("out.csv", {4: "体育"})
        edit_cells("out.csv", {4: "y"}, "checked")
        session.apply_event(UndoEvent(do="undo"))
        session.apply_event(RenameEvent(do="rename", name="体育", to="运动"))
    run_fill("in.csv", "out.csv")
    assert training_sets[-1] == map_first_texts(["运动", "财经", "美食", "运动", "运动"])
    Path("out.csv").write_text(Path("out.csv").read_text("utf-8").replace("运动", "健身"), "utf-8")
    run_fill("in.csv", "out.csv")
    assert training_sets[-1] == map_first_texts(["健身", "财经", "美食", "健身", "健身"])


def test_in_place_fill_is_rejected_while_a_session_is_open(run_fill, open_session, expect_error):
    write_table(3)
    run_fill("in.csv", "out.csv")
    with open_session("out.csv"), expect_error("vpt label", "out.csv.labels.jsonl"):
        run_fill("out.csv", "out.csv")


def test_events_are_not_replayed_after_an_in_place_fill(run_fill, open_session, training_sets):
    write_table(3)
    run_fill("in.csv", "out.csv")
    with open_session("out.csv") as session:
        label_rows(session, {KEYS[0]: "美食"})
        session.apply_event(RenameEvent(do="rename", name="财经", to="体育"))
        session.apply_event(DescribeEvent(do="describe", name="军事", description="武器"))
    run_fill("out.csv", "out.csv")
    edit_cells("out.csv", {0: "体育", 2: "财经"})
    run_fill("out.csv", "out.csv")
    assert training_sets[-1] == map_first_texts(["体育", "体育", "财经"])
    with open_session("out.csv") as session:
        assert session.state.classes["军事"] == "武器"


def test_label_event_overrides_an_earlier_table_edit_during_the_session(open_session):
    write_table(3)
    with open_session("in.csv") as session:
        edit_cells("in.csv", {3: "财经"})
        label_rows(session, {KEYS[3]: "美食"})
        assert read_frame(export_filled_table(session)).label[3] == "美食"


def test_empty_journal_allows_different_task_options(run_fill, open_session):
    write_table(3)
    with open_session("in.csv"):
        pass
    assert run_fill("in.csv", "out.csv", other="其他").count_sources() == {TYPED: 3, MODEL: 57}


def test_each_label_column_has_a_separate_journal_and_export(two_column_table, open_session):
    for column, label in (("topic", "体育"), ("tone", "好评")):
        with open_session("in.csv", column) as session:
            label_rows(session, {KEYS[30]: label})
    for column, label, export_name in (("topic", "体育", "in-filled.csv"), ("tone", "好评", "in-filled-2.csv")):
        with open_session("in.csv", column) as session:
            assert session.state.labels[KEYS[30]] == label
            assert export_filled_table(session).name == export_name


def test_renaming_a_column_that_has_a_journal_is_rejected(two_column_table, open_session, expect_error):
    with open_session("in.csv", "topic") as session:
        label_rows(session, {KEYS[30]: "体育"})
    read_frame("in.csv").rename(columns={"topic": "subject"}).to_csv("in.csv", index=False)
    with expect_error("in.csv.labels.jsonl", "'topic'", "--label-column"):
        open_session("in.csv", "subject")


def test_export_rereads_the_table_and_orphans_labels_of_edited_texts(open_session):
    write_table(3)
    with open_session("in.csv") as session:
        for key in KEYS[3:5]:
            label_rows(session, {key: "美食"})
        write_labelled_csv("in.csv", [*TEXTS[:4], "edited", *TEXTS[5:]], pad_labels([*LABELS[:3], "", "", "军事"]))
        assert read_labelled_table(export_filled_table(session)).labels == [*LABELS[:3], "美食", "军事"]
    with open_session("in.csv") as session:
        assert session.table.get_orphaned_labels() == {KEYS[4]: "美食"}


@pytest.mark.parametrize("suffix", [".xlsx", ".csv", ".parquet", ".jsonl"])
def test_formatted_numeric_labels_are_not_corrections_in_a_second_fill(run_fill, training_sets, suffix):
    workbook = openpyxl.Workbook()
    workbook.active.append(["text", "label"])
    for row_number, text in enumerate(TEXTS, 2):
        workbook.active.cell(row_number, 1, text)
        if row_number < 14:
            workbook.active.cell(row_number, 2, [1.1, 1.25, 2][row_number % 3]).number_format = "0.00"
    workbook.save("in.xlsx")
    run_fill("in.xlsx", f"out{suffix}")
    assert run_fill(f"out{suffix}", f"out{suffix}").count_sources() == {TYPED: 12, MODEL: 48}
    assert training_sets[0] == training_sets[1]


def test_occupied_cell_in_provenance_columns_is_rejected_before_fitting(run_fill, training_sets, expect_error):
    workbook = openpyxl.Workbook()
    for row in [("text", "label"), *zip(TEXTS, pad_labels(LABELS[:6]), strict=True)]:
        workbook.active.append([cell or None for cell in row])
    workbook.active["D5"] = "a note"
    workbook.save("in.xlsx")
    with expect_error("D5"):
        run_fill("in.xlsx", "out.xlsx", "label")
    assert training_sets == []
