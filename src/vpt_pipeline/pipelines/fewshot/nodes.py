"""Nodes for one trial: sample k examples per class, train a method on them, and evaluate it on the test set."""

import logging
import time
from dataclasses import replace
from typing import Any

import pandas as pd
from PIL.Image import Image

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.model_selection import select_featurizer
from vpt_pipeline.classifier.training import fit_with_validation
from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.class_names import get_class_prompts, has_semantic_name
from vpt_pipeline.data.examples import Classes, Examples
from vpt_pipeline.data.labels import encode_targets
from vpt_pipeline.data.splits import sample_shots, sample_stratified, sample_unlabelled_texts, split_corpus
from vpt_pipeline.datasets.artifacts import VisualPromptsLoader
from vpt_pipeline.datasets.conversion import (
    build_corpus,
    build_corpus_frame,
    build_examples_frame,
    build_splits_frame,
    decode_png,
    get_examples,
)
from vpt_pipeline.encoders.features import Features
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.evaluation.figures import plot_confusion_matrix, plot_training_curve
from vpt_pipeline.evaluation.metrics import describe_accuracy, describe_task_scores
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.base import LabelledFeatures, TrainingData
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.pipelines.shared_nodes import uses_visual_prompts

logger = logging.getLogger(__name__)

ShotEmbeddings = dict[str, Features]  # by the `split` column of the shots; a split with no rows is absent


def create_splits(corpus: pd.DataFrame, classes: Classes) -> pd.DataFrame:
    return build_corpus_frame(split_corpus(build_corpus(corpus, classes)))


def sample_test_set(splits: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """Return the test split, subsampled to `settings.test_rows`."""
    return build_examples_frame(sample_stratified(get_examples(splits, "test"), settings.test_rows))


def sample_training_texts(splits: pd.DataFrame, classes: Classes, settings: Settings) -> pd.DataFrame:
    """Sample k training and k validation examples per class, and as many unlabelled texts as the method uses."""
    corpus = build_corpus(splits, classes)
    k, seed, task = settings.k, settings.seed, settings.task
    train = sample_shots(corpus.train, classes, k, seed, "training", task.multi_label)
    validation = sample_shots(corpus.validation, classes, k, seed, "validation", task.multi_label)
    out_of_scope = sample_shots(corpus.train, {task.other: ""}, k, seed, "training") if task.other else Examples()
    max_characters = get_method(settings.method).get_requirements(settings).max_unlabelled_characters
    unlabelled = sample_unlabelled_texts(corpus.train.texts + corpus.unlabelled, train, max_characters)
    return build_splits_frame(train=train, validation=validation, unlabelled=unlabelled, out_of_scope=out_of_scope)


def tune_featurizer(shots: pd.DataFrame, classes: Classes, featurizer: Featurizer) -> Featurizer:
    """Return the featurizer that the method's search selects. The search uses the training labels only."""
    train = get_examples(shots, "train")
    additional_texts = shots["text"][shots["split"] != "train"].tolist()
    best_featurizer, trials = select_featurizer(featurizer, classes, train, additional_texts, time.monotonic())
    for trial in trials:
        logger.info("%s", trial.describe())
    return best_featurizer


def embed_shots(shots: pd.DataFrame, featurizer: Featurizer) -> ShotEmbeddings:
    return {split: featurizer(get_examples(shots, split).texts) for split in shots["split"].unique()}


def train_model(
    shots: pd.DataFrame,
    embeddings: ShotEmbeddings,
    classes: Classes,
    prompts: VisualPromptsLoader | None,
    featurizer: Featurizer,
) -> Model:
    """Fit the method with `featurizer.settings`, which include the values that `tune_featurizer` selected.

    If `prompts` is None, a method that uses visual prompts computes them.
    """
    settings = featurizer.settings
    train, validation = get_examples(shots, "train"), get_examples(shots, "validation")
    data = replace(
        _build_zero_shot_data(embeddings, classes, prompts, featurizer),
        train=LabelledFeatures(embeddings.get("train", {}), encode_targets(train.labels, classes, settings.task)),
        validation=LabelledFeatures(
            embeddings.get("validation", {}), encode_targets(validation.labels, classes, settings.task)
        ),
    )
    return fit_with_validation(featurizer, data, settings, train, validation)


def embed_test_set(test_set: pd.DataFrame, featurizer: Featurizer) -> Features:
    return featurizer(test_set["text"].tolist())


def score_zero_shot(
    embeddings: ShotEmbeddings,
    classes: Classes,
    prompts: VisualPromptsLoader,
    featurizer: Featurizer,
    test_set: pd.DataFrame,
    test_features: Features,
) -> dict[str, float]:
    """Return the test accuracy of each zero-shot variant of the method, by metric name.

    The result is empty for a multi-label task, and if every class name is an opaque code.
    """
    settings = featurizer.settings
    if settings.task.multi_label or not any(has_semantic_name(classes)):
        return {}
    data = _build_zero_shot_data(embeddings, classes, prompts, featurizer)
    examples = get_examples(test_set)
    accuracies = {}
    for suffix, overrides in get_method(settings.method).zero_shot_variants.items():
        zero_shot_settings = override_settings(settings, {"k": 0} | overrides)
        model = fit_with_validation(featurizer, data, zero_shot_settings, Examples(), Examples())
        predictions = model.predict(examples.texts, test_features)
        accuracies[f"zero_shot_accuracy{suffix}"] = predictions.evaluate_against(examples.labels).accuracy
    return accuracies


def score_test_set(
    model: Model,
    test_set: pd.DataFrame,
    test_features: Features,
    zero_shot_accuracies: dict[str, float],
    settings: Settings,
) -> tuple[dict[str, Any], pd.DataFrame, pd.DataFrame, Image]:
    """Return the metrics, the per-class scores, the predictions and the confusion matrix."""
    examples = get_examples(test_set)
    # The rate does not affect training, so a resumed run's model may have stored another one.
    model = model.with_false_rejection_rate(settings.task.false_rejection_rate)
    predictions = model.predict(examples.texts, test_features)
    result = predictions.evaluate_against(examples.labels)
    summary = result.summarize()
    logger.info("Test accuracy %s; macro-F1 %.1f%%", describe_accuracy(summary), 100 * summary["macro_f1"])
    for line in describe_task_scores(summary):
        logger.info("%s", line)
    for name, accuracy in zero_shot_accuracies.items():
        logger.info("%s: %.1f%%", name, 100 * accuracy)

    estimate = model.report.estimate
    metrics = {
        **{f"test_{name}": value for name, value in summary.items()},
        **zero_shot_accuracies,
        "test_rows_cut": model.featurizer.count_truncated_texts(examples.texts),
        "val_accuracy": model.report.val_accuracy,
        "val_majority_accuracy": estimate.majority_accuracy if estimate else None,
    }
    prediction_table = test_set.join(pd.DataFrame(predictions.to_rows(), columns=predictions.column_names))
    class_scores = pd.DataFrame(result.compute_class_scores())
    return metrics, class_scores, prediction_table, decode_png(plot_confusion_matrix(result))


def plot_training(model: Model) -> Image:
    return decode_png(plot_training_curve(model.report.history))


def _build_zero_shot_data(
    embeddings: ShotEmbeddings, classes: Classes, prompts: VisualPromptsLoader | None, featurizer: Featurizer
) -> TrainingData:
    """Return the training data without its labelled examples."""
    visual_prompts = None
    if prompts and uses_visual_prompts(featurizer.settings):
        backbone = create_backbone(featurizer.settings, featurizer.resolve_checkpoint)
        visual_prompts = prompts.load(get_class_prompts(classes), backbone)
    return TrainingData(
        classes,
        unlabelled=embeddings.get("unlabelled", {}),
        visual_prompts=visual_prompts,
        out_of_scope=embeddings.get("out_of_scope", {}),
    )
