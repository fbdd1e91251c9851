import re
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

from vpt_pipeline.config.resolution import flatten_config, load_default_config
from vpt_pipeline.evaluation.reports import format_latex_table, format_markdown_table
from vpt_pipeline.study import plots
from vpt_pipeline.study.claims import evaluate_claims
from vpt_pipeline.study.design import Claim, Exhibit
from vpt_pipeline.study.report import create_report
from vpt_pipeline.study.scores import MAJORITY_BASELINE, aggregate_scores

SPECIAL_CHARACTER_TABLE = [["", "p_tuning"], ["[a|<b> 5% \\x", "1 ± 2"]]


def make_cell_result(accuracy, row_count=9):
    return {"test_accuracy": accuracy, "test_rows": row_count, "hardware": "EPYC, 2 cores, bfloat16"}


def get_rows_by_name(section):
    return {name: values for name, *values in section.table}


@pytest.fixture
def skip_plots(monkeypatch):
    for name in ("plot_bars", "plot_sweep"):
        monkeypatch.setattr(plots, name, lambda *_: None)


@pytest.fixture(scope="module")
def partial_report(default_plan):
    """A report with two finished seeds of vpt on toutiao, and one failed cell on csldcp."""
    first_key, second_key, *_ = default_plan.arm_cells["table2", "vpt", "toutiao"].keys
    results = {first_key: make_cell_result(0.6, 1000), second_key: make_cell_result(0.7, 1000)}
    failed_key = default_plan.arm_cells["table2", "vpt", "csldcp"].keys[0]
    return create_report(default_plan, results, {failed_key: "<b>out of memory</b>"})


@pytest.mark.slow
def test_table_shows_finished_failed_and_pending_cells(partial_report):
    rows = get_rows_by_name(partial_report.sections["table2"])
    assert rows["vpt"] == ["not run", "65.0 ± 7.1 (2 × 1,000)", "not run", "not run", "failed", ""]


@pytest.mark.slow
def test_table_shows_the_published_values_with_their_mean_and_source(partial_report):
    published_row = get_rows_by_name(partial_report.sections["table2"])["vpt (paper)"]
    assert published_row[:3] == ["74.73 ± 0.90", "79.24 ± 1.44", "67.20 ± 2.85"]
    assert published_row[-1] == "60.49"
    assert partial_report.sections["fewclue"].table[-1][0] == "pet (FewCLUE)"


@pytest.mark.slow
def test_table_omits_the_majority_baseline_if_no_result_has_one(partial_report):
    assert MAJORITY_BASELINE not in get_rows_by_name(partial_report.sections["table2"])


@pytest.mark.slow
def test_page_shows_escaped_errors_and_skip_reasons(partial_report, default_plan):
    assert "&lt;b&gt;out of memory" in partial_report.html
    (skip_reason,) = (rule.skip for rule in default_plan.study.design.budget if rule.skip)
    assert f"efl: {skip_reason}" in partial_report.html


@pytest.mark.slow
@pytest.mark.usefixtures("skip_plots")
def test_page_lists_every_checkpoint_of_a_method(make_plan):
    # Figure 1 runs vpt on SigLIP 2 whatever the backbone is.
    html = create_report(make_plan({"backbone": "clip"}), {}, {}).html
    assert "openai/clip" in html
    assert "google/siglip2" in html


@pytest.mark.slow
def test_tables_and_plots_show_the_majority_baseline_of_each_dataset(default_plan, monkeypatch):
    baselines = {
        ("table2", "vpt", "thucnews10"): 0.1,
        ("table2", "vpt", "toutiao"): 0.2,
        ("table2", "efl", "toutiao"): 0.3,  # on fewer test rows
        ("table2", "vpt", "news_sentiment"): 0.5,
        ("table2", "vpt", "iflytek"): 0.15,
        ("table2", "vpt", "csldcp"): 0.05,
        ("figure4b", "10", "csldcp"): 0.05,
    }
    # One seed has no baseline, like the results of earlier releases.
    results = {default_plan.arm_cells["table2", "vpt", "toutiao"].keys[0]: make_cell_result(0.6)}
    for arm_key, baseline in baselines.items():
        last_seed_key = default_plan.arm_cells[arm_key].keys[-1]
        results[last_seed_key] = make_cell_result(0.6) | {"test_majority_accuracy": baseline}
    axes_by_title = {}

    def capture_axes(figure, *_, **__):
        axes_by_title[figure.axes[0].get_title()] = figure.axes[0]

    monkeypatch.setattr(Figure, "savefig", capture_axes)
    sections = create_report(default_plan, results, {}).sections
    assert sections["table2"].table[-1][1:] == ["10.0", "20.0 to 30.0", "50.0", "15.0", "5.0", "20.0 to 22.0"]
    baseline_segments = axes_by_title[sections["figure3b"].exhibit.title].collections[-1].get_segments()
    assert [start[1] for start, _ in baseline_segments] == pytest.approx([10, 20, 50, 15, 5])
    baseline_line = axes_by_title[sections["figure4b"].exhibit.title].lines[-1]
    assert baseline_line.get_ydata() == pytest.approx([5] * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("claim_fields", "accuracies", "expected_verdict"),
    [
        ({}, (0.6, 0.6), "supported"),
        ({}, (0.7, 0.4), "mixed"),
        ({}, (0.52, 0.4), "not supported"),
        ({}, (0.502, 0.505), "inconclusive"),
        ({"gain": 4}, (0.6, 0.49), "supported"),
        ({"gain": 4}, (0.52, 0.52), "mixed"),
        ({"gain": 4}, (0.502, 0.505), "not supported"),
        ({"gain": 1.5}, (0.508, 0.508), "inconclusive"),
        ({"tolerance": 3}, (0.48, 0.6), "supported"),
        ({"tolerance": 3}, (0.48, 0.46), "not supported"),
    ],
)
def test_claim_is_evaluated_on_datasets_where_both_arms_ran(default_plan, claim_fields, accuracies, expected_verdict):
    accuracies_by_arm = {"with": (*accuracies, 0.1), "without": (0.5, 0.5)}
    results = {
        default_plan.arm_cells["figure3a", arm, dataset].keys[0]: make_cell_result(accuracy)
        for arm, arm_accuracies in accuracies_by_arm.items()
        for dataset, accuracy in zip(("toutiao", "csldcp", "iflytek"), arm_accuracies, strict=False)
    }
    exhibit = Exhibit(title="", claim=Claim(says="", arm="with", **claim_fields))
    design = default_plan.study.design.model_copy(update={"exhibits": {"figure3a": exhibit}})
    (result,) = evaluate_claims(design, {"figure3a": list(aggregate_scores(default_plan, "figure3a", results, {}))})
    assert result.verdict == expected_verdict
    assert "of 2 datasets" in result.evidence


@pytest.mark.slow
@pytest.mark.usefixtures("skip_plots")
def test_page_and_files_have_the_same_verdicts(default_plan):
    accuracies = {("figure4b", "1"): 0.4, ("figure4b", "10"): 0.45, ("figure4b", "100"): 0.3}
    accuracies["table2", "soft_prompt"] = 0.2
    results = {
        default_plan.arm_cells[*arm_key, "csldcp"].keys[0]: make_cell_result(accuracy)
        for arm_key, accuracy in accuracies.items()
    }
    report = create_report(default_plan, results, {})
    report.write()
    directory = Path(report.settings.study.out)
    claims = pd.read_csv(directory / "claims.csv").fillna("")
    best_weight, large_weight = claims[claims.exhibit == "figure4b"].itertuples()
    assert (best_weight.verdict, large_weight.verdict) == ("not supported", "supported")
    assert "40.0 against 45.0" in best_weight.evidence
    assert "30.0 against 20.0" in large_weight.evidence  # the competitor is in another exhibit
    assert "for weight α = 10" in best_weight.evidence
    assert set(claims[claims.exhibit == "table2"].evidence) == {""}  # efl's skip reason does not explain "not run"
    assert claims.evidence.str.contains("22 million captions").sum() == 1
    assert not claims.evidence.str.contains("has no arm").any()
    expected_verdicts = claims.verdict.str.capitalize().tolist()
    markdown_rows = (directory / "claims.md").read_text("utf-8").splitlines()[2:]
    assert [row.split(" | ")[1] for row in markdown_rows] == expected_verdicts
    assert re.findall(r"<td><b>(.*?)</b>", report.html) == expected_verdicts


@pytest.mark.slow
def test_page_shows_no_raw_setting_name(partial_report):
    names = [name for name, _ in flatten_config(load_default_config("parameters")) if re.search("[._]", name)]
    text = re.sub(r"<[^>]*>", " ", partial_report.html)
    assert [name for name in names if name in text] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other_hardware", "is_mixed"), [("Xeon, 2 cores, int8", True), ("EPYC, 2 cores, int8", False)]
)
@pytest.mark.usefixtures("skip_plots")
def test_page_says_if_the_runs_come_from_several_devices(default_plan, other_hardware, is_mixed):
    pet_key, multiview_key = (default_plan.arm_cells["table2", arm, "toutiao"].keys[0] for arm in ("pet", "multiview"))
    results = {pet_key: make_cell_result(0.5), multiview_key: make_cell_result(0.5) | {"hardware": other_hardware}}
    html = create_report(default_plan, results, {}).html
    assert ("kinds of hardware" in html) == is_mixed
    assert "1 of pet in bfloat16" in html
    assert "1 of multiview in int8" in html


def test_markdown_table_escapes_special_characters():
    expected = "|  | p_tuning |\n| --- | --- |\n| \\[a\\|\\<b> 5% \\\\x | 1 ± 2 |\n"
    assert format_markdown_table(SPECIAL_CHARACTER_TABLE) == expected


def test_latex_table_escapes_special_characters():
    latex = format_latex_table(SPECIAL_CHARACTER_TABLE)
    assert r"p\_tuning \\" in latex
    assert r"{[}a\textbar{}\textless{}b\textgreater{} 5\% \textbackslash{}x & 1 $\pm$ 2 \\" in latex
