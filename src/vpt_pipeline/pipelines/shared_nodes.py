"""The nodes that the `visual_prompts` and `fewshot` pipelines share. Kedro runs them once if both are combined."""

from contextlib import nullcontext
from pathlib import Path

import pandas as pd
from kedro.pipeline import Node

from vpt_pipeline.classifier.training import create_featurizer
from vpt_pipeline.config.settings import DatasetSpec, Settings
from vpt_pipeline.data.corpus import load_corpus
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.datasets.conversion import build_corpus_frame, get_examples
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.methods import get_method
from vpt_pipeline.pipelines.path_keys import record_downloads


def read_corpus(raw_files: tuple[Path, DatasetSpec], settings: Settings) -> tuple[pd.DataFrame, Classes]:
    path, spec = raw_files
    with record_downloads(path) if spec.source.url else nullcontext():
        corpus = load_corpus(path, spec, settings)
    return build_corpus_frame(corpus), corpus.classes


def create_corpus_featurizer(corpus: pd.DataFrame, classes: Classes, settings: Settings) -> Featurizer:
    """Return the featurizer of `settings.method`. Raise `VptError` if the method does not support `corpus`."""
    return create_featurizer(settings, classes, get_examples(corpus, "train").texts)


def uses_visual_prompts(settings: Settings) -> bool:
    return get_method(settings.method).get_requirements(settings).uses_visual_prompts


READ_CORPUS_NODE = Node(
    read_corpus, ["raw_files", "settings"], ["corpus", "class_names"], name="read_corpus", namespace="prepare"
)
FEATURIZER_NODE = Node(
    create_corpus_featurizer,
    ["corpus", "class_names", "settings"],
    "initial_featurizer",
    name="create_featurizer",
    namespace="training",
)
