"""Measure the default classifier on realistic tables: no labels, a few random or skewed labels, or balanced shots.

Usage: python -m benchmarks.user_tables DATA_DIR VARIANT [DATASET ...]

A dataset's table is a random sample of its training rows, so it keeps the dataset's class frequencies.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.arguments import create_parser
from benchmarks.results import Record, measure_once
from benchmarks.trials import SEEDS, load_benchmark_dataset, make_benchmark_settings, read_csv_dataset
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.training import fit_model
from vpt_pipeline.config.resolution import load_default_config
from vpt_pipeline.data.examples import Classes, Corpus, Examples
from vpt_pipeline.data.labels import LABEL_SEPARATOR
from vpt_pipeline.data.splits import sample_shots, sample_stratified
from vpt_pipeline.encoders.features import l2_normalize

CONFIDENCE_THRESHOLD = 0.9
MAJORITY_CLASS_SIZE = 25  # examples per class in the skewed scenarios
MINORITY_CLASS_SIZE = 3
RECORDED_METRICS = (
    "rows",
    "accuracy",
    "majority_accuracy",
    "macro_f1",
    "micro_f1",
    "calibration_error",
    "lost_share",
    "caught_share",
)


class DatasetConfig(NamedTuple):
    shot_count: int  # examples per class in the balanced scenario
    table_size: int
    test_size: int
    instruction: str  # written from the dataset's description, before any result was seen
    task: Record | None = None  # overrides for the `task` settings

    @property
    def is_multi_label(self) -> bool:
        return "multi_label" in (self.task or {})


NEWS_INSTRUCTION = "Classify the topic of the given news headline"
INTENT_INSTRUCTION = "Classify the intent of the given user request"
DISCIPLINE_INSTRUCTION = "Classify the academic discipline of the given paper abstract"
DATASETS = {
    "thucnews10": DatasetConfig(16, 500, 1000, NEWS_INSTRUCTION),
    "toutiao": DatasetConfig(16, 500, 1000, NEWS_INSTRUCTION),
    "tnews": DatasetConfig(16, 500, 1000, NEWS_INSTRUCTION),
    "smp_intent": DatasetConfig(5, 600, 857, INTENT_INSTRUCTION),
    "ewect_usual": DatasetConfig(16, 450, 700, "Classify the emotion expressed in the given social media post"),
    "waimai": DatasetConfig(8, 350, 700, "Classify the sentiment of the given food delivery review"),
    "sst5": DatasetConfig(8, 350, 700, "Classify the sentiment of the given movie review"),
    "banking77": DatasetConfig(10, 900, 770, INTENT_INSTRUCTION),
    "news_sentiment": DatasetConfig(16, 400, 600, "Classify the sentiment of the given news headline"),
    "csldcp": DatasetConfig(1, 270, 335, DISCIPLINE_INSTRUCTION),
    "ag_news": DatasetConfig(8, 200, 400, "Classify the topic of the given news article"),
    "clinc150": DatasetConfig(10, 1400, 900, INTENT_INSTRUCTION, {"other": "oos"}),
    "nlupp_banking": DatasetConfig(8, 400, 595, INTENT_INSTRUCTION, {"multi_label": True}),
    "duee_events": DatasetConfig(8, 300, 400, "Classify the events in the given news text", {"multi_label": True}),
    "iflytek": DatasetConfig(1, 150, 300, "Classify the category of the given app description"),
    "csl": DatasetConfig(5, 200, 200, DISCIPLINE_INSTRUCTION, {"levels": True}),
    "sogou_long": DatasetConfig(4, 30, 50, "Classify the topic of the given news article"),
}
PILOT_DATASETS = [name for name in list(DATASETS)[:10] if name != "news_sentiment"]


class DatasetSample(NamedTuple):
    """The fixed subset of a dataset that all scenarios and seeds use."""

    config: DatasetConfig
    classes: Classes
    table: Examples  # a random sample of the training rows
    pool: Examples  # the table, plus enough examples of its rare classes to sample balanced shots
    test: Examples


def load_full_dataset(data_dir: str, dataset: str) -> Corpus:
    """Return the in-scope classes and all training and test rows. The five published splits of `tnews` are merged."""
    directory = Path(data_dir, dataset)
    if (directory / "test.csv").exists():
        corpus = read_csv_dataset(directory)
        out_of_scope_label = (DATASETS[dataset].task or {}).get("other")
        classes = {name: "" for name in corpus.classes if name != out_of_scope_label}
        if "w2" in classes:
            classes["w2"] = "w2"  # this clinc150 class is a tax form, but looks like a code, which needs a description
        return Corpus(classes, corpus.train, test=corpus.test)
    split_count = 5 if dataset == "tnews" else 1
    corpora = [load_benchmark_dataset(data_dir, dataset, split) for split in range(split_count)]
    label_by_text = {text: label for corpus in corpora for text, label in corpus.train.iterate_pairs()}
    return Corpus(corpora[0].classes, Examples.from_pairs(label_by_text.items()), test=corpora[0].test)


@cache
def load_sample(data_dir: str, dataset: str) -> DatasetSample:
    config = DATASETS[dataset]
    corpus = load_full_dataset(data_dir, dataset)
    train = corpus.train.take(np.random.default_rng(0).permutation(len(corpus.train)))
    min_class_size = config.shot_count * (2 if len(corpus.classes) < 30 else 1)
    class_sizes = Counter[str]()
    pool_indices = []
    for index, label in enumerate(train.labels):
        class_names = label.split(LABEL_SEPARATOR)
        if index < config.table_size or any(class_sizes[name] < min_class_size for name in class_names):
            class_sizes.update(class_names)
            pool_indices.append(index)
    test = sample_stratified(corpus.test, min(config.test_size, len(corpus.test)))
    return DatasetSample(config, corpus.classes, train.take(range(config.table_size)), train.take(pool_indices), test)


def sample_random_rows(sample: DatasetSample, seed: int, row_count: int) -> Examples:
    return sample.table.take(np.random.default_rng(seed).permutation(len(sample.table))[:row_count])


def sample_balanced_rows(sample: DatasetSample, seed: int, shot_count: int | None = None) -> Examples:
    """Return `shot_count` examples per class, by default the dataset's own number."""
    shot_count = shot_count or sample.config.shot_count
    return sample_shots(sample.pool, sample.classes, shot_count, seed, "training", sample.config.is_multi_label)


def sample_skewed_rows(sample: DatasetSample, seed: int, shuffle: bool = True) -> Examples:
    """Return imbalanced examples, with a random fifth of the classes as majority classes.

    Without `shuffle`, the examples are grouped by class.
    """
    generator = np.random.default_rng(seed)
    majority_count = max(1, round(len(sample.classes) / 5))
    majority_classes = set(generator.choice(list(sample.classes), majority_count, replace=False))
    pairs = []
    for name in sample.classes:
        class_size = MAJORITY_CLASS_SIZE if name in majority_classes else MINORITY_CLASS_SIZE
        pairs += sample_shots(sample.pool, {name: ""}, class_size, seed, "training").iterate_pairs()
    examples = Examples.from_pairs(pairs)
    return examples.take(generator.permutation(len(examples))) if shuffle else examples


class Scenario(NamedTuple):
    sample_labelled_rows: Callable[[DatasetSample, int], Examples]
    has_unlabelled: bool = False


SCENARIOS = {
    "names": Scenario(partial(sample_random_rows, row_count=0)),
    "names, texts": Scenario(partial(sample_random_rows, row_count=0), has_unlabelled=True),
    "40 random, texts": Scenario(partial(sample_random_rows, row_count=40), has_unlabelled=True),
    "40 random": Scenario(partial(sample_random_rows, row_count=40)),
    "100 random, texts": Scenario(partial(sample_random_rows, row_count=100), has_unlabelled=True),
    "skewed, texts": Scenario(sample_skewed_rows, has_unlabelled=True),
    "skewed": Scenario(partial(sample_skewed_rows, shuffle=False)),
    "skewed, shuffled": Scenario(sample_skewed_rows),
    "one shot": Scenario(partial(sample_balanced_rows, shot_count=1)),
    "balanced": Scenario(sample_balanced_rows),
}
VARIANT_SCENARIOS = {
    "default": list(SCENARIOS),
    "uniform prior": ["40 random, texts", "skewed, texts", "skewed", "skewed, shuffled"],
    "instruction": ["names", "one shot", "balanced"],
    "logistic regression": ["balanced"],
    "best": ["balanced"],
}


def get_scenarios(dataset: str, variant: str) -> list[str]:
    """Return the scenarios of `variant` that apply to `dataset`."""
    is_multi_label = DATASETS[dataset].is_multi_label
    if variant == "logistic regression" and is_multi_label:
        return []
    # A multi-label task needs labels for every class, and sogou_long's table is too small for the other scenarios.
    is_balanced_only = is_multi_label or dataset == "sogou_long"
    return [scenario for scenario in VARIANT_SCENARIOS[variant] if scenario == "balanced" or not is_balanced_only]


def get_variant_overrides(dataset: str, variant: str) -> Record:
    match variant:
        case "uniform prior":
            return {"task.class_prior": "uniform"}
        case "instruction":
            return {"instruction": DATASETS[dataset].instruction}
        case "best":
            return dict(load_default_config("presets")["best"])
        case _:
            return {}


def sample_scenario_data(sample: DatasetSample, scenario: str, seed: int) -> tuple[Examples, list[str] | None]:
    """Return the labelled examples, and a random 80% of the table's texts if the scenario has unlabelled texts."""
    labelled = SCENARIOS[scenario].sample_labelled_rows(sample, seed)
    if not SCENARIOS[scenario].has_unlabelled:
        return labelled, None
    return labelled, sample_random_rows(sample, seed + len(SEEDS), len(sample.table) * 4 // 5).texts


def fit_scenario(data_dir: str, dataset: str, scenario: str, seed: int, overrides: Record) -> Model:
    sample = load_sample(data_dir, dataset)
    labelled, unlabelled_texts = sample_scenario_data(sample, scenario, seed)
    settings = make_benchmark_settings(data_dir, {"method": "multiview", "task": sample.config.task or {}}, overrides)
    return fit_model(settings, labelled.drop_provenance(), sample.classes, unlabelled_texts, refit_for_estimate=False)


def run_trial(data_dir: str, dataset: str, scenario: str, seed: int, overrides: Record) -> Record:
    """Fit the default classifier, and return its test metrics and its own estimate of the accuracy interval."""
    model = fit_scenario(data_dir, dataset, scenario, seed, overrides)
    test = load_sample(data_dir, dataset).test
    evaluation = model.predict_in_batches(test.texts).evaluate_against(test.labels)
    summary = evaluation.summarize()
    is_confident = evaluation.confidence >= CONFIDENCE_THRESHOLD
    estimate = model.report.estimate
    return {name: summary[name] for name in RECORDED_METRICS if name in summary} | {
        "estimated_interval": [round(bound, 4) for bound in estimate.accuracy_interval] if estimate else None,
        "confident_rows": int(is_confident.sum()),
        "confident_correct_rows": int(evaluation.is_correct[is_confident].sum()),
    }


def run_logistic_regression(data_dir: str, dataset: str, scenario: str, seed: int, overrides: Record) -> Record:
    """Return the in-scope test accuracy of logistic regression on the default encoder's centered embeddings."""
    sample = load_sample(data_dir, dataset)
    featurizer = fit_scenario(data_dir, dataset, scenario, seed, overrides).featurizer
    train, _ = sample_scenario_data(sample, scenario, seed)
    test = Examples.from_pairs((text, label) for text, label in sample.test.iterate_pairs() if label in sample.classes)
    train_embeddings = featurizer(train.texts)["sentence"]
    test_embeddings = featurizer(test.texts)["sentence"]
    center = train_embeddings.mean(axis=0)
    regression = LogisticRegression(alpha=0.01, max_iter=1000)
    regression.fit(l2_normalize(train_embeddings - center), train.labels)
    return {"rows": len(test), "accuracy": float(regression.score(l2_normalize(test_embeddings - center), test.labels))}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("variant", choices=VARIANT_SCENARIOS)
    parser.add_argument("datasets", nargs="*", choices=DATASETS, metavar="dataset", help="default: all")
    arguments = parser.parse_args()
    variant = arguments.variant
    run = run_logistic_regression if variant == "logistic regression" else run_trial
    for dataset in arguments.datasets or DATASETS:
        overrides = get_variant_overrides(dataset, variant)
        for scenario in get_scenarios(dataset, variant):
            seeds = SEEDS[:1] if scenario == "names" else SEEDS  # class names alone involve no sampling
            for seed in seeds:
                key = {"dataset": dataset, "variant": variant, "scenario": scenario, "seed": seed}
                measure_once("user-tables", key, partial(run, arguments.data_dir, dataset, scenario, seed, overrides))


if __name__ == "__main__":
    main()
