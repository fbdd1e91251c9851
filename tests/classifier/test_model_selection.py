"""The search of `--preset best`."""

import numpy as np
import pytest
import tiny_models
import torch
import transformers

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.classifier import model_selection
from vpt_pipeline.methods.multiview.method import TRIAL_INSTRUCTIONS


@pytest.fixture
def fit_with_search(make_classifier, tiny_checkpoints, demo_table):
    """A function that fits with `preset="best"`. Its keywords override `multiview.*` settings."""

    def fit(instruction=None, **overrides):
        multiview_settings = {
            "prompt": "{instruction}:",
            "trial_cloze_encoder": tiny_checkpoints["cloze"],
            "trial_second_encoder": tiny_checkpoints["roberta"],
        }
        classifier = make_classifier(
            overrides={"multiview": multiview_settings | overrides}, preset="best", instruction=instruction
        )
        return classifier.fit(demo_table.text[:30], demo_table.label[:30])

    return fit


def patch_losses(monkeypatch, *losses):
    """Fix the per-row losses of the default settings and then of each trial. An exception in `losses` is raised."""
    loss_iterator = iter(losses)

    def compute_losses(*_):
        if isinstance(loss := next(loss_iterator), BaseException):
            raise loss
        return np.broadcast_to(loss, 4)

    monkeypatch.setattr(model_selection, "_compute_losses", compute_losses)


def get_trial_statuses(classifier):
    return [trial.status for trial in classifier.model_.report.trials]


@pytest.mark.slow
def test_trials_that_improve_by_a_standard_error_are_accepted_and_saved(
    fit_with_search, tiny_checkpoints, demo_table, monkeypatch, tmp_path
):
    patch_losses(monkeypatch, 10, [0, 19, 0, 19], 9, 9.5, 9.5, 11, 8)
    classifier = fit_with_search()
    assert get_trial_statuses(classifier) == ["rejected", "accepted", *["rejected"] * 3, "accepted"]
    classifier.save(tmp_path)
    loaded = FewShotClassifier.load(tmp_path)
    assert loaded.model_.settings.instruction == TRIAL_INSTRUCTIONS[1]
    assert set(loaded.model_.featurizer.revisions) == {tiny_checkpoints["sentence"], tiny_checkpoints["roberta"]}
    texts = demo_table.text[-5:]
    np.testing.assert_allclose(loaded.predict_proba(texts), classifier.predict_proba(texts), atol=1e-6)


@pytest.mark.slow
def test_search_keeps_an_explicit_instruction_and_encoder(fit_with_search, tiny_checkpoints):
    model = fit_with_search("topic", second_encoder=tiny_checkpoints["byte_pair"]).model_
    assert [trial.setting for trial in model.report.trials] == ["multiview.cloze_encoder"]
    assert model.report.instruction == "topic"
    assert model.settings.multiview.second_encoder == tiny_checkpoints["byte_pair"]


def test_search_skips_an_unavailable_encoder(fit_with_search, monkeypatch):
    patch_losses(monkeypatch, 10, 9)
    classifier = fit_with_search("topic", trial_cloze_encoder="/no/such/model")
    assert get_trial_statuses(classifier) == ["unavailable", "accepted"]


def test_an_interrupt_ends_the_search_with_the_best_model_so_far(fit_with_search, monkeypatch):
    patch_losses(monkeypatch, 10, 9, KeyboardInterrupt())
    classifier = fit_with_search()
    assert get_trial_statuses(classifier) == ["accepted", "interrupted"]
    assert classifier.model_.report.instruction == TRIAL_INSTRUCTIONS[0]
    assert classifier.model_.report.estimate.rows > 20


def test_search_ends_at_its_deadline(fit_with_search):
    assert get_trial_statuses(fit_with_search(search_seconds=1e-9)) == ["timed out"]


@pytest.mark.slow
@pytest.mark.parametrize("examples_per_class", [1, 5])
def test_search_improves_on_an_encoder_that_ignores_its_input(tiny_checkpoints, tmp_path, examples_per_class):
    constant_encoder = tiny_models.build_checkpoint("sentence", tmp_path)
    network = transformers.AutoModel.from_pretrained(constant_encoder)
    torch.nn.init.zeros_(network.get_input_embeddings().weight)
    network.save_pretrained(constant_encoder)

    rng = np.random.default_rng(0)
    class_names = ["主队夺冠", "央行降准", "红烧肉汤", "资金股市"]
    labels = class_names * examples_per_class
    texts = ["".join(rng.choice(list(label), rng.integers(8, 16))) for label in labels]
    settings = {"multiview": {"trial_cloze_encoder": None, "trial_second_encoder": tiny_checkpoints["sentence"]}}

    def score_preset(preset):
        classifier = FewShotClassifier(preset=preset, settings=settings, encoder=constant_encoder)
        return classifier.fit(texts, labels).score(class_names, class_names)

    assert score_preset("best") > score_preset(None)
