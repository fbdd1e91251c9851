from functools import partial

import numpy as np
import pytest
import tiny_models
import torch

from vpt_pipeline.encoders.sentence import SentenceFeaturizer
from vpt_pipeline.encoders.torch_networks import Bfloat16Linear, ConvolvedLinear, copy_with_module


@pytest.mark.parametrize(
    ("wrap_layer", "tolerance"), [(ConvolvedLinear, 1e-5), (partial(Bfloat16Linear, output_dtype=torch.float32), 0.01)]
)
def test_linear_replacements_match_the_outputs_and_gradients_of_linear(wrap_layer, tolerance):
    torch.manual_seed(0)
    reference_layer = torch.nn.Linear(128, 96).requires_grad_(False)
    inputs = torch.randn(4, 9, 128)
    output_gradients = torch.randn(4, 9, 96)
    wrapped_layer = wrap_layer(reference_layer)
    with torch.inference_mode():  # weights cached here must still support the backward pass below
        wrapped_layer(inputs)

    def compute_outputs_and_gradients(layer):
        outputs = layer(inputs.requires_grad_())
        return outputs, *torch.autograd.grad(outputs, inputs, output_gradients)

    for expected, actual in zip(*map(compute_outputs_and_gradients, (reference_layer, wrapped_layer)), strict=True):
        assert (actual - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize("pooling", [None, "mean"])
@pytest.mark.parametrize("architecture", ["sentence", "mpnet", "roformer", "megatron", "qwen3"])
def test_bfloat16_is_close_to_float32_for_each_architecture(make_settings, tmp_path, architecture, pooling):
    multiview = {"sentence_encoder": tiny_models.build_checkpoint(architecture, tmp_path), "sentence_pooling": pooling}

    def encode_in(precision):
        featurizer = SentenceFeaturizer(make_settings({"multiview": multiview, "compute.precision": precision}))
        return featurizer(["主队夺冠"])["sentence"]

    expected, actual = encode_in("float32"), encode_in("bfloat16")
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03


def test_copy_with_module_keeps_the_original_and_shares_the_other_modules():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), torch.nn.Linear(2, 2))
    model_copy = copy_with_module(model, model[0][1], torch.nn.Tanh())
    assert isinstance(model[0][1], torch.nn.ReLU)
    assert isinstance(model_copy[0][1], torch.nn.Tanh)
    assert model_copy[0][0] is model[0][0]
    assert model_copy[1] is model[1]
