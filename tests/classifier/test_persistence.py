import json
import re
import shutil

import numpy as np
import pytest
import tiny_models
from synthetic_data import CLASS_NAMES, make_single_label_rows

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.datasets.artifacts import ModelDataset
from vpt_pipeline.encoders import checkpoint, pretrained
from vpt_pipeline.methods import METHODS
from vpt_pipeline.storage import artifact


@pytest.fixture
def model_directory(fitted_model_directory, tmp_path):
    """A private copy of the fitted demo model."""
    return shutil.copytree(fitted_model_directory, tmp_path / "model")


def load_precision(directory, overrides=None):
    return FewShotClassifier.load(directory, overrides).model_.settings.compute.precision


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_round_trips_with_class_names_of_any_length(make_classifier, demo_table, method, tmp_path):
    class_names = ["车", "体育", "体育用品", "计算机科学与技术", "5G手机"]
    texts = list(demo_table.text[:10])
    classifier = make_classifier(method).fit(texts, class_names * 2)
    classifier.save(tmp_path / "model")
    loaded = FewShotClassifier.load((tmp_path / "model").rename(tmp_path / "moved"))
    expected = classifier.predict_proba(texts)
    assert loaded.classes_.tolist() == sorted(class_names)
    assert expected.std() > 0
    np.testing.assert_allclose(loaded.predict_proba(texts), expected, atol=1e-6)
    assert f"{classifier.model_.report.estimate.accuracy:.1%}" in loaded.summary()


def test_saved_model_contains_no_training_text(model_directory, demo_table):
    contents = b"".join(path.read_bytes() for path in model_directory.iterdir())
    assert not any(text.encode() in contents for text in demo_table.text)


def test_saved_model_records_its_format_and_class_counts(model_directory):
    assert json.loads((model_directory / "model.json").read_bytes())["format"] == 3
    assert re.search(r"体育: 30\b", (model_directory / "MODEL_CARD.md").read_text("utf-8"))


def test_model_card_has_the_selected_settings_and_omits_unused_ones(model_directory):
    card = (model_directory / "MODEL_CARD.md").read_text("utf-8")
    assert re.search("multiview.kernel: (True|False)", card)
    assert not re.search("None|alpha|inversion", card)


def test_model_card_has_the_alpha_of_a_tower_view(make_classifier, tiny_checkpoints, tmp_path):
    towers = {"backbone": tiny_checkpoints["cloze"], "image_encoder": tiny_checkpoints["siglip"]}
    classifier = make_classifier(overrides=towers | {"multiview.views.tower": 1})
    classifier.fit(*make_single_label_rows(CLASS_NAMES, 8)).save(tmp_path)
    assert "alpha: 0.5\n" in (tmp_path / "MODEL_CARD.md").read_text("utf-8")


def test_kernel_head_round_trips_and_its_card_discloses_the_stored_embeddings(make_classifier, tmp_path):
    classifier = make_classifier(overrides={"multiview.kernel": True}).fit(*make_single_label_rows(CLASS_NAMES, 6))
    classifier.save(tmp_path)
    assert classifier.model_.report.has_kernel
    assert "embeddings" in (tmp_path / "MODEL_CARD.md").read_text("utf-8")
    texts, labels = make_single_label_rows(CLASS_NAMES, 10, seed=1)
    loaded = FewShotClassifier.load(tmp_path)
    np.testing.assert_allclose(loaded.predict_proba(texts), classifier.predict_proba(texts), atol=1e-6)
    assert loaded.score(texts, labels) > 0.9
    assert loaded.model_.report.selected_settings == {"multiview.kernel": True, "multiview.self_training": False}
    assert loaded.model_.settings.multiview.self_training is None  # so that a refit selects again


def test_explicit_float32_precision_is_stored_and_can_be_overridden(
    model_directory, make_classifier, demo_table, tmp_path
):
    directory = tmp_path / "float32"
    classifier = make_classifier(overrides={"compute.precision": "float32"})
    classifier.fit(demo_table.text[:12], demo_table.label[:12]).save(directory)
    assert (load_precision(model_directory), load_precision(directory)) == ("auto", "float32")
    kedro_model = ModelDataset(str(directory), resolve_settings().compute.model_dump_json()).load()
    assert kedro_model.settings.compute.precision == "float32"
    assert load_precision(directory, {"compute.precision": "auto"}) == "auto"


def test_load_rejects_overrides_of_training_settings(model_directory):
    with pytest.raises(VptError, match=r"compute\.\*.* template"):
        FewShotClassifier.load(model_directory, {"template": "generic"})


@pytest.mark.parametrize("pattern", ["*.safetensors", "model.json"])
@pytest.mark.parametrize(
    "damage_file",
    [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-40])],
    ids=["deleted", "truncated"],
)
def test_load_names_a_missing_or_truncated_file(model_directory, pattern, damage_file):
    (path,) = model_directory.glob(pattern)
    damage_file(path)
    with pytest.raises(VptError, match=path.name):
        FewShotClassifier.load(model_directory)


def test_load_rejects_a_newer_format(model_directory):
    path = model_directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format": 99}))
    with pytest.raises(VptError, match=r"format\D+99"):
        FewShotClassifier.load(model_directory)


def test_an_interrupted_save_keeps_the_previous_model(model_directory, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    classifier = FewShotClassifier.load(model_directory).add_class("军事")
    monkeypatch.setattr(artifact, "write_atomically", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        classifier.save(model_directory)
    assert len(FewShotClassifier.load(model_directory).classes_) == 6


def test_save_requires_force_for_a_directory_with_other_files(model_directory, tmp_path):
    (tmp_path / "model-00001-of-00002.safetensors").touch()
    with pytest.raises(VptError, match="force=True"):
        FewShotClassifier.load(model_directory).save(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
def test_prediction_rejects_modified_encoder_weights(make_classifier, tmp_path):
    encoder_path = tiny_models.build_checkpoint("sentence", tmp_path / "encoder")
    classifier = make_classifier(overrides={"multiview.sentence_encoder": encoder_path})
    classifier.fit(["主队", "央行"], ["体育", "财经"]).save(tmp_path / "model")
    tiny_models.build_checkpoint("sentence", tmp_path / "encoder", seed=5)
    for cached_function in (checkpoint._fetch_directory, pretrained.load_tokenizer_info, pretrained.load_once):
        cached_function.cache_clear()
    with pytest.raises(VptError, match=re.escape(encoder_path)):
        FewShotClassifier.load(tmp_path / "model").predict(["新的一句"])
