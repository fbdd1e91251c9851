"""int8 quantization of graphs and encoders, and the rules that select it."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import tiny_models
from onnx import helper, numpy_helper

from vpt_pipeline import VptError
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.encoders import quantization, quantized_cache
from vpt_pipeline.encoders.onnx_runtime import open_session
from vpt_pipeline.encoders.quantization import quantize_graph
from vpt_pipeline.encoders.quantized_cache import should_quantize
from vpt_pipeline.methods.multiview.views import MultiviewFeaturizer


@pytest.fixture
def create_cloze_featurizer(tiny_settings, tiny_checkpoints):
    def create_featurizer(precision, overrides=(), **options):
        cloze_only = {"multiview.cloze_encoder": tiny_checkpoints["cloze"], "multiview.views.sentence": 0}
        compute = {"compute.precision": precision, "compute.device": "cpu"}
        return MultiviewFeaturizer(resolve_settings(tiny_settings, cloze_only, compute, dict(overrides)), **options)

    return create_featurizer


def create_instructed_encoder(path, precision, instruction=None):
    encoder = {"multiview.sentence_encoder": path, "instruction": instruction}
    settings = resolve_settings(encoder, {"compute.precision": precision, "compute.device": "cpu"})
    return MultiviewFeaturizer(settings).encoders["sentence"]


def encode_without_cache(encoder, texts):
    return encoder._compute_vectors(texts, report_progress=lambda count: None)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(axis=0))


def test_an_outlier_channel_does_not_degrade_the_other_channels():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(64, 32)).astype(np.float32)
    weights[7] /= 1000
    activations = rng.normal(size=(2, 200, 64)).astype(np.float32)
    activations[:, ::10, 7] = 3000
    calibration_inputs, test_inputs = activations
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        name="",
        inputs=[helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None)],
        outputs=[helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        initializer=[numpy_helper.from_array(weights, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    quantized_model = quantize_graph(model, [{"x": calibration_inputs}])
    (actual,) = open_session(quantized_model.SerializeToString()).run(None, {"x": test_inputs})
    assert 0 < compute_relative_error(actual[::10], test_inputs[::10] @ weights) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("template", ["generic", "{text}。很[MASK]。"])
class TestClozeEncoder:
    @pytest.fixture
    def create_encoder(self, create_cloze_featurizer, template):
        return lambda precision: create_cloze_featurizer(precision, {"template": template}).encoders["cloze"]

    def test_the_shared_int8_graph_is_close_to_float32(self, create_encoder, demo_table):
        texts = demo_table.text[:40].tolist()
        encoder = create_encoder("int8")
        assert 1e-3 < compute_relative_error(encoder.encode(texts), create_encoder("float32").encode(texts)) < 0.1
        assert encoder.onnx_files.stem.name == encoder.shared_graph_encoder.identity

    def test_an_int8_embedding_is_independent_of_its_batch(self, create_encoder, demo_table):
        texts = demo_table.text[:40].tolist()
        encoder = create_encoder("int8")
        encoder.network.thread_count = 2
        expected = np.vstack([encode_without_cache(encoder, [text]) for text in texts])
        np.testing.assert_allclose(encode_without_cache(encoder, texts), expected, atol=1e-6)


@pytest.mark.slow
class TestInstructedEncoder:
    @pytest.fixture
    def texts(self, demo_table):
        return [*demo_table.text[:30], "主队" * 200]

    def test_int8_is_close_to_float32(self, instructed_checkpoint, texts):
        expected = create_instructed_encoder(instructed_checkpoint, "float32", "by mood").encode(texts)
        actual = create_instructed_encoder(instructed_checkpoint, "int8", "by mood").encode(texts)
        assert 1e-3 < compute_relative_error(actual, expected) < 0.1

    def test_instructions_share_one_graph_but_change_the_embeddings(self, instructed_checkpoint, texts):
        default_encoder = create_instructed_encoder(instructed_checkpoint, "int8")
        mood_embeddings = create_instructed_encoder(instructed_checkpoint, "float32", "by mood").encode(texts)
        assert compute_relative_error(default_encoder.encode(texts), mood_embeddings) > 0.2
        mood_encoder = create_instructed_encoder(instructed_checkpoint, "int8", "by mood")
        assert default_encoder.onnx_files.stem == mood_encoder.onnx_files.stem

    def test_an_int8_embedding_is_independent_of_its_batch(self, instructed_checkpoint, texts):
        encoder = create_instructed_encoder(instructed_checkpoint, "int8", "by mood")
        expected = np.vstack([encode_without_cache(encoder, [text]) for text in texts])
        np.testing.assert_allclose(encoder.encode(texts), expected, atol=1e-5)

    def test_an_excessive_quantization_error_raises(self, tmp_path, monkeypatch):
        monkeypatch.setattr(quantization, "MAX_QUANTIZATION_ERROR", 0)
        path = tiny_models.build_checkpoint("sentence", tmp_path / "e5-instruct", seed=4)
        with pytest.raises(VptError, match=r"compute\.precision=float32"):
            create_instructed_encoder(path, "int8").encode(["主队"])


@pytest.mark.slow
def test_an_excessive_quantization_error_falls_back_to_float32(
    create_cloze_featurizer, tiny_checkpoints, demo_table, monkeypatch, caplog
):
    monkeypatch.setattr(quantization, "MAX_QUANTIZATION_ERROR", 0)
    texts = demo_table.text[:9].tolist()
    actual, expected = (
        create_cloze_featurizer(precision, {"multiview.cloze_layers": 1})(texts)["mask"]
        for precision in ("int8", "float32")
    )
    assert compute_relative_error(actual, expected) < 1e-3
    assert any(tiny_checkpoints["cloze"] in message and "float32" in message for message in caplog.messages)


@pytest.mark.slow
def test_auto_quantizes_only_from_the_minimum_hidden_size(create_cloze_featurizer, monkeypatch):
    assert create_cloze_featurizer("auto").encoders["cloze"].onnx_files is None
    monkeypatch.setattr(quantized_cache, "MIN_HIDDEN_SIZE", 32)
    assert create_cloze_featurizer("auto").encoders["cloze"].precision.startswith("int8")


def test_a_format_1_model_is_never_quantized(create_cloze_featurizer):
    assert create_cloze_featurizer("int8", normalizes_text=False).encoders["cloze"].onnx_files is None


@pytest.mark.parametrize(("gigabytes", "expected"), [(8, False), (16, True)])
def test_a_large_encoder_is_quantized_only_with_enough_memory(monkeypatch, gigabytes, expected):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "vocab_size": 30522, "intermediate_size": 4096}
    checkpoint = SimpleNamespace(config=sizes | {"model_type": "bert"})
    compute = resolve_settings({"compute.precision": "int8", "compute.device": "cpu"}).compute
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=gigabytes * 2**30))
    assert should_quantize(SimpleNamespace(checkpoint=checkpoint, compute=compute)) is expected
