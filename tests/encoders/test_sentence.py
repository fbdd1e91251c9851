import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tiny_models
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, StaticEmbedding, Transformer
from transformers import AutoModel, AutoTokenizer

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.sbert_adapter import SentenceNetwork
from vpt_pipeline.encoders.sentence import (
    ENTAILMENT_HYPOTHESIS,
    INSTRUCTION_TEMPLATE,
    EntailmentEncoder,
    SentenceFeaturizer,
    SentenceTransformerEncoder,
    find_prompt_template,
)

TEXTS = ["主队夺冠", "The team won.", "(sports) news", "央行降准" * 40, "车"]
PROMPT_OPTIONS = {"prompts": {"query": "about: "}, "default_prompt_name": "query"}
MODEL_VARIANTS = {  # architecture, options of `Pooling`, options of `SentenceTransformer`
    "cls": ("sentence", {"pooling_mode": "cls"}, {}),
    "prompt": ("byte_pair", {"pooling_mode": "mean"}, PROMPT_OPTIONS),
    "unpooled_prompt": ("sentence", {"pooling_mode": "mean", "include_prompt": False}, PROMPT_OPTIONS),
    "last_token": ("qwen3", {"pooling_mode": "lasttoken"}, PROMPT_OPTIONS | {"truncate_dim": 8}),
    "static": ("static", {}, {}),
}


def build_sentence_transformer(variant, directory):
    architecture, pooling_options, model_options = MODEL_VARIANTS[variant]
    torch.manual_seed(0)
    if architecture == "static":
        modules = [StaticEmbedding(tiny_models.build_character_tokenizer("$A").backend_tokenizer, embedding_dim=32)]
    else:
        base_path = tiny_models.build_checkpoint(architecture, directory / "base")
        transformer = Transformer(base_path, max_seq_length=40, do_lower_case=architecture == "sentence")
        modules = [transformer, Pooling(32, **pooling_options)]
    path = str(directory / "model")
    SentenceTransformer(modules=[*modules, Dense(32, 16), Normalize()], **model_options).save(path)
    return path


@pytest.fixture
def fit_and_save(tiny_settings, demo_table, tmp_path):
    """Fit a classifier on a model variant, and save it in `tmp_path / "fitted"`."""

    def fit_classifier(variant):
        encoder_path = build_sentence_transformer(variant, tmp_path)
        settings = tiny_settings | {"multiview.sentence_encoder": encoder_path, "compute.precision": "float32"}
        classifier = FewShotClassifier(settings=settings).fit(demo_table.text[:24], demo_table.label[:24])
        classifier.save(tmp_path / "fitted")
        return classifier

    return fit_classifier


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_embeddings_equal_sentence_transformers_with_and_without_padding(make_settings, tmp_path, variant):
    path = build_sentence_transformer(variant, tmp_path)
    encoder = SentenceTransformerEncoder(Checkpoint.find(path), make_settings().compute)
    expected = SentenceTransformer(path).encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(encoder.encode(TEXTS), expected, atol=1e-5)
    template = encoder.token_template
    padded_batch = template.build_batch([template.split_windows(token_ids)[0] for token_ids in encoder.tokenize(TEXTS)])
    np.testing.assert_allclose(encoder.network.run(*padded_batch), expected, atol=1e-5)  # as on a GPU


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["prompt", "static", "unpooled_prompt"])
def test_export_preserves_the_prompt_truncation_and_projection(fit_and_save, run_cli, tmp_path, monkeypatch, variant):
    classifier = fit_and_save(variant)
    run_cli("export", tmp_path / "fitted", "--out", tmp_path / "export")
    actual = FewShotClassifier.load(tmp_path / "export").predict_proba(TEXTS)
    monkeypatch.setenv("VPT_CACHE_DIR", str(tmp_path / "cache"))  # otherwise torch would reuse the export's vectors
    np.testing.assert_allclose(actual, classifier.predict_proba(TEXTS), atol=1e-4)


@pytest.mark.slow
def test_export_rejects_data_dependent_control_flow(fit_and_save, run_cli, tmp_path, monkeypatch):
    fit_and_save("cls")
    monkeypatch.setattr(SentenceNetwork, "forward", lambda self, ids, mask: ids if mask.all() else mask)
    assert "ONNX" in run_cli("export", tmp_path / "fitted", "--out", tmp_path / "export", expect_failure=True)


def test_revision_depends_on_the_pooling_config_but_not_on_unrelated_files(tmp_path):
    path = build_sentence_transformer("cls", tmp_path)
    original = Checkpoint.find(path)
    config_path = Path(path, "1_Pooling", "config.json")
    config_path.with_name(".DS_Store").touch()
    assert Checkpoint.find(path) == original
    config_path.write_text(json.dumps(json.loads(config_path.read_bytes()) | {"pooling_mode": "mean"}))
    assert Checkpoint.find(path).revision != original.revision


def test_roberta_without_a_length_limit_truncates_at_its_position_count(tiny_checkpoints, make_settings):
    encoder = SentenceTransformerEncoder(Checkpoint.find(tiny_checkpoints["roberta"]), make_settings().compute)
    longest_text = "央" * 125
    np.testing.assert_array_equal(*encoder.encode([longest_text + "行" * 50, longest_text]))


def test_missing_weights_are_rejected(make_settings, tmp_path):
    path = build_sentence_transformer("cls", tmp_path)
    weights_path = Path(path, "model.safetensors")
    weights = safetensors.torch.load(weights_path.read_bytes())
    remaining_weights = {name: tensor for name, tensor in weights.items() if "layer.1." not in name}
    safetensors.torch.save_file(remaining_weights, weights_path)
    with pytest.raises(VptError, match=r"encoder\.layer\.1\."):
        SentenceTransformerEncoder(Checkpoint.find(path), make_settings().compute).encode(TEXTS)


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("multilingual-e5-large-instruct", {}, INSTRUCTION_TEMPLATE),
        ("models--intfloat--e5-base-v2/snapshots/0a1b", {}, "query: "),
        ("multilingual_e5_small", {}, "query: "),
        ("bge-base-zh-v1.5", {"prompts": {"query": "为这个句子生成表示："}}, ""),
        (
            "qwen3",
            {"prompts": {"query": "Instruct: Search\nQuery:", "document": ""}},
            "Instruct: {instruction}\nQuery:",
        ),
        ("gemma", {"prompts": {"query": "search: ", "Classification": "classify: "}}, "classify: "),
        ("custom", {"prompts": {"custom": "text: "}, "default_prompt_name": "custom"}, "text: "),
    ],
)
def test_prompt_template_comes_from_the_config_or_the_model_name(tiny_checkpoints, tmp_path, name, config, expected):
    path = shutil.copytree(tiny_checkpoints["sentence"], tmp_path / name)
    (path / "config_sentence_transformers.json").write_text(json.dumps(config))
    assert find_prompt_template(Checkpoint.find(str(path))) == expected


@pytest.mark.parametrize(("architecture", "cache_prompt"), [("qwen3", None), ("sentence", False)])
def test_an_uncached_prompt_matches_sentence_transformers(tmp_path, architecture, cache_prompt):
    path = tiny_models.build_checkpoint(architecture, tmp_path / "e5-instruct")
    texts = ["主队绝杀", "央行宣布降准"]
    multiview = {"sentence_encoder": path, "cache_prompt": cache_prompt}
    settings = resolve_settings({"multiview": multiview, "instruction": "by mood", "compute.precision": "float32"})
    features = SentenceFeaturizer(settings)(texts)
    expected = SentenceTransformer(path).encode(texts, prompt="Instruct: by mood\nQuery: ")
    np.testing.assert_allclose(features["sentence"], expected, atol=1e-5)


def test_entailment_encoder_returns_the_first_state_of_the_text_and_hypothesis(tiny_checkpoints, make_settings):
    path = tiny_checkpoints["byte_pair"]
    inputs = AutoTokenizer.from_pretrained(path)("the team won", ENTAILMENT_HYPOTHESIS, return_tensors="pt")
    expected = AutoModel.from_pretrained(path)(**inputs).last_hidden_state[:, 0].detach()
    encoder = EntailmentEncoder(Checkpoint.find(path), make_settings().compute)
    np.testing.assert_allclose(encoder.encode(["the team won"]), expected, atol=1e-5)
