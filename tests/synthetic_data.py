"""Synthetic labelled texts that any encoder can separate, even one with random weights."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

# No two classes share a character.
CLASS_CHARACTERS = {
    "体育": "主队头球绝杀冠军",
    "财经": "央行降准资金股市",
    "美食": "红烧肉汤锅香辣味",
    "其他": "qwertyzx",
}
CLASS_NAMES = ["体育", "财经", "美食"]
CHARACTERS_PER_LABEL = 14


def make_single_label_rows(names, count, seed=0):
    """Return texts and labels, with `count` examples of each class in `names`, interleaved."""
    texts, label_lists = _make_rows([[name] for name in names], count, seed)
    return texts, [label for (label,) in label_lists]


def make_multilabel_rows(count, seed=0):
    """Return texts and label lists, with `count` examples of each class and of each pair of classes."""
    return _make_rows([*combinations(CLASS_NAMES, 1), *combinations(CLASS_NAMES, 2)], count, seed)


def write_labelled_csv(path, texts, labels):
    Path(path).parent.mkdir(exist_ok=True)
    pd.DataFrame({"text": texts, "label": labels}).to_csv(path, index=False)


def _make_rows(label_sets, count, seed):
    generator = np.random.default_rng(seed)

    def sample_characters(label):
        return "".join(generator.choice(list(CLASS_CHARACTERS[label]), CHARACTERS_PER_LABEL))

    label_lists = [list(label_set) for label_set in label_sets] * count
    texts = ["".join(map(sample_characters, labels)) for labels in label_lists]
    return texts, label_lists
