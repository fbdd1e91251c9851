"""Settings, dataset loading, fitting and scoring that the benchmark scripts share."""

from collections.abc import Container, Iterable
from functools import cache
from pathlib import Path

from benchmarks.results import Record
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.training import create_featurizer, fit_model
from vpt_pipeline.config.resolution import load_default_config, resolve_settings
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.corpus import load_corpus, locate_dataset
from vpt_pipeline.data.examples import Classes, Corpus, Examples
from vpt_pipeline.data.labels import LABEL_SEPARATOR
from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.data.splits import sample_shots, split_corpus
from vpt_pipeline.datasets.conversion import build_corpus_frame
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.base import LabelledFeatures, TrainingData
from vpt_pipeline.methods.head import Head
from vpt_pipeline.methods.vpt.visual_prompts import VisualPrompts
from vpt_pipeline.pipelines.fewshot import nodes
from vpt_pipeline.tables import write_table

SEEDS = range(5)
SMALL_ENCODER = load_default_config("presets")["fast"]["multiview"]["sentence_encoder"]


def make_benchmark_settings(data_dir: str, *overrides: Record) -> Settings:
    """Return the default settings with `overrides`, and without the float32 recheck of low-margin predictions.

    The recheck changes about 1% of the labels, in both directions.
    """
    return resolve_settings({"data_dir": data_dir, "compute.recheck": 0}, *overrides)


@cache
def load_benchmark_dataset(data_dir: str, dataset: str, split: int = 0, classes_path: str | None = None) -> Corpus:
    """Return a dataset with the training, validation and test splits that the fewshot pipeline uses."""
    settings = make_benchmark_settings(data_dir, {"dataset": dataset, "split": split, "columns.classes": classes_path})
    return split_corpus(load_corpus(*locate_dataset(settings, load_default_config("datasets")), settings))


def read_csv_dataset(directory: Path) -> Corpus:
    """Return the unmodified rows of `train.csv` and `test.csv`, with the training set's classes in sorted order."""
    train = read_labelled_table(directory / "train.csv").drop_provenance()
    test = read_labelled_table(directory / "test.csv").drop_provenance()
    class_names = {name for label in train.labels for name in label.split(LABEL_SEPARATOR)}
    return Corpus(dict.fromkeys(sorted(class_names), ""), train, test=test)


def sample_training_shots(corpus: Corpus, shot_count: int, seed: int = 0) -> Examples:
    """Return `shot_count` training examples per class, the same ones that the fewshot pipeline samples."""
    return sample_shots(corpus.train, corpus.classes, shot_count, seed, "training")


def exclude_texts(examples: Examples, texts: Container[str]) -> Examples:
    return Examples.from_pairs((text, label) for text, label in examples.iterate_pairs() if text not in texts)


def write_texts(path: str, texts: Iterable[str]) -> None:
    """Write a table whose only column is `text`."""
    write_table(Path(path), ["text"], ([text] for text in texts))


def write_examples(path: str, examples: Examples) -> None:
    """Write a table with the columns `text` and `label`."""
    write_table(Path(path), ["text", "label"], examples.iterate_pairs())


def fit_default_model(examples: Examples, *overrides: Record, classes: Classes | None = None) -> Model:
    """Fit and calibrate the default classifier on `examples`, as `vpt fit` does."""
    settings = make_benchmark_settings(".", {"method": "multiview"}, *overrides)
    return fit_model(settings, examples.drop_provenance(), classes or {})


def fit_head(
    settings: Settings,
    classes: Classes,
    train: Examples,
    validation: Examples | None = None,
    visual_prompts: VisualPrompts | None = None,
) -> Head:
    """Fit the head of `settings.method`, without calibration or out-of-scope detection."""
    method = get_method(settings.method)
    featurizer = method.featurizer_class(settings)

    def featurize(examples: Examples) -> LabelledFeatures:
        return LabelledFeatures(featurizer(examples.texts), examples.encode_labels(classes))

    validation_features = featurize(validation) if validation else LabelledFeatures()
    training_data = TrainingData(classes, featurize(train), validation_features, visual_prompts=visual_prompts)
    return method.fit(featurizer, training_data, settings).head


def compute_metrics(model: Model, examples: Examples, *names: str) -> Record:
    """Return the metrics `names` of `model` on `examples`, omitting any that the task does not define."""
    summary = model.predict_in_batches(examples.texts).evaluate_against(examples.labels).summarize()
    return {name: summary[name] for name in names if name in summary}


def run_protocol_trial(data_dir: str, *overrides: Record) -> Record:
    """Run the fewshot pipeline's nodes directly, without starting Kedro or MLflow, and return the test scores."""
    settings = make_benchmark_settings(data_dir, *overrides)
    corpus = load_benchmark_dataset(data_dir, settings.dataset, settings.split, settings.columns.classes)
    featurizer = create_featurizer(settings, corpus.classes, corpus.train.texts)
    shots = nodes.sample_training_texts(build_corpus_frame(corpus), corpus.classes, settings)
    if settings.method in ("multiview", "tfidf"):
        # These methods use validation shots only for calibration, which does not change the predicted labels.
        shots = shots[shots["split"] != "validation"]
    featurizer = nodes.tune_featurizer(shots, corpus.classes, featurizer)
    model = nodes.train_model(shots, nodes.embed_shots(shots, featurizer), corpus.classes, None, featurizer)

    metrics = compute_metrics(model, corpus.test, "rows", "accuracy", "macro_f1")
    unlabelled_count = int((shots["split"] == "unlabelled").sum())
    return metrics | {"unlabelled": unlabelled_count, "steps": max(len(model.report.history) - 1, 0)}
