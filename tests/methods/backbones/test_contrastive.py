from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from torch.nn.functional import normalize

from vpt_pipeline import VptError
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.methods.vpt.backbones.contrastive import ContrastiveBackbone

ARCHITECTURES = ["siglip", "chinese_clip", "clip"]
TEXTS = ["体育", "主队补时阶段头球绝杀", "5g手机"]


@pytest.fixture
def create_backbone(tiny_checkpoints, make_settings):
    return lambda name: ContrastiveBackbone(Checkpoint.find(tiny_checkpoints[name]), make_settings().compute)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_text_features_equal_those_of_transformers(tiny_checkpoints, create_backbone, architecture):
    model = transformers.AutoModel.from_pretrained(tiny_checkpoints[architecture]).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_checkpoints[architecture])
    options = {"padding": True}
    if architecture == "siglip":
        options = {"padding": "max_length", "max_length": tiny_models.CONTEXT_LENGTH, "return_attention_mask": False}
    inputs = tokenizer(TEXTS, return_tensors="pt", **options)
    expected = normalize(model.get_text_features(**inputs).pooler_output).detach()
    np.testing.assert_allclose(create_backbone(architecture).encode(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_image_features_equal_those_of_transformers(tiny_checkpoints, create_backbone, architecture):
    pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    model = transformers.AutoModel.from_pretrained(tiny_checkpoints[architecture]).eval()
    expected = normalize(model.get_image_features(pixels).pooler_output)
    torch.testing.assert_close(create_backbone(architecture).towers.encode_images(pixels), expected, atol=1e-5, rtol=0)


def test_a_long_text_is_embedded_as_the_mean_of_its_windows(create_backbone):
    first, second = "体育" * 20, "财经" * 20
    text_embedding, *window_embeddings = create_backbone("siglip").encode([first + second, first, second])
    np.testing.assert_allclose(text_embedding, np.mean(window_embeddings, axis=0), atol=1e-6)


def test_an_excessive_prompt_length_is_rejected_before_the_weights_load(create_backbone):
    backbone = create_backbone("siglip")
    class_names = ["车", "计算机科学与技术"]
    assert len(backbone.tokenize_class_names(class_names, 39)[1]) == 8
    with pytest.raises(VptError, match=r"计算机科学与技术.*prompt_length\D+39"):
        backbone.tokenize_class_names(class_names, 40)
    assert "towers" not in vars(backbone)


def test_a_text_only_model_is_rejected(create_backbone):
    with pytest.raises(VptError, match=r"\bbert\b.*image_encoder=siglip2"):
        create_backbone("cloze").encode(["体育"])


def test_a_model_without_a_fast_tokenizer_is_rejected(make_settings, tmp_path):
    directory = Path(tiny_models.build_checkpoint("siglip", tmp_path / "siglip"))
    (directory / "tokenizer.json").rename(directory / "spiece.model")
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "SiglipTokenizer"}')
    with pytest.raises(VptError, match="SigLIP 1"):
        ContrastiveBackbone(Checkpoint.find(str(directory)), make_settings().compute).encode(["体育"])
