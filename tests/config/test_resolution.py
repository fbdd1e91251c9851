import pytest

from vpt_pipeline import VptError
from vpt_pipeline.config.resolution import (
    GENERIC_TEMPLATE,
    add_encoder_overrides,
    load_default_config,
    resolve_preset,
    resolve_settings,
)
from vpt_pipeline.methods import get_method


@pytest.mark.parametrize(
    ("dataset", "k", "prompt_length"),
    [("thucnews", 16, 15), ("toutiao", 16, 20), ("inews", 16, 40), ("iflytek", 1, 10), ("csldcp", 1, 5)],
)
def test_dataset_defaults_match_the_paper(dataset, k, prompt_length):
    settings = resolve_settings({"dataset": dataset, "backbone": "chinese_clip"})
    assert (settings.k, settings.prompt_length) == (k, prompt_length)


def test_explicit_values_including_zero_override_dataset_defaults():
    settings = resolve_settings({"dataset": "csldcp", "k": 0, "template": "generic", "inversion.steps": 7})
    assert (settings.k, settings.template, settings.inversion.steps) == (0, GENERIC_TEMPLATE, 7)


def test_backbone_short_name_resolves_to_its_checkpoint():
    assert resolve_settings({"backbone": "clip"}).backbone == load_default_config("backbones")["clip"]["checkpoint"]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"sede": 3}, "no parameter 'sede'. Did you mean seed"),
        ({"inversion.stepz": 3}, "Did you mean inversion.steps"),
        ({"seed": "abc"}, "seed cannot be 'abc'"),
        ({"k": -1}, "k cannot be -1"),
        ({"k": True}, "not true or false"),
        ({"alpha": float("nan")}, "alpha cannot be nan"),
        ({"split": 5}, "split cannot be 5"),
        ({"method": "vtp"}, "no method 'vtp'"),
        ({"inversion": 3}, "group of parameters"),
        ({"template": "没有空位"}, "contain {text}"),
        ({"task.multi_label": True, "task.levels": True}, "task.multi_label or task.levels"),
        ({"multiview.views.sentence": 0}, "multiview.views"),
    ],
)
def test_invalid_setting_is_named_in_the_error(overrides, expected_message):
    with pytest.raises(VptError) as error:
        get_method(resolve_settings(overrides).method)
    assert expected_message in str(error.value)


def test_encoder_option_overrides_the_preset_and_applies_to_the_teacher():
    overrides = add_encoder_overrides({}, "owner/model", None)
    settings, teacher_settings = resolve_preset({"method": "multiview"}, "fast", overrides)
    assert settings.multiview.sentence_encoder == teacher_settings.multiview.sentence_encoder == "owner/model"


def test_teacher_settings_omit_the_preset():
    settings, teacher_settings = resolve_preset({"method": "multiview"}, "fast", {})
    assert settings.multiview.sentence_encoder != teacher_settings.multiview.sentence_encoder
    assert teacher_settings.multiview == resolve_settings().multiview


@pytest.mark.parametrize(
    ("overrides", "expected_views"),
    [
        ({}, ["sentence"]),
        ({"second_encoder": "owner/a", "verdict_encoder": "owner/b", "views.verdict": 0}, ["sentence", "second"]),
    ],
)
def test_view_is_enabled_only_with_an_encoder_and_a_weight(overrides, expected_views):
    assert list(resolve_settings({"multiview": overrides}).multiview.view_weights) == expected_views
