import json
import pickle
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from synthetic_data import CLASS_CHARACTERS, CLASS_NAMES, make_multilabel_rows, make_single_label_rows

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.classifier.distillation import MissingClassesError, check_class_coverage
from vpt_pipeline.classifier.predictions import Predictions
from vpt_pipeline.config.resolution import resolve_settings


def make_mixed_texts(count, seed):
    """Return texts that mix the classes' characters in random proportions, so some are near a decision boundary."""
    rng = np.random.default_rng(seed)
    characters = np.array([list(CLASS_CHARACTERS[name]) for name in CLASS_NAMES])
    mixtures = rng.dirichlet([0.5] * 3, count)
    return ["".join(characters[rng.choice(3, 14, p=mixture), rng.integers(8, size=14)]) for mixture in mixtures]


def make_texts(class_names, count_per_class, seed):
    texts, _ = make_single_label_rows(class_names, count_per_class, seed=seed)
    return texts


@pytest.fixture(scope="module")
def teacher(distillation_directory):
    return FewShotClassifier.load(distillation_directory / "teacher")


@pytest.fixture(scope="module")
def student(distillation_directory):
    return FewShotClassifier.load(distillation_directory / "student")


def test_student_is_accurate_without_an_encoder(student):
    assert student.score(*make_single_label_rows(CLASS_NAMES, 20, seed=2)) > 0.95
    assert not student.model_.featurizer.encoders


def test_student_reports_its_held_out_count(student):
    assert student.model_.report.distillation.held_out == 48
    assert " 48 " in student.summary()


def test_student_detects_out_of_scope_texts(student):
    assert student.predict_table(["qwertyzx", "N/A"]).out_of_scope.all()
    assert student.predict_table(make_texts(CLASS_NAMES, 20, seed=2)).out_of_scope.mean() < 0.2


def test_pickled_student_gives_the_same_probabilities(student):
    texts = make_texts(CLASS_NAMES, 20, seed=2)
    unpickled = pickle.loads(pickle.dumps(student))
    np.testing.assert_array_equal(unpickled.predict_proba(texts), student.predict_proba(texts))


def test_student_predictions_are_independent_of_batch_and_script(student):
    texts = ["主队 abc", "央行\n降准", "", "😀", "红烧肉", "紅燒肉"]
    batch_probabilities = student.predict_proba(texts)
    single_probabilities = np.vstack([student.predict_proba([text]) for text in texts])
    np.testing.assert_allclose(single_probabilities, batch_probabilities, atol=1e-6)
    np.testing.assert_allclose(batch_probabilities[-1], batch_probabilities[-2], atol=1e-6)


def test_teacher_and_student_predict_html_as_its_visible_text(teacher, student):
    texts = make_texts(CLASS_NAMES, 2, seed=3)
    html_texts = [f'<style>p {{margin: 0}}</style><p class="body">{text}&nbsp;</p>' for text in texts]
    for classifier in (teacher, student):
        pd.testing.assert_frame_equal(classifier.predict_table(html_texts), classifier.predict_table(texts))


@pytest.mark.slow
def test_reported_agreement_matches_the_agreement_on_new_texts(teacher):
    student = teacher.distil(make_mixed_texts(1000, seed=0))
    test_texts = make_mixed_texts(400, seed=1)
    agreement = (student.predict(test_texts) == teacher.predict(test_texts)).mean()
    assert 0.6 < agreement < 0.99
    assert student.model_.report.distillation.agreement == pytest.approx(agreement, abs=0.07)


@pytest.mark.slow
def test_escalation_defers_the_most_uncertain_texts_to_the_teacher(teacher, tmp_path):
    train_texts = make_mixed_texts(500, seed=0)
    test_texts = [*make_mixed_texts(300, seed=1), ""]
    teacher.distil(train_texts, escalate=True).save(tmp_path)
    cascade = FewShotClassifier.load(tmp_path)
    cascade_probabilities = cascade.predict_proba(test_texts)
    student_probabilities = teacher.distil(train_texts).predict_proba(test_texts)
    teacher_probabilities = teacher.predict_proba(test_texts)

    is_escalated = ~np.isclose(cascade_probabilities, student_probabilities).all(axis=1)
    margins = np.diff(np.sort(student_probabilities), axis=1)[:, -1]
    assert 0 < is_escalated.mean() < 0.3
    assert margins[is_escalated].max() < margins[:-1][~is_escalated[:-1]].min()
    np.testing.assert_allclose(cascade_probabilities[is_escalated], teacher_probabilities[is_escalated], atol=1e-5)
    assert cascade.predict(test_texts)[-1] is None
    assert cascade.model_.with_false_rejection_rate(0.3).escalation.teacher.settings.task.lost_share == 0.3


@pytest.mark.slow
def test_student_of_a_multilabel_teacher_is_multilabel(make_classifier):
    unlabelled_texts, _ = make_multilabel_rows(60, seed=1)
    student = make_classifier().fit(*make_multilabel_rows(10)).distil(unlabelled_texts, escalate=True)
    assert student.score(*make_multilabel_rows(10, seed=2)) > 0.75


def test_student_keeps_hierarchical_labels(make_classifier):
    texts, labels = make_single_label_rows(CLASS_NAMES, 8)
    paths = [f"{'新闻' if label == '财经' else '生活'}/{label}" for label in labels]
    student = make_classifier(levels=True).fit(texts, paths).distil(make_texts(CLASS_NAMES, 50, seed=1))
    assert student.predict_table(texts[:3]).parent.tolist() == ["生活", "新闻", "生活"]


def test_student_keeps_integer_labels(make_classifier):
    texts, labels = make_single_label_rows(CLASS_NAMES, 8)
    teacher = make_classifier().fit(texts, [CLASS_NAMES.index(label) for label in labels])
    assert teacher.distil(make_texts(CLASS_NAMES, 50, seed=1)).predict(texts[:3]).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_student_flags_texts_with_no_known_word_as_out_of_scope(teacher, tmp_path):
    suffixes = ["!", "?", ""]
    texts = [text + suffixes[index % 3] for index, text in enumerate(make_mixed_texts(300, seed=0))]
    teacher.distil(texts).save(tmp_path)
    table = FewShotClassifier.load(tmp_path).predict_table(["привет мир", "привет!", "龘靐?", "主队绝杀!"])
    assert table.out_of_scope.tolist() == [True, True, True, False]
    assert table.confidence[:3].tolist() == pytest.approx([1 / 3] * 3, abs=1e-3)


@pytest.mark.parametrize(
    ("model_name", "table_name", "expected_pattern"),
    [("student", "texts.csv", "student.*teacher"), ("teacher", "train.csv", r"100\D+24\b")],
    ids=["student as teacher", "too few texts"],
)
def test_distil_command_rejects_invalid_input(
    run_cli, distillation_directory, tmp_path, model_name, table_name, expected_pattern
):
    inputs = (distillation_directory / model_name, distillation_directory / table_name)
    assert re.search(expected_pattern, run_cli("distil", *inputs, "--out", tmp_path / "out", expect_failure=True))


def test_distil_command_does_not_overwrite_the_teacher(run_cli, distillation_directory):
    teacher_directory = distillation_directory / "teacher"
    arguments = (teacher_directory, distillation_directory / "texts.csv", "--out", teacher_directory, "--force")
    assert str(teacher_directory) in run_cli("distil", *arguments, expect_failure=True)


def test_distil_rejects_settings_outside_the_student_section(teacher):
    with pytest.raises(VptError, match=r"student\.\*.* template"):
        teacher.distil([], settings={"template": "[MASK]{text}"})


def test_student_rejects_add_class(run_cli, distillation_directory, tmp_path):
    arguments = (distillation_directory / "student", "军事", "--out", tmp_path / "out")
    assert "`vpt distil`" in run_cli("add-class", *arguments, expect_failure=True)


def test_student_rejects_fit(distillation_directory):
    with pytest.raises(VptError, match="vpt distil"):
        FewShotClassifier.load(distillation_directory / "student").fit(*make_single_label_rows(CLASS_NAMES, 2))


def test_saved_student_contains_no_training_text(distillation_directory):
    contents = b"".join(path.read_bytes() for path in (distillation_directory / "student").iterdir())
    assert not any(text.encode() in contents for text in pd.read_csv(distillation_directory / "texts.csv").text)


def test_exported_student_predicts(run_cli, distillation_directory, tmp_path):
    directory = shutil.copytree(distillation_directory / "student", tmp_path / "student")
    run_cli("export", directory, "--out", tmp_path / "export")
    output = run_cli("predict", tmp_path / "export", "--text", "主队绝杀", "--format", "jsonl")
    assert json.loads(output)["prediction"] == "体育"


def test_distil_rejects_an_absent_class_and_reports_a_rare_one(teacher):
    common_texts = make_texts(CLASS_NAMES[:2], 100, seed=1)
    with pytest.raises(MissingClassesError, match=rf": {CLASS_NAMES[2]}\."):
        teacher.distil(common_texts)
    student = teacher.distil(common_texts + make_texts(CLASS_NAMES[2:], 5, seed=2))
    assert student.model_.report.distillation.rare_classes == CLASS_NAMES[2:]


def simulate_teacher(class_sizes, separation=2.5, prior=1, temperature=1):
    """Return the predictions of a noisy teacher, which is calibrated at `temperature` 1."""
    one_hot = np.repeat(np.eye(len(class_sizes)), class_sizes, axis=0)
    logits = separation * (separation * one_hot + np.random.default_rng(0).normal(size=one_hot.shape))
    probabilities = softmax(logits / temperature + np.log(prior), axis=1)
    class_names = list("abcdefghij"[: len(class_sizes)])
    return Predictions.from_probabilities(class_names, resolve_settings().task, probabilities, None)


@pytest.mark.parametrize(("class_size", "present_count"), [(100, 4), (500, 4), (5000, 4), (200, 9)])
def test_coverage_check_rejects_absent_classes_that_the_teacher_predicts_in_error(class_size, present_count):
    predictions = simulate_teacher([class_size] * present_count + [0] * (10 - present_count))
    assert predictions.label_mask.any(axis=0).all()
    with pytest.raises(MissingClassesError) as error:
        check_class_coverage(predictions, {})
    reported_classes = str(error.value).partition(": ")[2].partition(".")[0].split(", ")
    assert sorted(reported_classes) == predictions.classes[present_count:]


def test_coverage_check_accepts_a_long_tail_and_returns_its_rare_classes():
    predictions = simulate_teacher([3000, 1200, 500, 200, 60, 25, 5, 3, 2, 0], separation=4)
    assert sorted(check_class_coverage(predictions, {})) == list("ghij")


def test_coverage_check_finds_a_minority_class_under_the_teachers_prior():
    predictions = simulate_teacher([1900, 100], separation=1.2, prior=np.array([0.95, 0.05]))
    assert check_class_coverage(predictions, {"a": 57, "b": 3}) == []


def test_coverage_check_finds_every_class_of_an_underconfident_teacher():
    assert check_class_coverage(simulate_teacher([1000, 300, 100], temperature=10), {}) == []
