"""What `MlflowHook` logs of Kedro runs whose alpha, step count and learning rate are null."""

from contextlib import chdir
from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure
from mlflow import MlflowClient
from PIL import Image

from vpt_pipeline.data.corpus import DEMO_PATH

pytestmark = pytest.mark.slow(seconds=3)

SHOT_COUNT = 2


@pytest.fixture(scope="module")
def project(run_cli, tiny_checkpoints, tmp_path_factory):
    """A directory with one default run on a stitched backbone, and a function that makes a further run in it."""
    directory = tmp_path_factory.mktemp("hook")
    settings = {
        "backbone": tiny_checkpoints["cloze"],
        "image_encoder": tiny_checkpoints["siglip"],
        "inversion.steps": 2,
        "inversion.image_size": 32,
        "k": SHOT_COUNT,
    }
    with chdir(directory):
        client = MlflowClient(f"sqlite:///{directory / 'mlflow.db'}")

    def run_pipeline(*options, **overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(directory)
            patch.setattr(Figure, "savefig", lambda _, file, **__: Image.new("L", (1, 1)).save(file, "png"))
            parameters = ",".join(f"{key}={value}" for key, value in (settings | overrides).items())
            run_cli("run", *options, f"--params={parameters}")
        return client.search_runs([client.get_experiment_by_name("vpt-pipeline").experiment_id])[0]

    return SimpleNamespace(directory=directory, client=client, run_pipeline=run_pipeline, first_run=run_pipeline())


def test_run_and_model_card_have_the_values_that_fitting_selected(project):
    parameters = project.first_run.data.params
    assert float(parameters["alpha"]) == pytest.approx(SHOT_COUNT ** (-1 / 3))
    assert int(parameters["tuning.steps"]) == 2 + 2 * SHOT_COUNT
    assert float(parameters["tuning.learning_rate"]) > 0
    assert "None" not in parameters.values()

    (card_path,) = project.directory.glob("data/**/MODEL_CARD.md")
    card = card_path.read_text("utf-8")
    for key in ("alpha", "prompt_length", "tuning.steps", "tuning.learning_rate", "task.lost_share"):
        assert f"    {key}: {parameters[key]}\n" in card
    assert "None" not in card


def test_run_that_stops_early_is_tagged_as_partial(project):
    run = project.run_pipeline("--to-nodes=prepare.read_corpus")
    assert (run.info.status, run.data.tags["partial"]) == ("FINISHED", "true")
    assert "partial" not in project.first_run.data.tags


def test_prediction_links_the_model_that_it_loaded(project):
    run = project.run_pipeline("--pipeline=predict", table=DEMO_PATH)
    assert run.data.tags["model_run"] == project.first_run.info.run_id
    assert run.data.params["alpha"] == project.first_run.data.params["alpha"]
    (model_input,) = project.client.get_run(run.info.run_id).inputs.model_inputs
    assert project.client.get_logged_model(model_input.model_id).source_run_id == project.first_run.info.run_id


def test_run_that_resumes_after_training_has_the_settings_and_dataset_of_its_model(project):
    run, first_run = project.run_pipeline("--from-nodes=evaluation.score_test_set"), project.first_run
    assert (run.data.tags["partial"], run.data.tags["model_run"]) == ("true", first_run.info.run_id)
    assert run.data.metrics["test_accuracy"] == first_run.data.metrics["test_accuracy"]
    assert run.data.params["tuning.learning_rate"] == first_run.data.params["tuning.learning_rate"]
    assert run.inputs.dataset_inputs[0].dataset.digest == first_run.inputs.dataset_inputs[0].dataset.digest


def test_run_with_no_missing_output_is_partial_and_has_no_scores(project):
    run = project.run_pipeline("--only-missing-outputs")
    assert (run.info.status, run.data.tags["partial"], run.data.metrics) == ("FINISHED", "true", {})
