"""Measure the labelling page, `vpt fill` and `vpt discover`, simulating the user with a dataset's true labels.

Usage: python -m benchmarks.labelling DATA_DIR [offers|fill|groups|latency] [DATASET ...]

The table is a sample of the dataset's training rows. Accuracy is measured on the test rows, except that `fill` is
scored on the table's unreviewed rows.
"""

import json
import time
from collections.abc import Generator, Iterable
from contextlib import closing, contextmanager
from functools import cache, partial
from http.client import HTTPConnection
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

from benchmarks.arguments import create_parser
from benchmarks.results import Record, describe_benchmark_hardware, measure_once
from benchmarks.tasks import load_few_shot_split
from benchmarks.timing import enter_temporary_directory
from benchmarks.trials import (
    SEEDS,
    SMALL_ENCODER,
    compute_metrics,
    load_benchmark_dataset,
    make_benchmark_settings,
    write_texts,
)
from tests.server_process import spawn_server
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.splits import sample_stratified
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.labelling import deduplicated_table
from vpt_pipeline.labelling.clustering import PcaProjection, find_clusters
from vpt_pipeline.labelling.fill import fill_table
from vpt_pipeline.labelling.label_state import LabelEvent
from vpt_pipeline.labelling.session import LabellingSession
from vpt_pipeline.labelling.trainer import TableTrainer
from vpt_pipeline.methods.multiview.views import MultiviewFeaturizer
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import TableFile
from vpt_pipeline.tables.label_column import read_fillable_table

DATASETS = ("thucnews10", "smp_intent", "waimai", "ewect_usual", "ag_news")
SETTINGS = make_benchmark_settings(".", {"method": "multiview"})
POOL_SIZE = 1700  # each seed's table is a sample of the pool
TABLE_SIZE = 1500
FIRST_DATA_ROW_NUMBER = 2  # row numbers start at 1, with the header
REFIT_INTERVAL = 5  # in labels; simulates a user who labels faster than the model refits
INITIAL_LABEL_COUNT = 50
REVIEWED_ROW_COUNT = 100

LATENCY_TABLE_SIZE = 20_000
LATENCY_LABEL_COUNT = 200
SECONDS_BETWEEN_LABELS = 0.3


@cache
def load_pool_and_test(data_dir: str, dataset: str) -> tuple[Examples, Examples]:
    """Return a stratified sample of the training examples, and the test examples."""
    split = load_few_shot_split(data_dir, dataset)
    train = Examples.from_pairs(sorted([*split.shots.iterate_pairs(), *split.remaining.iterate_pairs()]))
    return sample_stratified(train, POOL_SIZE), split.test


def sample_table(data_dir: str, dataset: str, seed: int) -> Examples:
    pool, _ = load_pool_and_test(data_dir, dataset)
    return pool.take(np.random.default_rng(seed).permutation(len(pool))[:TABLE_SIZE].tolist())


@contextmanager
def open_labelling_session(table: Examples, seed: int) -> Generator[LabellingSession]:
    """Yield a session with the table's class names, all its texts encoded, and no labels.

    The session samples random rows in the order of their keys, so the keys are salted with `seed`.
    """
    get_text_key = deduplicated_table.get_text_key
    classes = dict.fromkeys(sorted(set(table.labels)), "")
    with (
        enter_temporary_directory(keep_cache=True),
        patch.object(deduplicated_table, "get_text_key", lambda text: get_text_key(f"{seed} {text}")),
    ):
        write_texts("in.csv", table.texts)
        source_table = read_fillable_table(TableFile(Path("in.csv")), None, None, False)
        with closing(LabellingSession(source_table, SETTINGS, classes, Path("journal"))) as session:
            while session.active_learner.encoded_count < len(session.keys):
                session.active_learner.encode_next_batch()
            yield session


def label_next_row(session: LabellingSession, table: Examples, at_random: bool = False) -> None:
    """Apply the true label to the row that the session queries next."""
    index, _ = session.select_next_row(at_random)
    label = table.labels[session.entries[index].row_number - FIRST_DATA_ROW_NUMBER]
    session.apply_event(LabelEvent(do="label", rows={session.keys[index]: label}))


def label_queried_rows(session: LabellingSession, table: Examples, label_count: int, refit_interval: int) -> None:
    """Label `label_count` rows by active learning, refitting before every `refit_interval` labels."""
    for step in range(label_count):
        if step % refit_interval == 0:
            session.refit()
        label_next_row(session, table)


def run_fill(frame: pd.DataFrame) -> tuple[pd.DataFrame, Model]:
    """Run `vpt fill` on `frame`, writing out.csv in the working directory. Return the filled table and the model."""
    frame.to_csv("in.csv", index=False)
    result = fill_table(TableFile(Path("in.csv")), Output(Path("out.csv"), "fill", force=True), SETTINGS, {})
    return pd.read_csv("out.csv", dtype=str), result.model


def make_partly_labelled_frame(table: Examples, label_count: int) -> pd.DataFrame:
    """Return the table with all labels after the first `label_count` blank."""
    labels = table.labels[:label_count] + [""] * (len(table) - label_count)
    return pd.DataFrame({"text": table.texts, "label": labels})


def measure_active_learning(data_dir: str, dataset: str, seed: int) -> Record:
    """Return the test accuracy after 100 queried labels, and after 100 and 150 random labels."""
    table = sample_table(data_dir, dataset, seed)
    _, test = load_pool_and_test(data_dir, dataset)

    def compute_accuracy(session: LabellingSession) -> float:
        model = session.active_learner.trainer.fit(session.build_training_set())
        return compute_metrics(model, test, "accuracy")["accuracy"]

    with open_labelling_session(table, seed) as session:
        label_queried_rows(session, table, 100, REFIT_INTERVAL)
        record = {"offered_100": compute_accuracy(session)}
    with open_labelling_session(table, seed) as session:
        for label_count in range(1, 151):
            label_next_row(session, table, at_random=True)
            if label_count in (100, 150):
                record[f"random_{label_count}"] = compute_accuracy(session)
    return record


def measure_fill(data_dir: str, dataset: str, seed: int) -> Record:
    """Return the accuracy of `vpt fill` initially, after correcting some rows, and after marking those checked."""
    table = sample_table(data_dir, dataset, seed)
    true_labels = np.array(table.labels)
    reviewed = slice(INITIAL_LABEL_COUNT, INITIAL_LABEL_COUNT + REVIEWED_ROW_COUNT)

    def fill_and_score(frame: pd.DataFrame) -> tuple[pd.DataFrame, float]:
        filled_frame, _ = run_fill(frame)
        is_correct = filled_frame.label.to_numpy() == true_labels
        return filled_frame, float(is_correct[reviewed.stop :].mean())

    with enter_temporary_directory(keep_cache=True):
        frame, first_accuracy = fill_and_score(make_partly_labelled_frame(table, INITIAL_LABEL_COUNT))
        frame.loc[frame.index[reviewed], "label"] = true_labels[reviewed]
        _, corrected_accuracy = fill_and_score(frame)
        frame.loc[frame.index[reviewed], "checked"] = "y"
        _, checked_accuracy = fill_and_score(frame)
    return {"first": first_accuracy, "corrected": corrected_accuracy, "checked": checked_accuracy}


def compute_purity(clusters: Iterable[list[int]], targets: np.ndarray) -> float:
    """Return the fraction of examples in their cluster's majority class. Each cluster is a list of indices."""
    return sum(int(np.bincount(targets[indices]).max()) for indices in clusters) / len(targets)


def measure_clustering(data_dir: str, dataset: str, seed: int) -> Record:
    """Return the purity of `vpt discover` and of k-means on MiniLM, at the default and the true number of clusters."""
    table = sample_table(data_dir, dataset, seed)
    class_names = sorted(set(table.labels))
    targets = table.encode_labels(class_names)
    featurizer = TableTrainer(SETTINGS, table.texts).featurizer
    features = featurizer(table.texts)
    points = PcaProjection.fit(features, featurizer.settings).transform(features)
    baseline_featurizer = MultiviewFeaturizer(resolve_settings({"multiview.sentence_encoder": SMALL_ENCODER}))
    baseline_embeddings = l2_normalize(baseline_featurizer.encoders["sentence"].encode(table.texts))

    record = {}
    for prefix, cluster_count in (("default", None), ("classes", len(class_names))):
        clusters = [cluster.member_indices for cluster in find_clusters(table.texts, points, cluster_count)]
        assignments = KMeans(len(clusters), n_init=10, random_state=seed).fit_predict(baseline_embeddings)
        baseline_clusters = [np.flatnonzero(assignments == index).tolist() for index in np.unique(assignments)]
        record[f"{prefix}_groups"] = len(clusters)
        record[f"{prefix}_ours"] = compute_purity(clusters, targets)
        record[f"{prefix}_k_means"] = compute_purity(baseline_clusters, targets)
    return record


def measure_latency(data_dir: str, dataset: str, seed: int) -> Record:
    """Return the latency from submitting a label to receiving the next row, while `vpt label` refits concurrently."""
    corpus = load_benchmark_dataset(data_dir, dataset)
    label_by_text = {
        text: label for split in (corpus.train, corpus.validation, corpus.test) for text, label in split.iterate_pairs()
    }
    class_options = [f"--class={name}" for name in sorted(set(label_by_text.values()))]
    with enter_temporary_directory(keep_cache=True):
        write_texts("in.csv", list(label_by_text)[:LATENCY_TABLE_SIZE])
        with spawn_server("label", "in.csv", "--no-browser", *class_options) as (_, url):
            row_count, durations = measure_label_requests(url, label_by_text)
    p50_ms, p99_ms, max_ms = (1000 * np.quantile(durations, [0.5, 0.99, 1])).tolist()
    return {
        "rows": row_count,
        "p50_ms": p50_ms,
        "p99_ms": p99_ms,
        "most_ms": max_ms,
        "hardware": describe_benchmark_hardware(),
    }


def measure_label_requests(page_url: str, label_by_text: dict[str, str]) -> tuple[int, list[float]]:
    """Wait until the server has encoded its table, then submit labels. Return the row count and request durations."""
    host, _, token = page_url.removeprefix("http://").partition("/?token=")
    with closing(HTTPConnection(host)) as connection:

        def send_request(method: str, path: str, body: str | None = None) -> Record:
            connection.request(method, path, body, {"Authorization": f"Bearer {token}"})
            return json.load(connection.getresponse())

        while True:
            state = send_request("GET", "/api/state")
            if state["encodedCount"] == state["poolSize"] and state["isModelCurrent"]:
                break
            time.sleep(1)
        durations = []
        for _ in range(LATENCY_LABEL_COUNT):
            row = state["nextRow"]
            start_time = time.perf_counter()
            event = {"do": "label", "rows": {row["key"]: label_by_text[row["text"]]}}
            state = send_request("POST", "/api/events", json.dumps(event))
            durations.append(time.perf_counter() - start_time)
            time.sleep(SECONDS_BETWEEN_LABELS)
    return state["textCount"], durations


# Command-line name -> the measurement, its default datasets and its seeds.
BENCHMARKS = {
    "offers": (measure_active_learning, DATASETS, SEEDS),
    "fill": (measure_fill, DATASETS, SEEDS),
    "groups": (measure_clustering, (*DATASETS, "banking77"), SEEDS),
    "latency": (measure_latency, DATASETS[:1], SEEDS[:1]),
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("benchmark", nargs="?", choices=BENCHMARKS, help="default: all")
    parser.add_argument("datasets", nargs="*", metavar="dataset")
    arguments = parser.parse_args()
    for name in [arguments.benchmark] if arguments.benchmark else BENCHMARKS:
        measure, default_datasets, seeds = BENCHMARKS[name]
        for dataset, seed in product(arguments.datasets or default_datasets, seeds):
            key = {"dataset": dataset, "seed": seed}
            measure_once(f"labelling-{name}", key, partial(measure, arguments.data_dir, dataset, seed))


if __name__ == "__main__":
    main()
