import json
import shutil
from pathlib import Path

import pytest
import yaml

from vpt_pipeline import VptError
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.data.corpus import DEMO_PATH
from vpt_pipeline.study import cost

pytestmark = pytest.mark.slow


def get_cell_settings(plan, exhibit, arm, dataset):
    """Return the settings of the arm's cells on `dataset`, in seed order."""
    return [plan.cells[key].settings for key in plan.arm_cells[exhibit, arm, dataset].keys]


@pytest.mark.parametrize(
    ("overrides", "is_affected"),
    [
        ({"pet.epochs": 9}, lambda settings: settings.method == "pet"),
        (
            {"inversion.steps": 8},
            lambda settings: settings.method == "vpt" and settings.alpha != 0 and settings.tuning.visual != "text",
        ),
        (
            {"tuning.patience": 7},
            lambda settings: settings.method in ("vpt", "soft_prompt") and settings.k and settings.prompt_length,
        ),
        # The arms that specify siglip2 have no separate image encoder, and keep their backbone.
        ({"backbone": "clip"}, lambda settings: settings.method == "vpt" and settings.image_encoder),
        ({"baselines.max_tokens": 9}, lambda settings: settings.method in ("pet", "p_tuning", "lm_bff", "efl")),
        ({"study.workers": 7, "tuning.class_chunk": 3, "compute.device": "cpu", "seed": 8}, lambda settings: False),
    ],
)
def test_override_changes_only_the_keys_of_cells_that_use_it(make_plan, default_plan, overrides, is_affected):
    changed_keys = default_plan.cells.keys() - make_plan(overrides).cells.keys()
    assert changed_keys == {key for key, cell in default_plan.cells.items() if is_affected(cell.settings)}


@pytest.mark.parametrize(
    ("exhibit", "arm", "expected_key"),
    [
        ("table2", "tfidf", "35bce7b5a2cae7e3"),
        ("table2", "soft_prompt", "fc26280ab7294a9a"),
        ("table2", "pet", "a82c7f20786b82c0"),
        ("table2", "p_tuning", "6522a1e890f9105a"),
        ("table2", "lm_bff", "d3d3a63ff00ad09f"),
        ("table2", "efl", "54c24575169d03cc"),
        ("table3", "language, zero-shot", "464e3419472d1b67"),
        ("table3", "vision-language, zero-shot", "32e11609ef6ab369"),
        ("table3", "vision-language, soft prompt", "3d07026a5682221d"),
    ],
)
def test_cell_key_matches_the_released_key(default_plan, exhibit, arm, expected_key):
    # The key hashes setting names and the dataset's contents. If it changed, every stored study would be rerun.
    assert default_plan.arm_cells[exhibit, arm, "thucnews10"].keys[0] == expected_key


def test_cell_keys_depend_on_dataset_contents_and_not_on_location(make_plan, default_plan, data_dir, tmp_path):
    data_copy = shutil.copytree(data_dir, tmp_path / "copy")
    with (data_copy / "thucnews10" / "dev.txt").open("a", encoding="utf-8") as file:
        file.write("\n新的一行\t0")
    changed_keys = default_plan.cells.keys() - make_plan({"data_dir": data_copy}).cells.keys()
    assert {default_plan.cells[key].settings.dataset for key in changed_keys} == {"thucnews10"}


def test_arm_with_other_corpus_settings_gets_its_own_cells(make_plan, conf_directory, tmp_path):
    (tmp_path / "classes.csv").write_text("name,description\n体育,比赛和球队", "utf-8")
    arms = {"described": {"settings": {"method": "tfidf", "columns.classes": "classes.csv"}}}
    design = {"datasets": ["toutiao"], "exhibits": {"table2": {"arms": arms}}}
    (conf_directory / "paper" / "study.yml").write_text(yaml.safe_dump(design))
    arm_cells = make_plan(env="paper").arm_cells
    described_keys = set(arm_cells["table2", "described", "toutiao"].keys)
    assert described_keys.isdisjoint(arm_cells["table2", "tfidf", "toutiao"].keys)


def test_exhibits_share_identical_cells(default_plan):
    assert default_plan.arm_cells["table2", "vpt", "toutiao"] == default_plan.arm_cells["figure3b", "with", "toutiao"]


def test_budget_limits_the_seed_count_and_zero_shot_has_one_seed(default_plan):
    assert len(default_plan.arm_cells["table2", "vpt", "toutiao"].keys) == 3
    assert len(default_plan.arm_cells["figure1", "language-only", "toutiao"].keys) == 1


def test_scaled_arm_multiplies_the_resolved_value(default_plan):
    assert get_cell_settings(default_plan, "table4", "half inversion", "csldcp")[0].inversion.steps == 40


def test_params_override_the_budget_but_not_an_arm(make_plan):
    plan = make_plan({"test_rows": 7, "alpha": 2})
    assert {cell.settings.test_rows for cell in plan.cells.values() if cell.settings.dataset != "tnews"} == {7}
    assert get_cell_settings(plan, "figure3b", "without", "iflytek")[0].alpha == 0


def test_paper_environment_plans_the_full_protocol(make_plan):
    plan = make_plan(env="paper")
    efl_settings = get_cell_settings(plan, "table2", "efl", "iflytek")
    expected = [(seed, None, 1) for seed in range(5)]
    assert [(settings.seed, settings.test_rows, settings.k) for settings in efl_settings] == expected
    assert efl_settings[0].baselines.encoder == "hfl/chinese-roberta-wwm-ext-large"
    (zero_shot_settings,) = get_cell_settings(plan, "table3", "vision-language, zero-shot", "inews")
    assert (zero_shot_settings.backbone, zero_shot_settings.k) == ("OFA-Sys/chinese-clip-vit-base-patch16", 0)


@pytest.mark.parametrize("overrides", [{}, {"backbone": "clip"}])
def test_paper_environment_uses_one_backbone_for_figure1_and_table2(make_plan, overrides):
    plan = make_plan(overrides, env="paper")
    figure_settings = get_cell_settings(plan, "figure1", "vision-language", "inews")[0]
    assert figure_settings.backbone == get_cell_settings(plan, "table2", "vpt", "inews")[0].backbone


@pytest.mark.parametrize("dataset", [str(DEMO_PATH), "demo"])
def test_study_of_a_given_dataset_plans_only_that_dataset_in_its_own_directory(make_plan, dataset):
    plan = make_plan({"dataset": dataset})
    assert list(plan.dataset_statistics) == [dataset]
    assert list(plan.study.design.exhibits) == ["comparison"]
    assert {cell.settings.method for cell in plan.cells.values()} == {"vpt", "multiview", "tfidf"}
    assert Path(plan.study.get_settings().study.out) == Path("data/08_reporting/compare/demo")


def test_dataset_path_in_the_configuration_selects_a_comparison(make_plan, conf_directory):
    (conf_directory / "local").mkdir()
    parameters = {"dataset": str(DEMO_PATH), "study": {"out": "mine"}}
    (conf_directory / "local" / "parameters.yml").write_text(yaml.safe_dump(parameters))
    plan = make_plan()
    assert list(plan.dataset_statistics) == [str(DEMO_PATH)]
    assert plan.study.get_settings().study.out == "mine"


def test_cost_follows_the_sizes_in_the_checkpoints_config(default_plan, tiny_checkpoints, tmp_path):
    def estimate_costs(name, layer_count, hidden_size):
        sizes = {"num_hidden_layers": layer_count, "hidden_size": hidden_size, "intermediate_size": 4 * hidden_size}
        configs = {"sentence": sizes, "siglip": {"vision_config": sizes | {"patch_size": 16}}}
        for architecture, config in configs.items():
            directory = shutil.copytree(tiny_checkpoints[architecture], tmp_path / name / architecture)
            (directory / "config.json").write_text(json.dumps(config))
        settings = resolve_settings({"backbone": f"{name}/sentence", "image_encoder": f"{name}/siglip"})
        statistics = default_plan.dataset_statistics["toutiao"]
        return (
            cost.estimate_cell_tokens(settings, statistics),
            cost.estimate_cached_tokens(settings, statistics),
            cost.estimate_inversion_tokens(settings, 3),
        )

    expected_costs = [2 * (1024 / 768) ** 2 * tokens for tokens in estimate_costs("base", 12, 768)]
    assert all(expected_costs)
    assert estimate_costs("large", 24, 1024) == pytest.approx(expected_costs)


def test_unknown_exhibit_filter_suggests_the_closest_name(make_plan):
    with pytest.raises(VptError, match=r"tabel2.*table2"):
        make_plan({"study.exhibits": "figure1+tabel2"})


def test_invalid_design_error_names_the_field(make_plan, conf_directory):
    (conf_directory / "paper" / "study.yml").write_text("exhibits: {table2: {seeds: many}}")
    with pytest.raises(VptError, match=r"study\.yml: exhibits\.table2\.seeds"):
        make_plan(env="paper")
