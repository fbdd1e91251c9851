import pytest

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.loading import build_classes, validate_examples
from vpt_pipeline.tables.provenance import LabelSource

JOINED_LABEL_CASES = [
    ["体育,游戏", "游戏,体育", "财经"],
    ["体育", "游戏", "体育、游戏"],
    ["体育", "游戏", "体育/游戏"],
]


def fit_classifier(labels, declared_classes=()):
    texts = [f"第{index}条" for index in range(len(labels))]
    return FewShotClassifier("tfidf", list(declared_classes)).fit(texts, labels)


@pytest.mark.parametrize("variant", ["体 育", "體育", "体育。"])
def test_nearly_identical_class_names_log_a_warning(variant, caplog):
    build_classes(["体育", variant, "C", "C#", "C++", "1.5", "15"], {})
    (record,) = caplog.records
    assert record.args == (" and ".join(sorted(["体育", variant])),)


def test_conflicting_labels_are_reported_regardless_of_punctuation(caplog):
    examples = Examples(["我要退款", "我要退款。", "好😊", "好😡"], ["退款", "查物流", "好", "差"], [2, 3, 4, 5])
    validate_examples(examples, "in.csv: ")
    (record,) = caplog.records
    assert record.args == ("in.csv: ", "2 (退款) and 3 (查物流)")


def test_blank_texts_are_dropped_with_their_row_numbers_and_label_sources():
    sources = [LabelSource.TYPED, LabelSource.RANDOM, LabelSource.CHOSEN]
    examples = validate_examples(Examples(["a", "", "c"], ["x", "y", "z"], [2, 3, 7], sources), "")
    assert examples == Examples(["a", "c"], ["x", "z"])
    assert examples.row_numbers == [2, 7]
    assert examples.label_sources == [LabelSource.TYPED, LabelSource.CHOSEN]


@pytest.mark.slow
@pytest.mark.parametrize("labels", JOINED_LABEL_CASES)
def test_single_label_fit_rejects_joined_labels(labels):
    with pytest.raises(VptError, match=r"task\.multi_label=true"):
        fit_classifier(labels)


@pytest.mark.slow
@pytest.mark.parametrize("labels", JOINED_LABEL_CASES)
def test_single_label_fit_accepts_joined_labels_declared_as_classes(labels):
    assert len(fit_classifier(labels, declared_classes=labels).classes_) == len(labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "labels",
    [
        ["中医学/中药学", "Arts, crafts", "Arts, music", "C++", "C"],
        ["售后/其他", "售后/退款", "物流/其他", "物流/查询"],
    ],
)
def test_single_label_fit_accepts_separators_inside_class_names(labels):
    assert len(fit_classifier(labels).classes_) == len(labels)
