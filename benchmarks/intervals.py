"""Measure the coverage of the reported accuracy intervals, simulating the user with a dataset's true labels.

Usage: python -m benchmarks.intervals DATA_DIR [DATASET ...]

Each seed samples a table from a pool of training rows. The true accuracy is measured on the rest of the pool.
"""

from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.arguments import create_parser
from benchmarks.labelling import (
    SETTINGS,
    label_queried_rows,
    load_pool_and_test,
    make_partly_labelled_frame,
    open_labelling_session,
    run_fill,
)
from benchmarks.results import Record, measure_once
from benchmarks.timing import enter_temporary_directory
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.training import fit_model
from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.loading import load_examples
from vpt_pipeline.labelling.fill import fit_table
from vpt_pipeline.labelling.label_state import LabelEvent
from vpt_pipeline.labelling.session import LabellingSession, export_filled_table
from vpt_pipeline.labelling.trainer import DEFAULT_OTHER_LABELS, get_predicted_labels
from vpt_pipeline.tables import TableFile

DATASETS = ("thucnews10", "smp_intent", "waimai", "ewect_usual")
SEEDS = range(10, 15)  # seeds 0 to 9 were used to design the interval
TABLE_SIZE = 600
INITIAL_LABEL_COUNT = 40
REVIEWED_ROW_COUNT = 100
LABEL_COUNT_BEFORE_BULK_ACCEPT = 80
LABEL_COUNT_AFTER_BULK_ACCEPT = 40
REFIT_INTERVAL = 20  # in labels
OUT_OF_SCOPE_LABEL = DEFAULT_OTHER_LABELS["chinese"]
MIN_OUT_OF_SCOPE_FRACTION = 0.13


class IntervalResult(NamedTuple):
    """A reported accuracy estimate and the true accuracy. It is stored as a JSON list, so the order is fixed."""

    lower_bound: float
    upper_bound: float
    estimated_accuracy: float
    true_accuracy: float


def relabel_smallest_classes(pool: Examples) -> Examples:
    """Return `pool` with its smallest classes out of scope, until they make up MIN_OUT_OF_SCOPE_FRACTION of it."""
    class_sizes = Counter(pool.labels)
    relabelled_classes = set()
    relabelled_count = 0
    for name in sorted(class_sizes, key=lambda name: (class_sizes[name], name)):
        if relabelled_count >= MIN_OUT_OF_SCOPE_FRACTION * len(pool):
            break
        relabelled_classes.add(name)
        relabelled_count += class_sizes[name]
    return Examples(pool.texts, [OUT_OF_SCOPE_LABEL if label in relabelled_classes else label for label in pool.labels])


def evaluate_interval(model: Model, test: Examples) -> IntervalResult | None:
    """Return the model's accuracy estimate with its accuracy on `test`, or None if it reports no estimate."""
    estimate = model.report.estimate
    if not estimate:
        return None
    predicted_labels = get_predicted_labels(model.predict_in_batches(test.texts))
    true_accuracy = float(np.mean(predicted_labels == np.array(test.labels, object)))
    values = (*estimate.accuracy_interval, estimate.accuracy, true_accuracy)
    return IntervalResult(*(round(value, 3) for value in values))


def evaluate_fit_interval(path: Path, test: Examples) -> IntervalResult | None:
    """Evaluate `vpt fit` on the table at `path`, with --other if there are at least two in-scope classes.

    With --other the estimate covers in-scope examples only, so only those are scored, with rejection disabled.
    """
    other_label = OUT_OF_SCOPE_LABEL if OUT_OF_SCOPE_LABEL in test.labels else None
    settings = override_settings(SETTINGS, {"task.other": other_label})
    examples = load_examples(TableFile(path), settings.columns, settings.task)
    if len(set(examples.labels) - {OUT_OF_SCOPE_LABEL}) < 2:
        return evaluate_interval(fit_model(SETTINGS, examples, {}), test)
    model = fit_model(settings, examples, {}).with_false_rejection_rate(0)
    in_scope_pairs = ((text, label) for text, label in test.iterate_pairs() if label != OUT_OF_SCOPE_LABEL)
    return evaluate_interval(model, Examples.from_pairs(in_scope_pairs))


def evaluate_session_interval(session: LabellingSession, test: Examples) -> IntervalResult | None:
    model = fit_table(session.table, session.build_training_set(), session.active_learner.trainer)
    return evaluate_interval(model, test)


def simulate_fill(table: Examples, test: Examples) -> Record:
    """Return the intervals of `vpt fill` and `vpt fit`, before and after the user corrects some filled rows."""
    record = {}
    with enter_temporary_directory(keep_cache=True):
        frame, model = run_fill(make_partly_labelled_frame(table, INITIAL_LABEL_COUNT))
        record["fill"] = evaluate_interval(model, test)
        record["fit"] = evaluate_fit_interval(Path("out.csv"), test)

        reviewed_end = INITIAL_LABEL_COUNT + REVIEWED_ROW_COUNT
        frame.loc[frame.index[:reviewed_end], "label"] = table.labels[:reviewed_end]
        _, model = run_fill(frame)
        record["fill_corrected"] = evaluate_interval(model, test)
        record["fit_corrected"] = evaluate_fit_interval(Path("out.csv"), test)
    return record


def simulate_labelling_page(table: Examples, test: Examples, seed: int) -> Record:
    """Return the page's intervals before and after half the rows are accepted in bulk, and that of its export."""
    record = {}
    with open_labelling_session(table, seed) as session:
        label_queried_rows(session, table, LABEL_COUNT_BEFORE_BULK_ACCEPT, REFIT_INTERVAL)
        record["page"] = evaluate_session_interval(session, test)

        session.refit()
        accepted_labels = dict(zip(session.keys[::2], session.pool_predictions.predicted_labels[::2], strict=True))
        session.apply_event(LabelEvent(do="label", rows=accepted_labels, source="bulk"))
        label_queried_rows(session, table, LABEL_COUNT_AFTER_BULK_ACCEPT, REFIT_INTERVAL)
        record["page_bulk"] = evaluate_session_interval(session, test)
        record["fit_exported"] = evaluate_fit_interval(export_filled_table(session), test)
    return record


def measure_intervals(data_dir: str, dataset: str, has_out_of_scope: bool, seed: int) -> Record:
    pool, _ = load_pool_and_test(data_dir, dataset)
    session_seed = seed
    if has_out_of_scope:
        pool = relabel_smallest_classes(pool)
        session_seed += len(SEEDS)
    indices = np.random.default_rng([seed, has_out_of_scope]).permutation(len(pool)).tolist()
    table = pool.take(indices[:TABLE_SIZE])
    test = pool.take(indices[TABLE_SIZE:])
    return simulate_fill(table, test) | simulate_labelling_page(table, test, session_seed)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("datasets", nargs="*", default=DATASETS, metavar="dataset")
    arguments = parser.parse_args()
    for seed, dataset, has_out_of_scope in product(SEEDS, arguments.datasets, (False, True)):
        key = {"dataset": dataset, "has_other": has_out_of_scope, "seed": seed}
        measure_once("intervals", key, partial(measure_intervals, arguments.data_dir, dataset, has_out_of_scope, seed))


if __name__ == "__main__":
    main()
