import numpy as np
import pytest
import torch
from fits import fit_method

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.backbones.stitched import fit_stitching_map
from vpt_pipeline.methods.vpt.tuning import ClassPrompts
from vpt_pipeline.methods.vpt.visual_prompts import VisualPrompts, make_visual_prompts

CLASS_NAMES = ["体育", "财经新闻", "美食"]


@pytest.fixture(scope="module")
def stitched_overrides(tiny_checkpoints):
    return {"backbone": tiny_checkpoints["cloze"], "image_encoder": tiny_checkpoints["siglip"]}


@pytest.fixture(scope="module")
def create_stitched_backbone(make_settings, stitched_overrides):
    return lambda **overrides: create_backbone(make_settings(stitched_overrides, **overrides))


@pytest.fixture(scope="module")
def visual_prompts(create_stitched_backbone, make_settings, stitched_overrides):
    return make_visual_prompts(create_stitched_backbone(), CLASS_NAMES, make_settings(stitched_overrides).inversion)


@pytest.fixture(scope="module")
def stored_prompts(visual_prompts, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prompts")
    visual_prompts.save(directory)
    return VisualPrompts.load(directory)


def test_the_stitching_map_generalizes_to_held_out_words():
    rng = np.random.default_rng(0)
    latent_vectors = l2_normalize(rng.normal(size=(400, 8)))

    def embed_words(dimension):
        basis, _ = np.linalg.qr(rng.normal(size=(dimension, 8)))
        return l2_normalize(3 + latent_vectors @ basis.T)

    source, target = embed_words(32), embed_words(48)
    source_mean, weights, target_mean, radius = fit_stitching_map(source[:300], target[:300])
    predicted = target_mean + radius * l2_normalize((source[300:] - source_mean) @ weights)
    assert np.linalg.norm(predicted - target[300:], axis=1).mean() < 0.1 * radius


def test_a_soft_prompt_of_word_embeddings_equals_those_words_as_text(create_stitched_backbone):
    backbone = create_stitched_backbone()
    prompts = ClassPrompts(backbone, CLASS_NAMES, 2, 0, 2)
    (token_ids,) = backbone.tokenize(["主队"])
    prompts.vectors = backbone.towers.word_embeddings(torch.tensor([token_ids] * len(CLASS_NAMES)))
    np.testing.assert_allclose(prompts.encode(), backbone.encode([f"主队{name}" for name in CLASS_NAMES]), atol=1e-5)


@pytest.mark.slow
def test_inversion_increases_the_cosine_similarity_to_each_class_name(visual_prompts):
    curves = visual_prompts.cosine_curves
    assert (curves[:, -1] > curves[:, 0]).all()


@pytest.mark.slow
def test_stored_prompts_are_accepted_by_the_same_backbone(stored_prompts, visual_prompts, create_stitched_backbone):
    actual = stored_prompts.select_embeddings(CLASS_NAMES, create_stitched_backbone())
    np.testing.assert_array_equal(actual, visual_prompts.embeddings)


@pytest.mark.slow
def test_stored_prompts_are_rejected_with_another_template(stored_prompts, create_stitched_backbone):
    with pytest.raises(VptError, match=r"\[MASK\]：\{text\}"):
        stored_prompts.select_embeddings(CLASS_NAMES, create_stitched_backbone(template="[MASK]：{text}"))


@pytest.mark.slow
def test_another_image_tower_computes_its_own_prompts_and_rejects_stored_ones(
    stored_prompts, make_settings, stitched_overrides, tiny_checkpoints
):
    settings = make_settings(stitched_overrides, image_encoder=tiny_checkpoints["other_siglip"])
    backbone = create_backbone(settings)
    other_prompts = make_visual_prompts(backbone, CLASS_NAMES, settings.inversion)
    assert not np.allclose(other_prompts.embeddings, stored_prompts.embeddings, atol=1e-3)
    with pytest.raises(VptError, match=r"image.(tower|encoder)"):
        stored_prompts.select_embeddings(CLASS_NAMES, backbone)


def test_fit_rejects_english_texts_under_a_chinese_cloze_template(tiny_settings, stitched_overrides):
    classifier = FewShotClassifier("vpt", settings=tiny_settings | stitched_overrides)
    with pytest.raises(VptError, match="backbone=stitched"):
        classifier.fit(["a late goal", "shares fell"], ["体育", "财经"])


@pytest.mark.slow
def test_fit_accepts_mostly_chinese_texts_with_english_labels(tiny_settings, stitched_overrides):
    classifier = FewShotClassifier("vpt", settings=tiny_settings | stitched_overrides)
    classifier.fit(["nba 主队夺冠", "央行降准"], ["sport", "money"])
    assert list(classifier.classes_) == ["money", "sport"]


@pytest.mark.slow
def test_the_step_count_depends_on_the_actual_examples_per_class(make_settings, stitched_overrides, demo_table):
    settings = make_settings(stitched_overrides | {"tuning.steps": None, "k": 16})
    result = fit_method(settings, dict.fromkeys(CLASS_NAMES, ""), (demo_table.text[:3], range(3)))
    assert result.history[-1]["step"] == 4


@pytest.mark.slow
def test_an_export_predicts_like_its_model(tiny_settings, stitched_overrides, demo_table, run_cli, tmp_path):
    settings = tiny_settings | stitched_overrides | {"template": "[MASK]：{text}", "compute.precision": "float32"}
    classifier = FewShotClassifier("vpt", settings=settings).fit(demo_table.text[:24], demo_table.label[:24])
    classifier.save(tmp_path / "model")
    run_cli("export", tmp_path / "model", "--out", tmp_path / "export")
    test_texts = demo_table.text[24:40]
    actual = FewShotClassifier.load(tmp_path / "export").predict_proba(test_texts)
    np.testing.assert_allclose(actual, classifier.predict_proba(test_texts), atol=1e-3)


def test_the_default_schedule_depends_on_the_examples_per_class():
    settings = resolve_settings()
    assert [settings.get_tuning_steps(k) for k in (1, 4, 16, 500)] == [4, 10, 16, 16]
    assert [settings.get_visual_weight(k) for k in (0, 1, 8)] == [1, 1, 0.5]


@pytest.mark.parametrize(("overrides", "expected"), [({"alpha": 2}, 2), ({"backbone": "siglip2"}, 1)])
def test_the_visual_weight_does_not_decay_with_an_explicit_alpha_or_siglip2(overrides, expected):
    assert resolve_settings(overrides).get_visual_weight(8) == expected


def test_a_custom_stitched_backbone_enables_centering():
    assert resolve_settings({"backbone": "some/bert", "image_encoder": "clip"}).tuning.centre


@pytest.mark.parametrize("overrides", [{"backbone": "siglip2"}, {"backbone": "some/clip"}, {"method": "soft_prompt"}])
def test_other_backbones_do_not_use_the_stitched_defaults(overrides):
    settings = resolve_settings(overrides)
    assert (settings.image_encoder, settings.temperature, settings.get_tuning_steps(1)) == (None, 0.04, 50)
