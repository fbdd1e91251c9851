"""Statistics of a study's datasets, for Table 1, the cost estimate and the cell keys."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.corpus import load_corpus, locate_dataset
from vpt_pipeline.data.labels import flatten_labels
from vpt_pipeline.data.splits import split_corpus
from vpt_pipeline.errors import VptError
from vpt_pipeline.storage.hashing import hash_values
from vpt_pipeline.study.design import Study

# The settings that determine which examples are loaded.
CORPUS_SETTINGS = {"dataset", "data_dir", "split", "sheet", "encoding", "columns", "task"}


@dataclass(frozen=True)
class DatasetStatistics:
    class_count: int
    train_count: int
    validation_count: int
    test_count: int
    min_class_size: int  # in training examples
    max_class_size: int
    mean_text_length: float  # in characters, over the test set
    content_digest: str  # a hash of the classes and of every split


type StatisticsOrError = DatasetStatistics | str


def compute_dataset_statistics(study: Study, settings: Settings) -> StatisticsOrError:
    """Return the statistics of `settings.dataset`, or the error message if it cannot be loaded.

    The error is not raised, so that the study continues on its other datasets.
    """
    try:
        corpus = load_corpus(*locate_dataset(settings, study.datasets), settings)
        splits = split_corpus(corpus)
    except (VptError, OSError) as error:
        return str(error)
    # Stored cell keys depend on this structure.
    contents = [
        {"texts": split.texts, "labels": split.labels} for split in (splits.train, splits.validation, splits.test)
    ]
    label_counts = Counter(flatten_labels(splits.train.labels, settings.task))
    class_sizes = [label_counts[name] for name in corpus.classes]
    return DatasetStatistics(
        class_count=len(corpus.classes),
        train_count=len(splits.train),
        validation_count=len(splits.validation),
        test_count=len(splits.test),
        min_class_size=min(class_sizes),
        max_class_size=max(class_sizes),
        mean_text_length=float(np.mean([len(text) for text in splits.test.texts])),
        content_digest=hash_values(list(corpus.classes.items()), contents, splits.unlabelled),
    )
