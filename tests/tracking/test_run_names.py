from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.tracking.run_names import create_run_name, format_model_name, format_run_name

OVERRIDES = {"inversion.steps": 7, "inversion.image_size": 48, "tuning.patience": None, "tuning.steps": 9, "alpha": 0.5}


def test_default_settings_are_not_listed():
    assert format_run_name(resolve_settings({"seed": 3}), ["fewshot"]) == "vpt demo seed=3"


def test_defaults_of_a_custom_stitched_backbone_are_not_listed():
    settings = resolve_settings({"backbone": "someone/text", "image_encoder": "clip"})
    assert format_run_name(settings, ["fewshot"]) == "vpt demo backbone=text image_encoder=clip seed=0"


def test_varying_setting_comes_first_and_is_not_omitted():
    name = create_run_name(resolve_settings(OVERRIDES), ["fewshot"])
    assert name.format() == "vpt demo α=0.5 inversion.steps=7 inversion.image_size=48 seed=0 +2"
    assert name.format({"tuning.patience"}) == "tuning.patience=null vpt demo α=0.5 inversion.steps=7 seed=0 +2"


def test_grid_settings_come_first_even_at_their_defaults():
    settings = resolve_settings({"alpha": 0, "study.grid": ["alpha=0,1", "k=1,8"]})
    assert create_run_name(settings, ["study_cell"]).format({"seed"}) == "α=0 k=8 seed=0 vpt demo"
    assert format_run_name(settings, ["study"]) == "compare demo"


def test_long_dataset_name_keeps_its_end():
    settings = resolve_settings({"dataset": "customer-support-tickets-2026-03.csv", "method": "tfidf"})
    assert format_run_name(settings, ["fewshot"]) == "tfidf customer-su…-2026-03.csv seed=0"


def test_model_name_has_no_character_that_mlflow_forbids():
    assert format_model_name("""alpha=0.5 a/b:c%"'""") == "alpha=0_5 a_b_c___"
