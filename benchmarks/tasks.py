"""Compare the accuracy of fully trained SetFit with that of multiview, on the same small encoder and examples.

Usage: python -m benchmarks.tasks DATA_DIR [DATASET ...]

SetFit takes hours without a GPU.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.arguments import create_parser
from benchmarks.results import Record, describe_benchmark_hardware, measure_once
from benchmarks.setfit_runner import run_setfit
from benchmarks.trials import (
    SMALL_ENCODER,
    compute_metrics,
    exclude_texts,
    fit_default_model,
    load_benchmark_dataset,
    read_csv_dataset,
)
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.splits import sample_shots, sample_stratified

SEED = 0
SMALL_ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L12-v2"  # the same transformer layers as SMALL_ENCODER
ENGLISH_DATASETS = {"banking77", "clinc150", "ag_news", "sst5", "nlupp_banking"}
SETFIT_DATASETS = ["thucnews10", "smp_intent", "waimai", "duee_events", "banking77", "nlupp_banking", "sst5", "ag_news"]


class FewShotConfig(NamedTuple):
    shot_count: int
    task: Record | None = None  # overrides for the `task` settings
    published_split_size: int | None = None  # if set, the shots are this many leading rows of train.csv
    test_size: int | None = None  # if set, the size of a stratified sample of the test set


FEW_SHOT_CONFIGS = {
    "thucnews10": FewShotConfig(16, test_size=1000),
    "banking77": FewShotConfig(10, published_split_size=770),
    "clinc150": FewShotConfig(10, {"other": "oos"}, published_split_size=1499),
    "ag_news": FewShotConfig(8),
    "sst5": FewShotConfig(8),
    "nlupp_banking": FewShotConfig(8, {"multi_label": True}),
    "smp_intent": FewShotConfig(5),
    "waimai": FewShotConfig(8),
    "ewect_usual": FewShotConfig(16),
    "duee_events": FewShotConfig(8, {"multi_label": True}),
    "csl": FewShotConfig(5, {"levels": True}),
    "sogou_long": FewShotConfig(4),
}


class FewShotSplit(NamedTuple):
    shots: Examples
    remaining: Examples  # the training examples that are not shots
    test: Examples


def load_few_shot_split(data_dir: str, dataset: str) -> FewShotSplit:
    config = FEW_SHOT_CONFIGS[dataset]
    if dataset == "thucnews10":
        corpus = load_benchmark_dataset(data_dir, dataset)
    else:
        corpus = read_csv_dataset(Path(data_dir, dataset))
    if config.published_split_size:
        shots = corpus.train.take(range(config.published_split_size))
    else:
        is_multi_label = "multi_label" in (config.task or {})
        shots = sample_shots(corpus.train, corpus.classes, config.shot_count, SEED, "training", is_multi_label)
    remaining = exclude_texts(corpus.train, set(shots.texts))
    return FewShotSplit(shots, remaining, sample_stratified(corpus.test, config.test_size))


def get_small_encoder(dataset: str) -> str:
    return SMALL_ENGLISH_ENCODER if dataset in ENGLISH_DATASETS else SMALL_ENCODER


def measure_setfit(data_dir: str, dataset: str) -> Record:
    split = load_few_shot_split(data_dir, dataset)
    encoder = get_small_encoder(dataset)
    result = run_setfit(encoder, split.shots, split.test, pack_sequences=True)
    metric_names = ("accuracy", "micro_f1", "micro_f1_at_least_one", "steps")
    metrics = {name: result[name] for name in metric_names if name in result}
    return {"encoder": encoder, "hardware": describe_benchmark_hardware(in_int8=False)} | metrics


def measure_multiview(data_dir: str, dataset: str) -> Record:
    split = load_few_shot_split(data_dir, dataset)
    overrides = {"task": FEW_SHOT_CONFIGS[dataset].task or {}, "multiview.sentence_encoder": get_small_encoder(dataset)}
    return compute_metrics(fit_default_model(split.shots, overrides), split.test, "rows", "accuracy", "micro_f1")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("datasets", nargs="*", choices=FEW_SHOT_CONFIGS, metavar="dataset")
    arguments = parser.parse_args()
    for dataset in arguments.datasets or SETFIT_DATASETS:
        key = {"dataset": dataset, "k": FEW_SHOT_CONFIGS[dataset].shot_count, "seed": SEED}
        measure_once("tasks-setfit", key, partial(measure_setfit, arguments.data_dir, dataset))
        measure_once("tasks-same-encoder", key, partial(measure_multiview, arguments.data_dir, dataset))


if __name__ == "__main__":
    main()
