"""Grids of settings. Most tests plan a grid and report on synthetic results, without running a cell."""

from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pandas as pd
import pytest
import yaml
from matplotlib.figure import Figure
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_metric_name

from vpt_pipeline import VptError
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.data.corpus import DEMO_PATH
from vpt_pipeline.pipelines.study.embedding_lock import SHOTS_NODE, TEST_SET_NODE, EmbeddingLockHook
from vpt_pipeline.pipelines.study.nodes import compute_comparison_metrics
from vpt_pipeline.pipelines.study.pipeline import create_cell_pipeline
from vpt_pipeline.study.grid import Grid
from vpt_pipeline.study.report import create_report
from vpt_pipeline.study.results import load_cell_results


@pytest.fixture
def plan_grid(make_plan):
    def plan(*axes, methods=None):
        return make_plan({"study.grid": list(axes), "study.compare": methods, "study.seeds": 2})

    return plan


@pytest.fixture
def figures(monkeypatch):
    """The figures that the test draws, which are not rasterized."""
    drawn_figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn_figures.append(figure))
    return drawn_figures


def make_results(plan, score_cell):
    """Return a result for each cell, with the validation and test accuracy that `score_cell(settings)` returns."""
    return {
        key: dict(zip(("val_accuracy", "test_accuracy"), score_cell(cell.settings), strict=True))
        | {"test_rows": 72, "hardware": "EPYC, 2 cores, float32"}
        for key, cell in plan.cells.items()
    }


def get_tick_labels(axes):
    return [[label.get_text() for label in labels] for labels in (axes.get_yticklabels(), axes.get_xticklabels())]


@pytest.mark.parametrize(
    ("axes", "expected_message"),
    [
        (["alpha"], "SETTING=VALUE"),
        (["=1,2"], "SETTING=VALUE"),
        (["alpha=0,,1"], "SETTING=VALUE"),
        (['template="a,b'], "SETTING=VALUE"),
        (["alpha=0,1", "alpha=2,3"], "alpha twice"),
        (["alpha=1,1.0"], "'1' and '1.0' of alpha are equal"),
        (["k=null,8"], "are equal"),
        (["alpha=0,-1"], "alpha cannot be '-1'"),
        (["alpha=0,high"], "alpha cannot be 'high'"),
        (["alpah=0,1"], "Did you mean alpha"),
        (["tuning=1,2"], "no setting 'tuning'"),
        (["alpha.weight=1,2"], "no setting"),
        (["seed=0,1"], "--seeds"),
        (["method=vpt,pet"], "--method"),
        (
            [f"{name}={str([*range(1000)])[1:-1]}" for name in ("k", "alpha", "pet.epochs", "efl.epochs")],
            "1,000,000,000,000 combinations",
        ),
    ],
)
def test_invalid_grid_is_rejected_without_loading_data(axes, expected_message):
    with pytest.raises(VptError, match=expected_message):
        Grid.parse(["vpt"], axes).validate_values(resolve_settings)


def test_values_are_converted_to_their_settings_types():
    axes = ['inversion.betas="[0.5,0.9]"', "tuning.anneal = false", 'template="[MASK], a=b: {text}"', "alpha=null"]
    (point,) = Grid.parse(["vpt"], axes).points
    settings = resolve_settings({"alpha": 2}, point.overrides)
    assert (settings.inversion.betas, settings.tuning.anneal, settings.alpha) == ((0.5, 0.9), False, None)
    assert settings.template == "[MASK], a=b: {text}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "methods", "ignored_setting"),
    [
        (["pet.epochs=1,2"], None, "pet.epochs"),
        (["alpha=0,1", "k=1,2"], "tfidf+pet", "alpha"),
        (["alpha=0", "inversion.steps=1,2"], None, "inversion.steps"),
        (["split=0,1"], None, "split"),  # the demo has one split
    ],
)
def test_axis_that_no_method_reads_is_rejected(plan_grid, axes, methods, ignored_setting):
    with pytest.raises(VptError, match=f"^{ignored_setting} cannot affect"):
        plan_grid(*axes, methods=methods)


@pytest.mark.slow
def test_best_point_is_selected_on_validation_accuracy_among_finished_points(plan_grid, figures):
    plan = plan_grid("alpha=0,0.5,1", "prompt_length=1,5")
    results = make_results(plan, lambda s: (0.5 + s.alpha / 5 + s.prompt_length / 100, 0.9 - s.alpha / 5 + s.seed / 50))
    del results[plan.arm_cells["comparison", "vpt alpha=1 prompt_length=5", "demo"].keys[1]]
    section = create_report(plan, results, {}).sections["comparison"]
    assert section.table[0] == ["alpha", "prompt_length", "validation", "test"]
    assert section.table[-2:] == [
        ["1", "1", "71.0 ± 0.0 (best)", "71.0 ± 1.4 (2 × 72)"],
        ["1", "5", "75.0", "70.0 (1 × 72)"],
    ]
    validation_axes, test_axes = figures[0].axes
    assert get_tick_labels(test_axes) == [["alpha=0", "alpha=0.5", "alpha=1"], ["1", "5"]]
    assert validation_axes.images[0].get_array().ravel().tolist() == pytest.approx([51, 55, 61, 65, 71, 75])
    assert test_axes.images[0].get_array().ravel().tolist() == pytest.approx([91, 91, 81, 81, 71, 70])
    assert [patch.get_center().tolist() for patch in test_axes.patches] == [[0, 2]]


@pytest.mark.slow
def test_method_runs_once_along_an_axis_that_it_ignores(plan_grid, figures):
    plan = plan_grid("k=0,2", "tuning.visual=inverted,text", "alpha=0.5,1", methods="vpt+tfidf")
    results = make_results(plan, lambda settings: (0.5 if settings.k else None, 0.6))
    table = create_report(plan, results, {}).sections["comparison"].table
    assert len(table) == 1 + 8 + 2
    assert table[-2:] == [
        ["tfidf", "0", "any", "any", "", "60.0 (1 × 72)"],
        ["tfidf", "2", "any", "any", "50.0 ± 0.0", "60.0 ± 0.0 (2 × 72)"],
    ]
    row_labels, column_labels = get_tick_labels(figures[0].axes[0])
    assert (len(row_labels), row_labels[-1], column_labels) == (6, "tfidf\nk=2", ["0.5", "1"])


@pytest.mark.slow
@pytest.mark.usefixtures("figures")
def test_text_values_stay_text_in_the_page_the_csv_file_and_metric_names(plan_grid):
    templates = ["=<b>[MASK]{text}.", "=<b>[MASK]{text}?", "=<b>[MASK]{text}!", "[MASK]{text}" + "长" * 300]
    plan = plan_grid("template=" + ",".join(templates), methods="pet")
    results = make_results(plan, lambda _: (0.5, 0.6))
    report = create_report(plan, results, {})
    report.write()
    assert "<b>" not in report.html
    assert pd.read_csv(Path(report.settings.study.out, "comparison.csv")).template[0] == f"'{templates[0]}"
    metrics = compute_comparison_metrics(plan, results)
    assert len(metrics) == 4 * len(templates)
    for name in metrics:
        _validate_metric_name(name)


@pytest.mark.parametrize(
    ("node_name", "overrides", "expected_to_wait"),
    [
        (TEST_SET_NODE, {"alpha": 0, "seed": 1}, True),
        (SHOTS_NODE, {"prompt_length": 1}, True),
        (TEST_SET_NODE, {"method": "multiview"}, True),
        (TEST_SET_NODE, {"instruction": "Classify the tone"}, False),
        (SHOTS_NODE, {"seed": 1}, False),
        (TEST_SET_NODE, {"backbone": "clip"}, False),
    ],
)
def test_cell_waits_while_another_encodes_the_same_texts(node_name, overrides, expected_to_wait):
    (node,) = (node for node in create_cell_pipeline().nodes if node.name.endswith(node_name))

    def start_node(settings):
        hook = EmbeddingLockHook()
        hook.before_pipeline_run({"pipeline_names": ["study_cell"]}, SimpleNamespace(load=lambda _: settings))
        hook.before_node_run(node)
        return hook

    first_hook = start_node(resolve_settings())
    second_cell = Thread(target=lambda: start_node(resolve_settings(overrides)).after_node_run(), daemon=True)
    second_cell.start()
    second_cell.join(0.3 if expected_to_wait else 30)
    assert second_cell.is_alive() == expected_to_wait
    first_hook.on_node_error()
    second_cell.join(30)
    assert not second_cell.is_alive()


@pytest.mark.slow(seconds=20)
def test_compare_runs_a_grid_logs_it_to_mlflow_and_resumes(run_cli, tiny_settings, tiny_checkpoints):
    parameters = tiny_settings | {"backbone": tiny_checkpoints["cloze"], "image_encoder": tiny_checkpoints["siglip"]}
    parameters |= {"tuning.steps": None, "k": 1, "study.workers": 1}
    Path("conf/local").mkdir(parents=True)
    Path("conf/local/parameters.yml").write_text(yaml.safe_dump(parameters))
    arguments = ["compare", DEMO_PATH, "--grid", "prompt_length=5", "--seeds", "2"]
    output = run_cli(*arguments, "--grid", "alpha=0,null")

    directory = Path("data/08_reporting/compare/demo")
    assert {path.name for path in directory.iterdir()} == {
        *("cells.jsonl", "report.html"),
        *(f"comparison.{suffix}" for suffix in ("csv", "md", "tex", "png")),
    }
    assert (directory / "comparison.md").read_text("utf-8") in output
    assert "not run" not in (directory / "report.html").read_text("utf-8").lower()
    results = load_cell_results(directory)
    cells = pd.DataFrame(results.values())
    assert len(cells) == 4
    assert cells["tuning.learning_rate"].gt(0).all()
    assert cells["tuning.steps"].gt(0).all()
    assert cells.alpha.notna().all()
    assert cells.prompt_length.eq(5).all()

    run_cli(*arguments, "--grid", "alpha=null,0")
    assert load_cell_results(directory) == results
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    experiment_id = client.get_experiment_by_name("vpt-pipeline").experiment_id
    parent_run, *other_runs = client.search_runs([experiment_id], order_by=["start_time DESC"])
    child_runs = [run for run in other_runs if run.data.tags.get("mlflow.parentRunId") == parent_run.info.run_id]
    assert {run.info.run_id for run in child_runs} == set(cells.mlflow_run)
    assert [run.data.tags["pipeline"] for run in other_runs].count("visual_prompts") == 1
    point_cells = cells[cells.alpha == 0]
    assert len(parent_run.data.metrics) == 2 * 4
    for metric in ("test_accuracy", "val_accuracy"):
        for statistic in ("mean", "std"):
            logged_value = parent_run.data.metrics[f"{metric}_{statistic}/vpt prompt_length 5 alpha 0"]
            assert logged_value == pytest.approx(point_cells[metric].agg(statistic))
