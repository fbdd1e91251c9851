"""Loading rejects an artifact whose manifest and tensors are inconsistent."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.classifier.persistence import load_model
from vpt_pipeline.methods.vpt.visual_prompts import VisualPrompts
from vpt_pipeline.storage.artifact import read_artifact, write_artifact

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "stored"
MODEL_SAMPLES = sorted(
    path.parent.relative_to(SAMPLES_DIRECTORY).as_posix() for path in SAMPLES_DIRECTORY.glob("*/*/model.json")
)
CLASS_EDITS = {
    "insert": lambda classes: [["新增", ""], *classes],
    "append": lambda classes: [*classes, ["新增", ""]],
    "remove": lambda classes: classes[:-1],
    "reorder": lambda classes: classes[::-1],
    "insert and remove": lambda classes: [["新增", ""], *classes[:-1]],
}


@pytest.fixture
def copy_sample(tmp_path):
    """Return a function that copies a stored sample to a temporary directory."""
    return lambda name: shutil.copytree(SAMPLES_DIRECTORY / name, tmp_path / name)


def edit_manifest(directory, edit, kind="model", sort_keys=False):
    path = directory / f"{kind}.json"
    manifest = json.loads(path.read_bytes())
    edit(manifest)
    path.write_text(json.dumps(manifest, sort_keys=sort_keys))


def edit_tensors(directory, edit, kind="model"):
    manifest, tensors = read_artifact(directory, kind)
    del manifest["tensors"]
    write_artifact(directory, kind, manifest, edit(tensors))


@pytest.mark.parametrize("edit", CLASS_EDITS)
@pytest.mark.parametrize("name", MODEL_SAMPLES)
def test_edited_class_list_is_rejected(copy_sample, name, edit):
    directory = copy_sample(name)
    edit_manifest(directory, lambda manifest: manifest.update(classes=CLASS_EDITS[edit](manifest["classes"])))
    with pytest.raises(VptError, match=r"model\.json is damaged.*class"):
        load_model(directory)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("2/kernel", lambda manifest: manifest["added"].append(["新增", ""])),
        ("2/kernel", lambda manifest: manifest["added"].clear()),
        ("1/tfidf", lambda manifest: manifest["added"].insert(0, manifest["classes"].pop())),
        ("2/escalation", lambda manifest: manifest["escalation"]["teacher"]["classes"].pop()),
    ],
    ids=["one more added class", "no added class", "fitted class moved to added", "teacher"],
)
def test_edited_added_classes_and_teacher_classes_are_rejected(copy_sample, name, edit):
    directory = copy_sample(name)
    edit_manifest(directory, edit)
    with pytest.raises(VptError, match=r"model\.json is damaged.*classes"):
        load_model(directory)


def test_renamed_class_keeps_its_index(copy_sample):
    directory = copy_sample("2/tfidf")
    edit_manifest(directory, lambda manifest: manifest.update(classes=[["运动", ""], *manifest["classes"][1:]]))
    assert load_model(directory).class_names == ["运动", "财经", "军事"]


@pytest.mark.slow
def test_manifest_with_reordered_object_keys_loads(tmp_path):
    def sort_integer_keys(manifest):
        manifest["facts"]["rows"] = dict(sorted(manifest["facts"]["rows"].items(), key=lambda item: int(item[0])))

    texts = ["主队夺冠", "央行降准", "红烧肉汤"]
    labels = ["3", "20", "100"]
    FewShotClassifier("tfidf", classes=["20", "3", "100"]).fit(texts, labels).save(tmp_path / "model")
    for sort_keys in (False, True):
        edit_manifest(tmp_path / "model", sort_integer_keys, sort_keys=sort_keys)
        assert FewShotClassifier.load(tmp_path / "model").predict(texts).tolist() == labels


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("2/kernel", "unknown"),
        ("2/kernel", "method.unknown"),
        ("2/kernel", "method.centre.unknown"),
        ("2/kernel", "by_name.unknown"),
        ("2/kernel", "novelty.unknown"),
        ("2/kernel", "scope.unknown"),
        ("2/words", "label_sets.unknown"),
        ("2/escalation", "teacher.method.unknown"),
        ("1/vpt", "method.unknown"),
        ("2/pet", "method.unknown"),
    ],
)
def test_unknown_tensor_key_is_rejected(copy_sample, name, key):
    directory = copy_sample(name)
    edit_tensors(directory, lambda tensors: tensors | {key: np.zeros(1)})
    with pytest.raises(VptError, match=r"unknown tensor keys: \S*unknown"):
        load_model(directory)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("2/tfidf", "offsets"),
        ("2/tfidf", "by_name.idf"),
        ("2/kernel", "method.rows"),
        ("2/kernel", "method.row_weights"),
        ("2/kernel", "method.centre.mask"),
        ("2/kernel", "scope.good"),
        ("2/words", "label_sets."),
        ("2/escalation", "teacher.novelty.least"),
        ("1/pet", "method.weights."),
        ("2/efl", "method.sentences"),
        ("2/lm_bff", "method.shots"),
    ],
)
def test_missing_tensor_key_is_rejected(copy_sample, name, prefix):
    directory = copy_sample(name)
    edit_tensors(
        directory, lambda tensors: {key: array for key, array in tensors.items() if not key.startswith(prefix)}
    )
    with pytest.raises(VptError, match="missing tensor keys"):
        load_model(directory)


@pytest.mark.slow
def test_renamed_fine_tuned_weight_is_rejected_before_any_prediction(copy_sample, monkeypatch):
    directory = copy_sample("2/p_tuning")
    edit_tensors(directory, lambda tensors: {key.replace(".lstm.", ".rnn."): array for key, array in tensors.items()})
    monkeypatch.chdir(SAMPLES_DIRECTORY)
    with pytest.raises(VptError, match=r"missing tensor keys: lstm.*unknown tensor keys: rnn"):
        FewShotClassifier.load(directory).predict(["主队绝杀"])


def test_visual_prompts_with_an_inserted_class_are_rejected(copy_sample):
    directory = copy_sample("1/visual_prompts")
    edit_manifest(directory, lambda manifest: manifest["classes"].insert(0, "新增"), "visual_prompts")
    with pytest.raises(VptError, match=r"visual_prompts\.json.*2 classes"):
        VisualPrompts.load(directory)


def test_visual_prompts_with_an_unknown_tensor_key_are_rejected(copy_sample):
    directory = copy_sample("2/visual_prompts")
    edit_tensors(directory, lambda tensors: tensors | {"extra": np.zeros(1)}, "visual_prompts")
    with pytest.raises(VptError, match="unknown tensor keys: extra"):
        VisualPrompts.load(directory)
