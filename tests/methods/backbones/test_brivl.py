"""BriVL with random weights. The released checkpoint's layout is specified here, independently of `BrivlModel`."""

import math

import numpy as np
import pytest
import tiny_models
import torch
import transformers

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.backbones.brivl_model import BrivlModel, EfficientNet, pool_boxes

BIAS_NAME = "imgencoder.learnable.imgFC.fc2.bias"


def get_released_shapes():
    with torch.device("meta"):
        modules = {
            "textencoder.backbone.bert": transformers.BertModel(transformers.BertConfig(vocab_size=21128)),
            "imgencoder.backbone": EfficientNet(),
            "imgencoder.backbone.classifier": torch.nn.Linear(2048, 1000),
            "imgencoder.learnable.max_pool.0": torch.nn.Conv2d(2048, 2048, 1),
            "textencoder_mom.learnable.textFC.fc1": torch.nn.Linear(768, 2048),
        }
        for tower, dimension in (("text", 768), ("img", 2048)):
            head = f"{tower}encoder.learnable.{tower}"
            for index in range(4):
                modules[f"{head}Att.layers.{index}"] = torch.nn.TransformerEncoderLayer(dimension, 4, 2048)
            modules[f"{head}FC.fc1"] = torch.nn.Linear(dimension, 2048)
            modules[f"{head}FC.fc2"] = torch.nn.Linear(2048, 2048)
    return {
        f"{prefix}.{name}": tensor.shape
        for prefix, module in modules.items()
        for name, tensor in module.state_dict().items()
    }


@pytest.fixture(scope="module")
def weights():
    """A random state dict whose tensors are views of one buffer, so that its file is small."""
    noise = 0.03 * torch.randn(21128 * 768 + 2000, generator=torch.Generator().manual_seed(0))
    state = {"textencoder.backbone.bert.embeddings.position_ids": torch.arange(512)[None]}
    for offset, (name, shape) in enumerate(get_released_shapes().items()):
        is_norm_scale = len(shape) == 1 and name.endswith(("weight", "running_var"))
        state[name] = torch.ones(shape) if is_norm_scale else noise[offset : offset + shape.numel()].view(shape)
    return state


@pytest.fixture(scope="module")
def checkpoint_path(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("brivl") / "brivl-with-roberta-base.pth"
    torch.save({"learnable": weights, "epoch": 7}, path)
    vocabulary = "\n".join(token.strip() or "[unused]" for token in tiny_models.VOCABULARY)
    path.with_name("vocab.txt").write_text(vocabulary, encoding="utf-8")
    return str(path)


@pytest.mark.slow
def test_efficientnet_has_the_output_shape_and_parameter_count_of_b5():
    with torch.device("meta"):
        network = EfficientNet()
        assert network(torch.empty(2, 3, 456, 456)).shape == (2, 2048, 15, 15)
    classifier_parameter_count = (2048 + 1) * 1000
    assert sum(parameter.numel() for parameter in network.parameters()) + classifier_parameter_count == 30_389_784


def test_pool_boxes_matches_explicit_bilinear_sampling():
    size = 15
    feature_maps = torch.randn(1, 1, size, size, generator=torch.Generator().manual_seed(0))

    def compute_axis_weights(start, stop):
        weights = np.zeros(size + 4)  # two pixels of zero padding on each side
        for offset in (-0.75, -0.25, 0.25, 0.75):
            coordinate = (offset * (stop - start) + start + stop - size + 1) / (size - 1)
            pixel = ((coordinate + 1) * size - 1) / 2
            weights[math.floor(pixel) + 2 :][:2] += np.array([1 - pixel % 1, pixel % 1]) / 4
        return weights[2:-2]

    cell_weights = [compute_axis_weights(index * size / 6, (index + 1) * size / 6) for index in range(6)]
    full_weights = compute_axis_weights(0, size)
    boxes = [*((y, x) for y in cell_weights for x in cell_weights), (full_weights, full_weights)]
    expected = [y @ feature_maps[0, 0].numpy() @ x for y, x in boxes]
    np.testing.assert_allclose(pool_boxes(feature_maps)[0, 0], expected, atol=1e-5)
    assert cell_weights[-1].sum() < 1  # some samples are outside the map


@pytest.mark.slow
def test_padding_is_masked_in_the_head_but_not_in_roberta(checkpoint_path, make_settings):
    backbone = create_backbone(make_settings(backbone=checkpoint_path))
    text_tower = backbone.towers.model.textencoder
    token_ids = [tiny_models.VOCABULARY[token] for token in ("[CLS]", "体", "育", "[SEP]")]
    with torch.no_grad():
        states = text_tower.backbone.bert(torch.tensor([token_ids + [0] * 76])).last_hidden_state[:, :4]
        states = states / states.norm(dim=-1, keepdim=True)
        for layer in text_tower.learnable.textAtt.layers:
            states = layer(states)
        expected = text_tower.learnable.textFC(states.mean(dim=1))
    np.testing.assert_allclose(backbone.encode(["体育", "主队头球绝杀"])[:1], expected / expected.norm(), atol=1e-5)


@pytest.mark.slow
def test_vpt_reduces_the_loss_and_predicts_the_same_after_loading(checkpoint_path, tmp_path):
    settings = {"backbone": checkpoint_path, "inversion.steps": 2, "tuning.steps": 2, "compute.precision": "float32"}
    classifier = FewShotClassifier("vpt", settings=settings).fit(["主队绝杀", "央行降准"], ["体育", "财经"])
    history = classifier.model_.report.history
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    classifier.save(tmp_path / "model")
    loaded = FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(["股市"]), classifier.predict_proba(["股市"]), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_contents", "expected_message"),
    [
        (lambda weights: {"learnable": {name: weights[name] for name in weights.keys() - {BIAS_NAME}}}, BIAS_NAME),
        (lambda weights: {"learnable": weights | {BIAS_NAME: torch.zeros(2560)}}, BIAS_NAME),
        (lambda weights: {"learnable": weights | {"surplus": torch.zeros(1)}}, "surplus"),
        (lambda weights: {"learnable": weights, "settings": range(3)}, "UnpicklingError"),
        (lambda weights: weights, "'learnable'.*KeyError"),
    ],
    ids=["missing_key", "wrong_shape", "unexpected_key", "pickled_object", "no_learnable_key"],
)
def test_load_rejects_an_invalid_checkpoint(weights, tmp_path, build_contents, expected_message):
    path = tmp_path / "invalid.pth"
    torch.save(build_contents(weights), path)
    with pytest.raises(VptError, match=expected_message):
        BrivlModel.load(path)
