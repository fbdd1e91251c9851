import json
import shutil

import numpy as np
import pytest
import tiny_models
import torch
from fits import fit_method
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.config.resolution import load_default_config, resolve_settings
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.method import TowerFeaturizer
from vpt_pipeline.methods.vpt.tuning import ClassPrompts
from vpt_pipeline.methods.vpt.visual_prompts import make_visual_prompts

CLASS_NAMES = ["体育", "财经新闻", "美食"]


@pytest.fixture(scope="module")
def overrides_by_pooling(tiny_checkpoints, tmp_path_factory):
    """Return the settings of an instruction-tuned, mean-pooled tower, and of one that pools its first token."""
    overrides = {}
    for pooling, name in [("mean", "e5-instruct"), ("cls", "bge")]:
        directory = tmp_path_factory.mktemp("tower")
        transformer = Transformer(tiny_models.build_checkpoint("xlm_roberta", directory / "base"), max_seq_length=64)
        SentenceTransformer(modules=[transformer, Pooling(32, pooling)]).save(
            str(directory / name), create_model_card=False
        )
        overrides[pooling] = {"backbone": str(directory / name), "image_encoder": tiny_checkpoints["siglip"]}
    return overrides


@pytest.fixture(scope="module")
def overrides(overrides_by_pooling):
    return overrides_by_pooling["mean"]


@pytest.mark.parametrize(
    ("pooling", "options", "prompt"),
    [
        ("cls", {}, None),
        ("mean", {"tower.cache_prompt": False, "instruction": "by mood"}, "Instruct: by mood\nQuery: "),
    ],
)
def test_the_text_tower_matches_sentence_transformers(make_settings, overrides_by_pooling, pooling, options, prompt):
    settings = make_settings(overrides_by_pooling[pooling] | options)
    expected = l2_normalize(SentenceTransformer(settings.backbone).encode(CLASS_NAMES, prompt=prompt))
    np.testing.assert_allclose(TowerFeaturizer(settings)(CLASS_NAMES)["tower"], expected, atol=1e-5)


@pytest.mark.parametrize(("pooling", "cache_prompt"), [("mean", True), ("mean", False), ("cls", None)])
@pytest.mark.parametrize("chunk_size", [1, None])
def test_a_soft_prompt_of_word_embeddings_equals_those_words_as_text(
    make_settings, overrides_by_pooling, pooling, cache_prompt, chunk_size
):
    backbone = create_backbone(make_settings(overrides_by_pooling[pooling] | {"tower.cache_prompt": cache_prompt}))
    prompts = ClassPrompts(backbone, CLASS_NAMES, 2, 0, chunk_size)
    words = ["主队", "央行", "降准"]
    prompts.vectors = backbone.towers.word_embeddings(torch.tensor(backbone.tokenize(words)))
    expected = backbone.encode([word + name for word, name in zip(words, CLASS_NAMES, strict=True)])
    np.testing.assert_allclose(prompts.encode(), expected, atol=1e-5)


@pytest.mark.slow
def test_visual_prompts_approach_their_names_and_are_rejected_under_another_instruction(make_settings, overrides):
    settings = make_settings(overrides)
    prompts = make_visual_prompts(create_backbone(settings), CLASS_NAMES, settings.inversion)
    assert (prompts.cosine_curves[:, -1] > prompts.cosine_curves[:, 0]).all()
    other_settings = make_settings(overrides, instruction="by mood")
    assert other_settings.backbone_key != settings.backbone_key
    with pytest.raises(VptError, match="by mood"):
        prompts.select_embeddings(CLASS_NAMES, create_backbone(other_settings))


@pytest.mark.slow(seconds=6)
def test_an_int8_export_of_an_english_model_predicts_without_the_checkpoint(
    tiny_settings, overrides, run_cli, tmp_path
):
    backbone_path = shutil.copytree(overrides["backbone"], tmp_path / "e5-instruct")
    settings = tiny_settings | overrides | {"backbone": backbone_path, "compute.precision": "int8", "alpha": 0}
    texts = ["a late goal", "the team won", "shares fell", "rates rose"]
    classifier = FewShotClassifier("vpt", settings=settings | {"tuning.optimizer": "normalized"}, instruction="topic")
    classifier.fit(texts, ["sport", "sport", "money", "money"]).save(tmp_path / "model")
    model = classifier.model_
    assert model.report.history[-1]["train_loss"] < model.report.history[0]["train_loss"]
    assert model.featurizer.encoders["tower"].precision.startswith("int8")
    expected = classifier.predict_proba(["goals", "stocks"])

    run_cli("export", tmp_path / "model", "--out", tmp_path / "export", "--set=compute.precision=int8")
    shutil.rmtree(backbone_path)
    actual = FewShotClassifier.load(tmp_path / "export").predict_proba(["goals", "stocks"])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_format_2_model_keeps_the_cloze_tower_of_a_sentence_encoder(tiny_settings, overrides, tmp_path):
    settings = tiny_settings | overrides | {"tower.kind": "cloze", "alpha": 0}
    classifier = FewShotClassifier("vpt", classes=CLASS_NAMES, settings=settings).fit()
    classifier.save(tmp_path / "model")
    manifest = json.loads((tmp_path / "model" / "model.json").read_bytes())
    del manifest["settings"]["tower"]
    (tmp_path / "model" / "model.json").write_text(json.dumps(manifest | {"format": 2}))
    actual = FewShotClassifier.load(tmp_path / "model").predict_proba(["主队绝杀"])
    np.testing.assert_allclose(actual, classifier.predict_proba(["主队绝杀"]))


def test_a_cloze_tower_rejects_an_instruction(tiny_settings, tiny_checkpoints):
    settings = tiny_settings | {"backbone": tiny_checkpoints["cloze"], "image_encoder": tiny_checkpoints["siglip"]}
    with pytest.raises(VptError, match=r"instruction.*cloze"):
        FewShotClassifier("vpt", classes=CLASS_NAMES, settings=settings, instruction="by mood").fit()


def test_only_the_default_backbone_replaces_the_papers_prompt_length():
    backbones = ["stitched", "stitched_bert", "siglip2"]
    lengths = [resolve_settings({"dataset": "toutiao", "backbone": name}).prompt_length for name in backbones]
    assert lengths == [4, 20, 20]
    datasets = load_default_config("datasets") | {"own": {"reader": "demo", "defaults": {"prompt_length": 7}}}
    assert resolve_settings({"dataset": "own"}, datasets=datasets).prompt_length == 7


def test_the_center_is_the_mean_of_the_class_means(make_settings, overrides):
    texts = ["主队绝杀", "头球破门", "客队夺冠", "央行降准"]
    settings = make_settings(overrides, alpha=0, prompt_length=0)
    fitted = fit_method(settings, {"体育": "", "财经": ""}, (texts, [0, 0, 0, 1]))
    embeddings = fitted.featurizer(texts)["tower"]
    np.testing.assert_allclose(fitted.head.center, (embeddings[:3].mean(axis=0) + embeddings[3]) / 2, atol=1e-6)
