"""Measure the default classifier's sensitivity to each of its constants.

Usage: python -m benchmarks.ablation DATA_DIR [CONSTANT ...]

Each constant is halved and doubled in the scenarios that it affects. Models are scored on training rows that were not
labelled, never on test rows.
"""

from collections.abc import Generator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from benchmarks.arguments import create_parser
from benchmarks.results import Record, measure_once
from benchmarks.trials import exclude_texts, fit_default_model
from benchmarks.user_tables import DATASETS, fit_scenario, load_sample, sample_scenario_data
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.methods.constants import CONSTANTS

SEEDS = (10, 11)  # disjoint from the seeds of `benchmarks.user_tables`
FACTORS = (0.5, 1, 2)
MIN_LIKELIHOOD = 1e-6  # bounds one example's contribution to the log-loss
CATCH_ALL_SCENARIO = "three names and other"  # zero-shot with three classes; all others are relabelled "other"

CATCH_ALL_DATASETS = ["thucnews10", "toutiao", "tnews", "smp_intent", "ewect_usual", "ag_news"]
KERNEL_DATASETS = ["banking77", "thucnews10", "toutiao", "tnews", "smp_intent", "nlupp_banking", "duee_events"]
CORE_DATASETS = ["thucnews10", "toutiao", "tnews", "smp_intent", "ewect_usual", "waimai", "sst5", "news_sentiment"]
SINGLE_LABEL_DATASETS = [*CORE_DATASETS, "banking77", "ag_news", "csldcp"]
MULTI_LABEL_DATASETS = ["nlupp_banking", "duee_events"]


class Ablation(NamedTuple):
    datasets: list[str]
    scenarios: list[str]
    overrides: Record | None = None  # settings without which the constant has no effect


FEW_LABELS = Ablation(SINGLE_LABEL_DATASETS, ["one shot", "40 random"])
UNLABELLED_TEXTS = Ablation(SINGLE_LABEL_DATASETS, ["names, texts", "40 random, texts"])
BALANCED_SHOTS = Ablation(CORE_DATASETS, ["balanced"])

# A key is a field of `CONSTANTS`, or a setting if it starts with "multiview.".
ABLATIONS = {
    "name_norm": FEW_LABELS,
    "class_mean_prior_count": FEW_LABELS,
    "common_shift_prior": FEW_LABELS,
    "uncertainty_penalty": FEW_LABELS,
    "logit_scale": FEW_LABELS,
    "class_count_exponent": FEW_LABELS,
    "label_noise": BALANCED_SHOTS,
    "multiview.ridge": BALANCED_SHOTS,
    "max_pseudo_count": UNLABELLED_TEXTS,
    "multiview.unlabelled_weight": UNLABELLED_TEXTS,
    "catch_all_cosine": Ablation(CATCH_ALL_DATASETS, [CATCH_ALL_SCENARIO]),
    "two_sample_significance": Ablation(CORE_DATASETS, ["skewed, texts", "40 random, texts"]),
    "label_significance": Ablation(CORE_DATASETS, ["skewed, shuffled", "40 random"]),
    "kernel_ridge": Ablation(KERNEL_DATASETS, ["balanced"], {"multiview.kernel": True}),
    "term_scale": Ablation(MULTI_LABEL_DATASETS, ["balanced"]),
}


@contextmanager
def scale_constant(name: str, factor: float) -> Generator[Record]:
    """Multiply a constant by `factor` within the context, and yield the setting overrides that this needs."""
    if name.startswith("multiview."):
        yield {name: factor * getattr(resolve_settings().multiview, name.removeprefix("multiview."))}
        return
    original_value = getattr(CONSTANTS, name)
    object.__setattr__(CONSTANTS, name, factor * original_value)  # the dataclass is frozen
    try:
        yield {}
    finally:
        object.__setattr__(CONSTANTS, name, original_value)


def fit_with_validation_set(
    data_dir: str, dataset: str, scenario: str, seed: int, overrides: Record
) -> tuple[Model, Examples]:
    """Return a model fitted in `scenario`, and the table's rows whose labels it did not see."""
    sample = load_sample(data_dir, dataset)
    if scenario == CATCH_ALL_SCENARIO:
        class_names = np.random.default_rng(seed).permutation(list(sample.classes))[:3].tolist()
        model = fit_default_model(Examples(), overrides, classes=dict.fromkeys([*class_names, "other"], ""))
        labels = [label if label in class_names else "other" for label in sample.table.labels]
        return model, Examples(sample.table.texts, labels)
    labelled, _ = sample_scenario_data(sample, scenario, seed)
    model = fit_scenario(data_dir, dataset, scenario, seed, overrides)
    return model, exclude_texts(sample.table, set(labelled.texts))


def score_scenario(data_dir: str, dataset: str, scenario: str, seed: int, overrides: Record) -> list[float]:
    """Return the validation accuracy (micro-F1 for multi-label tasks), log-loss and calibration error."""
    model, validation = fit_with_validation_set(data_dir, dataset, scenario, seed, overrides)
    predictions = model.predict_in_batches(validation.texts)
    probabilities = predictions.probabilities
    evaluation = predictions.evaluate_against(validation.labels)
    if DATASETS[dataset].is_multi_label:
        likelihoods = np.where(evaluation.targets, probabilities, 1 - probabilities).prod(axis=1)
    else:
        likelihoods = probabilities[np.arange(len(validation)), evaluation.targets]
    log_loss = -np.log(likelihoods.clip(min=MIN_LIKELIHOOD)).mean()
    summary = evaluation.summarize()
    return [summary.get("micro_f1", summary["accuracy"]), log_loss, summary["calibration_error"]]


def measure_constant(data_dir: str, constant: str, factor: float) -> Record:
    """Return the mean scores over datasets, scenarios and seeds, with `constant` multiplied by `factor`."""
    ablation = ABLATIONS[constant]
    with scale_constant(constant, factor) as scaled_settings:
        overrides = (ablation.overrides or {}) | scaled_settings
        scores = [
            score_scenario(data_dir, dataset, scenario, seed, overrides)
            for dataset, scenario, seed in product(ablation.datasets, ablation.scenarios, SEEDS)
        ]
    accuracy, log_loss, calibration_error = np.mean(scores, axis=0).tolist()
    return {"accuracy": accuracy, "log_loss": log_loss, "calibration_error": calibration_error}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("constants", nargs="*", choices=ABLATIONS, metavar="constant", help="default: all")
    arguments = parser.parse_args()
    for constant, factor in product(arguments.constants or ABLATIONS, FACTORS):
        key = {"constant": constant, "factor": factor}
        measure_once("ablation", key, partial(measure_constant, arguments.data_dir, constant, factor))


if __name__ == "__main__":
    main()
