import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from vpt_pipeline.encoders import word_vectors
from vpt_pipeline.encoders.checkpoint import Checkpoint


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_token_table_loads_the_model_only_for_a_dtype_that_numpy_lacks(
    tiny_checkpoints, make_settings, tmp_path, monkeypatch, dtype
):
    directory = shutil.copytree(tiny_checkpoints["sentence"], tmp_path / "encoder")
    weights = {key: tensor.to(dtype).clone() for key, tensor in load_file(directory / "model.safetensors").items()}
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    expected = weights["embeddings.word_embeddings.weight"].float().numpy()
    monkeypatch.setattr(word_vectors, "CHUNK_ROWS", 8)
    if dtype != torch.bfloat16:
        monkeypatch.delattr(word_vectors, "SentenceTransformerEncoder")

    table = word_vectors.open_token_table(Checkpoint.find(str(directory)), make_settings().compute)
    token_ids = np.array([1, 7, 8, 30, len(expected) - 1])
    assert table.token_count == len(expected)
    np.testing.assert_array_equal(table.read_rows(token_ids), expected[token_ids])
