import shutil
import subprocess
import sys

import pandas as pd
import pytest
import tiny_models

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.data.corpus import DEMO_PATH
from vpt_pipeline.encoders.sentence import INSTRUCTION_TEMPLATE

pytestmark = pytest.mark.slow

BLOCK_TORCH = "import sys; sys.modules['torch'] = None; "


@pytest.fixture
def predict_without_torch(tmp_path, monkeypatch):
    """Run `vpt predict` in a subprocess that cannot import torch and has empty caches, as on another machine."""

    def predict(model_directory, input_path):
        for name in ("VPT_CACHE_DIR", "HF_ASSETS_CACHE"):
            monkeypatch.setenv(name, str(tmp_path / "empty"))
        output_path = tmp_path / "actual.csv"
        program = BLOCK_TORCH + "from vpt_pipeline.cli import cli; cli()"
        arguments = ["predict", model_directory, input_path, "--out", output_path]
        subprocess.run([sys.executable, "-c", program, *arguments], check=True)
        return pd.read_csv(output_path)

    return predict


@pytest.fixture(scope="module")
def cloze_directory(run_cli, tiny_settings, tiny_checkpoints, demo_table, tmp_path_factory):
    """A directory with an int8 cloze `model` and its `export`."""
    directory = tmp_path_factory.mktemp("cloze")
    settings = tiny_settings | {
        "multiview.cloze_encoder": tiny_checkpoints["cloze"],
        "multiview.views.sentence": 0,
        "compute.precision": "int8",
        "compute.device": "cpu",
    }
    FewShotClassifier(settings=settings).fit(demo_table.text[:48], demo_table.label[:48]).save(directory / "model")
    run_cli("export", directory / "model", "--out", directory / "export", "--set=compute.precision=int8")
    return directory


def test_a_cloze_export_predicts_like_its_model_without_torch(
    cloze_directory, predict_without_torch, run_cli, demo_table, tmp_path
):
    input_path, expected_path = tmp_path / "in.csv", tmp_path / "expected.csv"
    demo_table[48:90].to_csv(input_path, index=False)
    run_cli("predict", cloze_directory / "model", input_path, "--out", expected_path, "--set=compute.precision=int8")
    actual = predict_without_torch(cloze_directory / "export", input_path)
    pd.testing.assert_frame_equal(actual, pd.read_csv(expected_path))


def test_exported_files_have_the_default_permissions(cloze_directory, tmp_path):
    reference_path = tmp_path / "reference"
    reference_path.touch()
    modes = {path.stat().st_mode for path in (cloze_directory / "export" / "onnx").iterdir()}
    assert modes == {reference_path.stat().st_mode}


def test_an_exported_graph_contains_no_local_paths(cloze_directory):
    (graph_path,) = (cloze_directory / "export" / "onnx").glob("*.onnx")
    assert b"site-packages" not in graph_path.read_bytes()


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_an_instructed_export_predicts_like_its_model_without_torch_or_the_checkpoint(
    predict_without_torch, run_cli, demo_table, tmp_path, monkeypatch, precision
):
    monkeypatch.chdir(tmp_path)
    encoder_path = tiny_models.build_checkpoint("xlm_roberta", tmp_path / "e5-instruct")
    precision_option = f"--set=compute.precision={precision}"
    run_cli(
        "fit", DEMO_PATH, "--encoder", encoder_path, "--instruction", "by topic", precision_option, "--out", "model"
    )
    pd.DataFrame({"text": demo_table.text[:20].str[::-1]}).to_csv("in.csv", index=False)
    run_cli("predict", "model", "in.csv", "--out", "expected.csv", precision_option)
    run_cli("export", "model", "--out", "export", precision_option)
    shutil.rmtree(encoder_path)
    pd.testing.assert_frame_equal(predict_without_torch("export", "in.csv"), pd.read_csv("expected.csv"), atol=2e-4)
    settings = FewShotClassifier.load("export").model_.settings
    assert settings.instruction == "by topic"
    assert (settings.multiview.prompt, settings.multiview.cache_prompt) == (INSTRUCTION_TEMPLATE, True)


def test_the_int8_graph_builder_and_the_backbones_import_without_torch():
    program = BLOCK_TORCH + "import vpt_pipeline.encoders.bert_graph, vpt_pipeline.methods.vpt.backbones"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
