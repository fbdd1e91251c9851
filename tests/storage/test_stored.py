"""Backward compatibility of released artifacts. Add samples to tests/stored, but never regenerate one."""

import json
from pathlib import Path

import numpy as np
import pytest
from skip_policy import skip_when_offline

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.classifier.persistence import load_model
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.backbones.contrastive import ContrastiveBackbone
from vpt_pipeline.methods.vpt.visual_prompts import VisualPrompts
from vpt_pipeline.storage.migrations import migrate_manifest
from vpt_pipeline.study.results import load_cell_results

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "stored"


def get_sample_name(path):
    return path.parent.relative_to(SAMPLES_DIRECTORY).as_posix()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(SAMPLES_DIRECTORY.glob("*/*/answers.json")), ids=get_sample_name)
def test_stored_model_reproduces_its_probabilities(path):
    expected = json.loads(path.read_bytes())
    with skip_when_offline():
        probabilities = load_model(path.parent, {"compute.precision": "float32"}).predict(list(expected)).probabilities
    np.testing.assert_allclose(probabilities, list(expected.values()), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(SAMPLES_DIRECTORY.glob("*/*/predictions.json")), ids=get_sample_name)
def test_tiny_stored_model_reproduces_its_predictions_before_and_after_saving(path, tmp_path, monkeypatch):
    if not (path.parent / "onnx").exists():
        monkeypatch.chdir(SAMPLES_DIRECTORY)  # the models name their encoder by the relative path encoders/tiny-bert
    expected = json.loads(path.read_bytes())
    texts = list(expected)
    tolerance = 0.05 if "int8" in path.parent.name else 2e-3  # int8 rounding depends on the processor
    original = FewShotClassifier.load(path.parent, {"compute.precision": "float32"})
    original.save(tmp_path / "model")
    for classifier in (original, FewShotClassifier.load(tmp_path / "model")):
        table = classifier.predict_table(texts)
        probabilities = classifier.predict_proba(texts)
        for index, row in enumerate(expected.values()):
            assert table.prediction[index] == row["label"]
            class_probabilities = dict(zip(classifier.classes_, probabilities[index], strict=True))
            assert class_probabilities == pytest.approx(row["probabilities"], abs=tolerance)
            if "out_of_scope" in row:  # not recorded for format 1, which lacks the column, or for int8
                assert table.out_of_scope[index] == row["out_of_scope"]


@pytest.mark.slow
@pytest.mark.parametrize("role", ["student", "teacher"])
def test_stored_student_and_teacher_reproduce_their_prediction_rows(role):
    directory = SAMPLES_DIRECTORY / "2" / "student"
    expected = json.loads((directory / "rows.json").read_bytes())[role]
    student = load_model(directory, {"compute.precision": "float32"})
    model = student if role == "student" else student.escalation.teacher
    with skip_when_offline():
        rows = model.predict(list(expected)).to_rows()
    assert [list(row) for row in rows] == [pytest.approx(row, abs=2e-3) for row in expected.values()]


def test_partial_multiview_settings_of_an_extension_are_migrated():
    settings = {
        "text": {"max_characters": 9},
        "multiview": {"sentence_encoder": "owner/e5-base", "sentence_pooling": None},
    }
    migrated = resolve_settings(migrate_manifest({"format": 2, "settings": settings})["settings"]).multiview
    assert (migrated.prompt, migrated.cache_prompt, migrated.windows) == ("", False, False)


def test_format_1_visual_prompts_load():
    prompts = VisualPrompts.load(SAMPLES_DIRECTORY / "1" / "visual_prompts")
    backbone = ContrastiveBackbone(prompts.backbone, resolve_settings().compute)
    assert prompts.select_embeddings(["财经"], backbone).shape == (1, 768)
    assert prompts.final_cosines["财经"] == pytest.approx(0.33, abs=0.01)


def test_format_2_visual_prompts_of_the_stitched_backbone_load():
    prompts = VisualPrompts.load(SAMPLES_DIRECTORY / "2" / "visual_prompts")
    revisions = json.loads((SAMPLES_DIRECTORY / "2" / "vpt" / "model.json").read_bytes())["revisions"]
    settings = resolve_settings({"backbone": "stitched_bert"})
    backbone = create_backbone(settings, lambda name: Checkpoint(name, revisions[name]))
    assert prompts.select_embeddings(["财经"], backbone).shape == (1, 1536)


def test_stored_study_results_load():
    cells = load_cell_results(SAMPLES_DIRECTORY / "1" / "study").values()
    assert [(cell["method"], cell["test_accuracy"]) for cell in cells] == [("vpt", 0.371), ("tfidf", 0.584)]
