"""Measure the accuracy of the vpt method with visual prompts and with control vectors.

Usage: python -m benchmarks.visual_prompts DATA_DIR [DATASET ...] [--arm ARM ...]
"""

from collections.abc import Sequence
from functools import partial
from itertools import product

from benchmarks.arguments import create_parser
from benchmarks.results import Record, measure_once
from benchmarks.trials import SEEDS, run_protocol_trial

DATASETS = ("thucnews10", "toutiao", "news_sentiment", "csldcp", "iflytek", "ag_news")
ENGLISH_TEST_ROWS = 400
DEFAULT_ARM = "visual prompt"
CONTROL_SEEDS = SEEDS[:3]
ARM_OVERRIDES: dict[str, Record] = {
    DEFAULT_ARM: {},
    "no anchor": {"alpha": 0},
    "text copy": {"tuning.visual": "text"},
    "noise": {"tuning.visual": "noise"},
}


def get_dataset_overrides(data_dir: str, dataset: str) -> Record:
    if dataset == "ag_news":  # it is not in datasets.yml, so it is given by path
        return {"dataset": f"{data_dir}/{dataset}", "test_rows": ENGLISH_TEST_ROWS}
    return {"dataset": dataset}


def measure_controls(data_dir: str, datasets: Sequence[str], arms: Sequence[str]) -> None:
    """Score each arm on the full test sets, zero-shot and with the dataset's default number of shots."""
    for arm, dataset in product(arms, datasets):
        seeds = SEEDS if arm == DEFAULT_ARM else CONTROL_SEEDS
        for trial_overrides in [{"k": 0}, *({"seed": seed} for seed in seeds)]:
            key = {"dataset": dataset, "arm": arm, "zero_shot": "k" in trial_overrides} | trial_overrides
            overrides = get_dataset_overrides(data_dir, dataset) | ARM_OVERRIDES[arm] | trial_overrides
            measure_once("controls", key, partial(run_protocol_trial, data_dir, overrides))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("datasets", nargs="*", default=DATASETS, metavar="dataset")
    parser.add_argument("--arm", nargs="+", choices=ARM_OVERRIDES, default=list(ARM_OVERRIDES), help="default: all")
    arguments = parser.parse_args()
    measure_controls(arguments.data_dir, arguments.datasets, arguments.arm)


if __name__ == "__main__":
    main()
