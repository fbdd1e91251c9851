import numpy as np
import pytest
import tiny_models

from vpt_pipeline.encoders import devices, precision
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.cloze import ClozeEncoder
from vpt_pipeline.encoders.instructed import InstructedEncoder
from vpt_pipeline.encoders.sentence import SentenceEncoder


@pytest.mark.parametrize(
    ("encoder_class", "architecture", "option"),
    [
        (ClozeEncoder, "cloze", "关于[MASK][MASK]：{text}很[MASK]"),
        (SentenceEncoder, "sentence", "mean"),
        (InstructedEncoder, "sentence", "topic: "),
        (InstructedEncoder, "xlm_roberta", "topic: "),
    ],
)
def test_padding_does_not_change_an_embedding(make_settings, tmp_path, encoder_class, architecture, option):
    checkpoint = Checkpoint.find(tiny_models.build_checkpoint(architecture, tmp_path))
    encoder = encoder_class(checkpoint, make_settings().compute, option)
    windows = encoder.tokenize(["车", "主队补时阶段头球绝杀"])
    expected = [encoder.network.run(*encoder.token_template.build_batch([window])) for window in windows]
    actual = encoder.network.run(*encoder.token_template.build_batch(windows))
    np.testing.assert_allclose(actual, np.concatenate(expected), atol=1e-5)


def test_vectors_are_cached_under_the_resolved_precision(tiny_checkpoints, make_settings, empty_cache, monkeypatch):
    def create_encoder(setting):
        compute = make_settings({"compute.precision": setting}).compute
        return SentenceEncoder(Checkpoint.find(tiny_checkpoints["sentence"]), compute, "mean")

    vectors = {}
    for resolved in ("bfloat16", "float32"):  # as on two machines that share a cache
        monkeypatch.setattr(devices, "get_fastest_precision", lambda device, resolved=resolved: resolved)
        precision._probe_device.cache_clear()
        vectors[resolved] = create_encoder("auto").encode(["主队夺冠"])
        explicit_encoder = create_encoder(resolved)
        np.testing.assert_array_equal(explicit_encoder.encode(["主队夺冠"]), vectors[resolved])
        assert "network" not in vars(explicit_encoder)  # a cache hit loads no weights
    precision._probe_device.cache_clear()
    assert not np.array_equal(vectors["bfloat16"], vectors["float32"])
