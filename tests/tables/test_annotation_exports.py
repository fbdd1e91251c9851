"""Reading the exports of Label Studio, Prodigy, doccano and Argilla."""

import json

import pytest
from table_helpers import read_texts

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import open_table, write_table

TEXTS = ["我要退款", "快递到哪了", "快递没到我要退款"]


@pytest.fixture
def write_export(tmp_path):
    def write_columns(suffix, **columns):
        columns = {"text": TEXTS} | columns
        path = tmp_path / f"export{suffix}"
        write_table(path, list(columns), zip(*columns.values(), strict=True))
        return path

    return write_columns


def read_label_sets(path):
    labels = read_labelled_table(path, multi_label=True).labels
    return [json.loads(label) if label.startswith("[") else [label] for label in labels]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_label_studio_choices_are_read_as_labels(write_export, suffix):
    choices = ["退款", "物流", {"choices": ["退款", "物流"]}]
    path = write_export(suffix, annotation_id=[7, 8, 9], annotator=[1, 1, 1], 去向=choices)
    assert read_label_sets(path) == [["退款"], ["物流"], ["退款", "物流"]]
    with pytest.raises(VptError, match="--multi-label"):
        read_labelled_table(path)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("annotation", [{"start": 0, "end": 2, "labels": ["退款"]}, {"taxonomy": [["售后", "退款"]]}])
def test_span_and_taxonomy_annotations_are_rejected(write_export, suffix, multi_label, annotation):
    with pytest.raises(VptError, match="label holds a list or an object"):
        read_labelled_table(write_export(suffix, label=["退款", "物流", [annotation]]), multi_label)


@pytest.mark.parametrize(
    ("record", "remedy"),
    [
        ({"id": 1, "annotations": [{"result": []}], "data": {"text": "我要退款"}}, "JSON-MIN"),
        ({"id": 1, "responses": {}, "fields": {"text": "我要退款"}}, "to_datasets"),
    ],
)
def test_nested_export_error_names_the_flat_format(write_file, record, remedy):
    with pytest.raises(VptError, match=remedy):
        open_table(write_file(json.dumps([record]), "export.json"), labelled=False)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("answer", ["reject", "ignore"])
@pytest.mark.parametrize(
    "columns", [{"label": ["退款", "物流", "物流"]}, {"label": ["意图"] * 3, "accept": [["退款"], ["物流"], ["物流"]]}]
)
def test_unaccepted_prodigy_rows_are_skipped_only_for_training(write_export, suffix, answer, columns):
    path = write_export(suffix, **columns, answer=["accept", "accept", answer])
    examples = read_labelled_table(path)
    assert (examples.texts, examples.labels) == (TEXTS[:2], ["退款", "物流"])
    assert any("rejected" in note for note in examples.notes)
    assert read_texts(path) == TEXTS


def test_prodigy_answer_is_the_label_column_only_if_requested(write_export):
    path = write_export(".jsonl", _view_id=["text"] * 3, answer=["accept", "ignore", "reject"])
    assert read_labelled_table(path, label_column="answer").labels == ["accept", "reject"]
    with pytest.raises(VptError, match=r"no label column .*--label-column"):
        read_labelled_table(path)


def test_doccano_label_lists_are_unwrapped(write_export):
    path = write_export(".jsonl", id=[1, 2, 3], label=[["退款"], ["物流"], []], Comments=[[]] * 3)
    assert read_labelled_table(path).labels == ["退款", "物流", ""]


def test_doccano_joined_labels_are_split(write_export):
    path = write_export(".csv", id=[1, 2, 3], label=["C#", "物流", "退款#物流"], Comments=[""] * 3)
    assert read_label_sets(path) == [["C#"], ["物流"], ["退款", "物流"]]


@pytest.fixture
def argilla_columns():
    return {
        "intent.responses": [["退款", "退款"], ["退款", "物流"], ["物流"]],
        "intent.responses.status": [["submitted"] * 2, ["draft", "submitted"], ["discarded"]],
        "intent.suggestion": ["物流"] * 3,
    }


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_only_submitted_argilla_responses_are_labels(write_export, argilla_columns, suffix):
    assert read_labelled_table(write_export(suffix, **argilla_columns)).labels == ["退款", "物流"]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_conflicting_argilla_responses_are_rejected(write_export, argilla_columns, suffix):
    argilla_columns["intent.responses.status"][1][0] = "submitted"
    with pytest.raises(VptError, match=r"annotators disagree \(退款 and 物流\)"):
        read_labelled_table(write_export(suffix, **argilla_columns))
