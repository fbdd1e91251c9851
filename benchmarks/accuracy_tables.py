"""The docs' accuracy tables. Each function yields a header and then the rows."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from benchmarks.results import Record
from benchmarks.summaries import (
    TableRows,
    format_mean,
    format_mean_and_deviation,
    format_paired_difference,
    get_percentages,
    list_distinct_values,
    select_records,
)
from benchmarks.user_tables import DATASETS, PILOT_DATASETS, SCENARIOS

PUBLISHED_ACCURACY = {
    "toutiao": "79.2 (VPT)",
    "tnews": "58.9",
    "sst5": "55.0; SetFit 43.6",
    "banking77": "89.8",
    "csldcp": "47.0 (VPT)",
    "ag_news": "85.1",
    "clinc150": "94.8",
    "iflytek": "34.2 (VPT)",
}
PAPER_ACCURACY = {"toutiao": "79.2", "csldcp": "47.0", "iflytek": "34.2"}
INTERVAL_SCENARIOS = {
    "fit": "`fit`, 40 random labels",
    "fill": "`fill`, the same labels",
    "fill_corrected": "`fill`, after correcting 100 more rows",
    "fit_corrected": "`fit` on that table",
    "page": "The page, 80 labels",
    "page_bulk": "The page, after a bulk accept and 40 more labels",
    "fit_exported": "`fit` on its export",
}


def get_runs(dataset: str, scenario: str, variant: str = "default") -> list[Record]:
    return select_records("user-tables", dataset=dataset, scenario=scenario, variant=variant)


def get_pooled_runs(datasets: Sequence[str], scenario: str, variant: str = "default") -> list[Record]:
    """Return the runs of all `datasets`, or none if one of them has no run."""
    runs_by_dataset = [get_runs(dataset, scenario, variant) for dataset in datasets]
    return [run for runs in runs_by_dataset for run in runs] if all(runs_by_dataset) else []


def list_datasets(scenario: str, variant: str = "default") -> list[str]:
    return [dataset for dataset in DATASETS if get_runs(dataset, scenario, variant)]


def make_headline_rows() -> TableRows:
    for dataset in PILOT_DATASETS:
        balanced = get_runs(dataset, "balanced")
        yield (
            dataset,
            format_mean(balanced, "majority_accuracy"),
            format_mean(get_runs(dataset, "names, texts")),
            format_mean(get_runs(dataset, "40 random, texts")),
            DATASETS[dataset].shot_count,
            format_mean_and_deviation(balanced),
            PUBLISHED_ACCURACY.get(dataset, ""),
        )


def tabulate_headline() -> TableRows:
    yield "Dataset", "Majority baseline", "No labels", "40 random labels", "k", "k per class", "Best published"
    yield from make_headline_rows()


def tabulate_headline_zh() -> TableRows:
    yield "数据集", "多数类基线", "无标注", "40 条随机标注", "k", "每类 k 条", "已发表最佳"
    yield from make_headline_rows()


def tabulate_scenario_means() -> TableRows:
    yield "Scenario", "Accuracy", "Macro-F1", "Calibration error", "With a uniform prior"
    for scenario in SCENARIOS:
        runs = get_pooled_runs(PILOT_DATASETS, scenario)
        scores = [format_mean(runs, field) for field in ("accuracy", "macro_f1", "calibration_error")]
        uniform_runs = get_pooled_runs(PILOT_DATASETS, scenario, "uniform prior")
        yield scenario, *scores, format_mean(uniform_runs) if uniform_runs else ""


def tabulate_few_labels() -> TableRows:
    scenarios = ["names", "names, texts", "40 random, texts", "100 random, texts", "skewed, texts", "one shot"]
    yield "Dataset", "Test rows", "Majority baseline", *scenarios, "Correct at confidence ≥ 0.9 (names, texts)"
    for dataset in list_datasets("names"):
        runs = get_runs(dataset, "names, texts")
        confident_count = sum(run["confident_rows"] for run in runs)
        correct_count = sum(run["confident_correct_rows"] for run in runs)
        precision = f"{correct_count / confident_count:.0%} of {confident_count:,}" if confident_count else "no rows"
        scores = [format_mean(get_runs(dataset, scenario)) for scenario in scenarios]
        yield dataset, runs[0]["rows"], format_mean(runs, "majority_accuracy"), *scores, precision


def tabulate_balanced() -> TableRows:
    metrics = {"macro_f1": "Macro-F1", "calibration_error": "Calibration error", "lost_share": "False rejection rate"}
    yield "Dataset", "k", "Accuracy", *metrics.values(), "Logistic regression", "Best published"
    for dataset in list_datasets("balanced"):
        runs = get_runs(dataset, "balanced")
        yield (
            dataset,
            DATASETS[dataset].shot_count,
            format_mean_and_deviation(runs),
            *(format_mean(runs, field) for field in metrics),
            format_mean(get_runs(dataset, "balanced", "logistic regression")),
            PUBLISHED_ACCURACY.get(dataset, ""),
        )


def tabulate_instruction() -> TableRows:
    def format_gain(datasets: list[str], scenario: str) -> str:
        instructed = get_percentages(get_pooled_runs(datasets, scenario, "instruction"))
        default = get_percentages(get_pooled_runs(datasets, scenario))
        return f"{mean(instructed) - mean(default):+z.1f}"

    datasets = list_datasets("balanced", "instruction")
    yield "Scenario", *datasets, "Mean"
    for scenario in ("names", "one shot", "balanced"):
        yield scenario, *(format_gain([dataset], scenario) for dataset in datasets), format_gain(datasets, scenario)


def tabulate_setfit_tasks() -> TableRows:
    yield "Dataset", "k", "Encoder", "SetFit", "`multiview`"
    for run in select_records("tasks-setfit"):
        setfit_score = format_mean([run])
        if "micro_f1" in run:
            setfit_score += f"; {format_mean([run], 'micro_f1_at_least_one')} with at least one label"
        our_score = format_mean(select_records("tasks-same-encoder", dataset=run["dataset"]))
        yield run["dataset"], run["k"], Path(run["encoder"]).name, setfit_score, our_score


def tabulate_ablation() -> TableRows:
    yield "Constant", "Accuracy, halved", "Doubled", "Log-loss, halved", "Doubled"
    for constant in list_distinct_values("ablation", "constant"):
        runs = {run["factor"]: run for run in select_records("ablation", constant=constant)}
        yield (
            f"`{constant}`",
            *(f"{100 * (runs[factor]['accuracy'] - runs[1]['accuracy']):+z.1f}" for factor in (0.5, 2)),
            *(f"{runs[factor]['log_loss'] - runs[1]['log_loss']:+z.3f}" for factor in (0.5, 2)),
        )


def tabulate_labelling() -> TableRows:
    measures = {
        "`fill` from 50 labels": ("labelling-fill", "first"),
        "`fill`, corrected": ("labelling-fill", "corrected"),
        "`fill`, corrected and checked": ("labelling-fill", "checked"),
        "100 random labels": ("labelling-offers", "random_100"),
        "150 random labels": ("labelling-offers", "random_150"),
        "100 labels by active learning": ("labelling-offers", "offered_100"),
        "Cluster purity of `discover`": ("labelling-groups", "default_ours"),
        "Cluster purity of k-means on MiniLM": ("labelling-groups", "default_k_means"),
    }
    datasets = list_distinct_values("labelling-fill", "dataset")
    yield "Measure", *datasets
    for title, (name, field) in measures.items():
        yield title, *(format_mean(select_records(name, dataset=dataset), field) for dataset in datasets)


def tabulate_intervals() -> TableRows:
    yield "Estimate", "Coverage", "With out-of-scope rows", "Mean error", "Mean width"
    for scenario, title in INTERVAL_SCENARIOS.items():
        coverages, errors, widths = [], [], []
        for has_other in (False, True):
            results = [run[scenario] for run in select_records("intervals", has_other=has_other) if run[scenario]]
            covered_count = sum(lower <= accuracy <= upper for lower, upper, _, accuracy in results)
            coverages.append(f"{covered_count} of {len(results)}")
            errors += [estimate - accuracy for _, _, estimate, accuracy in results]
            widths += [upper - lower for lower, upper, _, _ in results]
        yield title, *coverages, f"{100 * mean(errors):+.1f}", f"{100 * mean(widths):.0f}"


def tabulate_vpt() -> TableRows:
    controls = {"no anchor": "Minus no prompt", "text copy": "Minus text embedding", "noise": "Minus noise"}
    yield "Dataset", "`vpt`", "Paper", *controls.values(), "Zero-shot", "Zero-shot, minus no prompt"
    for dataset in list_distinct_values("controls", "dataset"):
        few_shot = select_records("controls", dataset=dataset, arm="visual prompt", zero_shot=False)
        zero_shot = select_records("controls", dataset=dataset, arm="visual prompt", zero_shot=True)
        control_runs = [select_records("controls", dataset=dataset, arm=arm, zero_shot=False) for arm in controls]
        zero_shot_control = select_records("controls", dataset=dataset, arm="no anchor", zero_shot=True)
        yield (
            dataset,
            format_mean_and_deviation(few_shot),
            PAPER_ACCURACY.get(dataset, ""),
            *(format_paired_difference(few_shot, runs) for runs in control_runs),
            format_mean(zero_shot),
            format_paired_difference(zero_shot, zero_shot_control),
        )
