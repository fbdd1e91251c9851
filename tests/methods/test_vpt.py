"""Equations 1 to 5, and Algorithm 2."""

import math

import numpy as np
import pytest
import torch
from fits import fit_method

from vpt_pipeline.methods.vpt import equations, inversion
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.tuning import ClassPrompts
from vpt_pipeline.methods.vpt.visual_prompts import make_visual_prompts

CLASS_NAMES = ["体育", "财经", "美食"]
CLASSES = dict.fromkeys(CLASS_NAMES, "")
CLASS_EMBEDDINGS = torch.tensor([[1.0, 0.0], [0.6, 0.8]])
IMAGE_EMBEDDINGS = torch.tensor([[0.8, 0.6], [0.0, 1.0]])


@pytest.fixture
def fit_vpt(make_settings, demo_table):
    def fit(overrides=(), examples_per_class=4, **top_level_overrides):
        groups = demo_table[demo_table.label.isin(CLASS_NAMES)].groupby("label")
        tables = groups.head(examples_per_class), groups.tail(examples_per_class)
        splits = [(table.text, table.label.map(CLASS_NAMES.index)) for table in tables]
        return fit_method(make_settings(overrides, **top_level_overrides), CLASSES, *splits)

    return fit


def test_equation_2_matches_hand_calculation():
    assert equations.compute_inversion_loss(CLASS_EMBEDDINGS, IMAGE_EMBEDDINGS).tolist() == pytest.approx([-0.8, -0.8])


def test_equations_3_to_5_match_hand_calculation():
    class_vectors = equations.fuse_visual_prompts(CLASS_EMBEDDINGS, IMAGE_EMBEDDINGS, alpha=0.5)
    logits = equations.compute_logits(torch.eye(2), class_vectors, temperature=0.5)
    assert logits.flatten().tolist() == pytest.approx([2.8, 1.2, 0.6, 2.6])
    expected_probabilities = [1 / (1 + math.exp(-1.6)), 1 / (1 + math.exp(-2.0))]
    assert logits.softmax(dim=1).diagonal().tolist() == pytest.approx(expected_probabilities)
    loss = equations.compute_classification_loss(logits, torch.tensor([0, 1]))
    assert loss.item() == pytest.approx(0.155414, abs=1e-6)


def test_fusion_renormalizes_on_request():
    class_vectors = equations.fuse_visual_prompts(CLASS_EMBEDDINGS, IMAGE_EMBEDDINGS, alpha=0.5, renormalize=True)
    assert class_vectors[0, 0].item() == pytest.approx(1.4 / math.hypot(1.4, 0.3))


@pytest.mark.parametrize("family", ["siglip", "chinese_clip", "clip"])
def test_tuning_lowers_loss_and_leaves_backbone_frozen(fit_vpt, tiny_checkpoints, family):
    untuned = fit_vpt({"tuning.steps": 0}, backbone=tiny_checkpoints[family])
    model = untuned.featurizer.backbone.towers.model
    initial_weights = {name: weight.clone() for name, weight in model.named_parameters()}
    tuned = fit_vpt({"tuning.steps": 10}, backbone=tiny_checkpoints[family])
    assert tuned.featurizer.backbone.towers.model is model
    for name, weight in model.named_parameters():
        assert torch.equal(weight, initial_weights[name])
        assert weight.grad is None
    assert tuned.history[-1]["train_loss"] < tuned.history[0]["train_loss"]


def test_prompts_are_initialized_from_vocabulary(fit_vpt):
    result = fit_vpt({"tuning.steps": 0})
    regular_embeddings = result.featurizer.backbone.towers.word_embeddings.weight.numpy()[5:]  # no special tokens
    assert result.head.prompts.shape[:2] == (3, 3)
    assert all((regular_embeddings == vector).all(axis=1).any() for vector in result.head.prompts.reshape(9, -1))


def test_tuned_prompts_differ_between_classes(fit_vpt):
    prompts = fit_vpt(examples_per_class=30).head.prompts
    assert not np.array_equal(prompts[0], prompts[1])


def test_head_comes_from_best_validation_step(fit_vpt):
    result = fit_vpt({"tuning.steps": 30, "tuning.patience": None})
    best_step = max(result.history, key=lambda metrics: (metrics["val_accuracy"], -metrics["val_loss"]))
    assert best_step is not result.history[-1]
    validation = result.data.validation
    logits = torch.tensor(result.head.score(validation.features))
    loss = equations.compute_classification_loss(logits, torch.tensor(validation.targets))
    assert loss.item() == pytest.approx(best_step["val_loss"], rel=1e-3)


def test_seed_determines_class_vectors(fit_vpt):
    original, same_seed, other_seed = (fit_vpt(seed=seed).head.class_vectors for seed in (1, 1, 2))
    assert np.array_equal(original, same_seed)
    assert not np.array_equal(original, other_seed)


def test_batch_size_may_exceed_example_count(fit_vpt):
    history = fit_vpt({"tuning.batch_size": 32}, examples_per_class=1).history
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_zero_shot_applies_equation_3_to_unprompted_names(make_settings):
    settings = make_settings(alpha=0.5)
    backbone = create_backbone(settings)
    visual_prompts = make_visual_prompts(backbone, CLASS_NAMES, settings.inversion)
    expected = backbone.encode(CLASS_NAMES) + 0.5 * visual_prompts.embeddings
    np.testing.assert_allclose(fit_method(settings, CLASSES).head.class_vectors, expected, atol=1e-6)


def test_alpha_zero_skips_inversion(fit_vpt, empty_cache, monkeypatch):
    monkeypatch.delattr(inversion, "invert_class_names")
    assert fit_vpt(alpha=0).head.class_vectors.shape == (3, 32)


def test_gradient_checkpointing_preserves_gradients_and_reduces_activations(make_settings):
    backbone = create_backbone(make_settings())
    names = [f"体育{index}" for index in range(40)]

    def compute_gradient_and_activation_size(chunk_size):
        saved_sizes = []

        def record_size(tensor):
            saved_sizes.append(tensor.numel())
            return tensor

        prompts = ClassPrompts(backbone, names, length=3, seed=0, chunk_size=chunk_size)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            class_embeddings = prompts.encode()
        class_embeddings.logsumexp(dim=0)[:5].sum().backward()
        return prompts.vectors.grad, sum(saved_sizes)

    gradient, activation_size = compute_gradient_and_activation_size(chunk_size=40)
    chunked_gradient, chunked_activation_size = compute_gradient_and_activation_size(chunk_size=4)
    torch.testing.assert_close(chunked_gradient, gradient)
    assert chunked_activation_size < activation_size / 5
