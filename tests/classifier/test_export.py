"""ONNX exports, and prediction on the light install."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from packaging.requirements import Requirement

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.classifier.persistence import LIGHT_REQUIREMENTS
from vpt_pipeline.config.paths import RESOURCE_ROOT
from vpt_pipeline.data.corpus import DEMO_PATH

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

CLI_WITHOUT_TORCH_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "sklearn", "pandas", "mlflow", "kedro", "scipy"]))
from vpt_pipeline.cli import cli
cli()
"""

LIGHT_INSTALL_SCRIPT = """
import sys
class ImportBlocker:
    def find_spec(name, *_):
        if name in ("torch", "transformers", "sentence_transformers", "mlflow", "kedro", "matplotlib"):
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, ImportBlocker)
from vpt_pipeline import FewShotClassifier, VptError
classifier = FewShotClassifier.load("export").add_class("军事")
print(len(classifier.classes_), *classifier.predict(["主队夺冠"]))
print(*FewShotClassifier("tfidf").fit(["主队夺冠", "央行降准"], ["体育", "财经"]).predict(["央行"]))
try:
    FewShotClassifier.load("model").predict(["另一句话"])
except VptError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--method", "vpt"], ["--preset", "fast"]], ids=str)
def test_export_predicts_the_same_labels_without_torch(run_cli, demo_table, options, tmp_path, monkeypatch):
    demo_table[:48].to_csv("train.csv", index=False)
    run_cli("fit", "train.csv", "--out", "model", *options)
    run_cli("export", "model", "--out", "original_export")
    FewShotClassifier.load("original_export").save("export")  # saving a loaded export copies its encoders
    texts = [*demo_table.text[-50:], "车", "主队绝杀" * 100]
    pd.DataFrame({"text": texts}).to_csv("in.csv", index=False)
    classifier = FewShotClassifier.load("model")
    expected_labels = classifier.predict(texts).tolist()

    monkeypatch.setenv("VPT_CACHE_DIR", str(tmp_path / "empty cache"))
    arguments = ["predict", "export", "in.csv", "--out", "out.csv"]
    subprocess.run([sys.executable, "-c", CLI_WITHOUT_TORCH_SCRIPT, *arguments], check=True)
    table = pd.read_csv("out.csv")
    assert table.prediction.tolist() == expected_labels
    np.testing.assert_allclose(table.confidence, classifier.predict_proba(texts).max(axis=1), atol=0.05)

    onnx_directory = tmp_path / "export" / "onnx"
    next(onnx_directory.glob("*.onnx")).write_bytes(b"corrupt")
    assert str(onnx_directory) in run_cli(*arguments, expect_failure=True)


@pytest.fixture(scope="module")
def export_directory(run_cli, fitted_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "export"
    run_cli("export", fitted_model_directory, "--out", directory)
    return directory


@pytest.mark.slow
def test_light_install_runs_exports_and_tfidf_and_reports_missing_torch(
    fitted_model_directory, export_directory, tmp_path, monkeypatch
):
    shutil.copytree(fitted_model_directory, "model")
    shutil.copytree(export_directory, "export")
    assert {"pandas", "scikit-learn"} < set(Path("export/requirements-onnx.txt").read_text().split())
    monkeypatch.setenv("VPT_CACHE_DIR", str(tmp_path / "cache"))
    output = subprocess.check_output([sys.executable, "-c", LIGHT_INSTALL_SCRIPT], text=True)
    add_class_line, tfidf_label, error_message = output.splitlines()
    assert (add_class_line.split()[0], tfidf_label) == ("7", "财经")
    assert "torch" in error_message
    assert "pip install" in error_message


@pytest.mark.slow
def test_a_model_saved_over_an_export_does_not_use_its_encoders(fitted_model_directory, export_directory):
    shutil.copytree(export_directory, "export")
    FewShotClassifier.load(fitted_model_directory).save("export", force=True)
    assert FewShotClassifier.load("export").model_.featurizer.onnx_directory is None


def test_export_does_not_overwrite_its_input(run_cli, fitted_model_directory):
    output = run_cli("export", fitted_model_directory, "--out", fitted_model_directory, "--force", expect_failure=True)
    assert str(fitted_model_directory) in output


@pytest.mark.slow
def test_export_rejects_a_method_without_an_encoder(run_cli):
    run_cli("fit", DEMO_PATH, "--out", "model", "--method", "tfidf")
    assert "tfidf" in run_cli("export", "model", "--out", "export", expect_failure=True)


def test_light_requirements_have_the_projects_upper_bounds():
    light_requirements = map(Requirement, LIGHT_REQUIREMENTS.read_text("utf-8").splitlines()[1:])
    light_specifiers = {requirement.name: requirement.specifier for requirement in light_requirements}
    dependencies = tomllib.loads((RESOURCE_ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    for requirement in map(Requirement, dependencies):
        if requirement.name in light_specifiers:
            upper_bounds = {bound for bound in requirement.specifier if bound.operator == "<"}
            assert upper_bounds == set(light_specifiers[requirement.name])
