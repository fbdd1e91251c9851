"""Dataset splits, which are independent of the seed, and sampling of shots and unlabelled texts."""

import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Container, Iterable

import numpy as np

from vpt_pipeline.data.examples import Classes, Corpus, Examples
from vpt_pipeline.data.labels import LABEL_SEPARATOR
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.storage.hashing import derive_seed, hash_values

logger = logging.getLogger(__name__)

SPLIT_SEED = 2022
MAX_UNLABELLED_TEXTS = 20_000


def split_corpus(corpus: Corpus) -> Corpus:
    """Return `corpus` with disjoint splits. Published splits are kept, and the others are stratified from `train`."""
    pool = _deduplicate_texts(corpus.train, set(corpus.test.texts))
    train_indices, validation_indices, test_indices = [], [], []
    for indices in _shuffle_within_classes(pool, "split", SPLIT_SEED).values():
        test_count, held_out_count = _count_held_out(len(indices), corpus)
        test_indices += indices[:test_count]
        validation_indices += indices[test_count:held_out_count]
        train_indices += indices[held_out_count:]

    train = pool.take(sorted(train_indices))
    test = corpus.test or pool.take(sorted(test_indices))
    if not test:
        raise VptError(
            "The test split is empty, because every class has only one example. "
            "Add examples, or use `vpt fit`, which needs no test set."
        )
    used_texts = {*train.texts, *test.texts}
    validation = _deduplicate_texts(corpus.validation or pool.take(sorted(validation_indices)), used_texts)
    used_texts.update(validation.texts)
    unlabelled = [text for text in dict.fromkeys(corpus.unlabelled) if text not in used_texts]
    return Corpus(corpus.classes, train, validation, test, unlabelled, split_ratios=(1, 0, 0))


def sample_shots(
    examples: Examples, classes: Classes, k: int, seed: int, split_name: str, multi_label: bool = False
) -> Examples:
    """Sample `k` examples per class, or all of a smaller class. For a fixed `seed`, a larger `k` gives a superset.

    `split_name` is part of the seed. With `multi_label`, an example sampled for several classes is returned once.
    """
    indices_by_class = _shuffle_within_classes(examples, split_name, seed, multi_label)
    counts = {name: len(indices_by_class[name]) for name in classes}
    if small_classes := [f"{name} ({count})" for name, count in counts.items() if count < k]:
        logger.warning(
            "These classes have fewer than k=%d %s examples, so all are used: %s.",
            k,
            split_name,
            format_list(small_classes),
        )
    return examples.take(dict.fromkeys(index for name in classes for index in indices_by_class[name][:k]))


def sample_unlabelled_texts(texts: Iterable[str], shots: Examples, max_characters: int) -> list[str]:
    """Sample texts that are not among the `shots`, up to a total length of `max_characters`.

    The sample takes no seed, so runs with different seeds share its cached features.
    """
    if not max_characters:
        return []
    excluded_texts = {"", *shots.texts}
    sample = sample_by_hash((text for text in texts if text not in excluded_texts), MAX_UNLABELLED_TEXTS)
    cumulative_lengths = np.cumsum([len(text) for text in sample])
    return sample[: np.searchsorted(cumulative_lengths, max_characters, side="right")]


def sample_stratified(examples: Examples, size: int | None) -> Examples:
    """Return a fixed random sample of `size` examples, or all if it is None, with the same class proportions.

    Class sizes are rounded by the largest remainder method.
    """
    if size and size > len(examples):
        logger.warning("test_rows is %d, but the test set has only %d rows. All are scored.", size, len(examples))
    if size is None or size >= len(examples):
        return examples
    indices_by_class = _shuffle_within_classes(examples, "sample", SPLIT_SEED)
    quotas = {name: len(indices) * size / len(examples) for name, indices in indices_by_class.items()}
    counts = Counter({name: int(quota) for name, quota in quotas.items()})
    by_remainder = sorted(quotas, key=lambda name: (-(quotas[name] % 1), hash_values(name)))  # the hash breaks ties
    counts.update(by_remainder[: size - counts.total()])
    return examples.take(
        sorted(index for name, indices in indices_by_class.items() for index in indices[: counts[name]])
    )


def sample_by_hash(texts: Iterable[str], max_count: int) -> list[str]:
    """Return the `max_count` distinct texts with the smallest hashes (bottom-k sampling).

    The sample is independent of the input order, and takes O(`max_count`) memory.
    """
    candidates: set[str] = set()
    for text in texts:
        candidates.add(text)
        if len(candidates) > 2 * max_count:
            candidates = set(heapq.nsmallest(max_count, candidates, key=derive_seed))
    return heapq.nsmallest(max_count, candidates, key=derive_seed)


def group_indices_by_class(labels: Iterable[str], multi_label: bool = False) -> defaultdict[str, list[int]]:
    """Map each class to the indices of the `labels` that contain it."""
    indices_by_class = defaultdict(list)
    for index, label in enumerate(labels):
        for name in label.split(LABEL_SEPARATOR) if multi_label else (label,):
            indices_by_class[name].append(index)
    return indices_by_class


def _count_held_out(class_size: int, corpus: Corpus) -> tuple[int, int]:
    """Return a class's number of test examples, and its number of test and validation examples together.

    In a small class, the first example is for training, the second for testing and the third for validation.
    """
    _, validation_fraction, test_fraction = (ratio / sum(corpus.split_ratios) for ratio in corpus.split_ratios)
    test_count = round(class_size * test_fraction)
    if test_fraction and class_size > 1:
        test_count = max(test_count, 1)
    validation_count = round(class_size * validation_fraction)
    if validation_fraction and class_size - test_count > 1:
        validation_count = max(validation_count, 1)
    max_validation_count = max(class_size - test_count - corpus.min_train_per_class, 0)
    return test_count, test_count + min(validation_count, max_validation_count)


def _deduplicate_texts(examples: Examples, excluded_texts: Container[str]) -> Examples:
    """Return the first example of each text that is not in `excluded_texts`."""
    labels_by_text: dict[str, str] = {}
    for text, label in examples.iterate_pairs():
        if text not in excluded_texts:
            labels_by_text.setdefault(text, label)
    return Examples.from_pairs(labels_by_text.items())


def _shuffle_within_classes(
    examples: Examples, purpose: str, seed: int, multi_label: bool = False
) -> defaultdict[str, list[int]]:
    """Map each class to its example indices, in a random order derived from `purpose`, `seed` and the class name."""
    indices_by_class = group_indices_by_class(examples.labels, multi_label)
    for name, indices in indices_by_class.items():
        np.random.default_rng(derive_seed(purpose, seed, name)).shuffle(indices)
    return indices_by_class
