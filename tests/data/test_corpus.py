from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from vpt_pipeline import VptError
from vpt_pipeline.config.resolution import load_default_config, resolve_settings
from vpt_pipeline.data.corpus import load_corpus, locate_dataset
from vpt_pipeline.data.normalization import get_duplicate_key
from vpt_pipeline.data.splits import split_corpus


@pytest.fixture
def load_splits(tmp_path, monkeypatch):
    """Return a function that writes its keyword arguments as tables in ./demo, then loads and splits `dataset`."""
    monkeypatch.chdir(tmp_path)

    def load(dataset="./demo", k=16, **tables):
        Path("demo").mkdir(exist_ok=True)
        for name, table in tables.items():
            table.to_csv(f"demo/{name}.csv", index=False)
        settings = resolve_settings({"dataset": dataset, "k": k})
        return split_corpus(load_corpus(*locate_dataset(settings, load_default_config("datasets")), settings))

    return load


def change_punctuation(table):
    return table.assign(text=table.text.str.replace("，", ",") + "!")


def test_test_texts_are_removed_from_other_splits_regardless_of_punctuation(load_splits, demo_table, caplog):
    splits = load_splits(train=demo_table[:120], test=change_punctuation(demo_table[100:]))
    assert sorted(splits.train.texts + splits.validation.texts) == sorted(demo_table.text[:100])
    assert len(splits.test) == 80
    assert (Path("demo/train.csv"), 20) in [record.args for record in caplog.records]


def test_training_table_contained_in_the_test_table_is_rejected(load_splits, demo_table):
    with pytest.raises(VptError, match=r"train\.csv is also in .*test\.csv"):
        load_splits(train=demo_table, test=change_punctuation(demo_table))


def test_single_table_is_deduplicated_before_splitting(load_splits, demo_table):
    splits = load_splits("demo/all.csv", all=pd.concat([demo_table, change_punctuation(demo_table)]))
    assert set(map(get_duplicate_key, splits.train.texts)).isdisjoint(map(get_duplicate_key, splits.test.texts))


@pytest.mark.parametrize(("k", "train_per_class", "validation_per_class"), [(16, 16, 0), (14, 14, 2), (4, 12, 4)])
def test_validation_split_leaves_k_training_examples_per_class(
    load_splits, demo_table, k, train_per_class, validation_per_class
):
    train = demo_table.groupby("label").head(16)
    splits = load_splits(k=k, train=train, test=demo_table.drop(train.index))
    assert set(Counter(splits.train.labels).values()) == {train_per_class}
    assert len(splits.validation) == 6 * validation_per_class


def test_test_table_with_mostly_unknown_labels_is_rejected(load_splits, demo_table):
    with pytest.raises(VptError, match=r"test\.csv .*: -1\."):
        load_splits(train=demo_table[:120], test=demo_table[120:].assign(label=-1))


def test_test_table_with_one_unknown_class_logs_a_warning(load_splits, demo_table, caplog):
    load_splits(train=demo_table[:120], test=demo_table[120:].replace({"label": {"体育": "运动"}}))
    assert any("test.csv" in message and "运动" in message for message in caplog.messages)


def test_test_table_uses_the_columns_of_the_training_table(load_splits, demo_table):
    table = demo_table.rename(columns={"text": "review", "label": "y"})
    splits = load_splits(train=table[:120], test=table[120:].assign(category=["a", "b"] * 30))
    assert splits.test.labels == demo_table.label[120:].tolist()


def test_directory_shadowed_by_a_dataset_name_logs_a_warning(load_splits, demo_table, caplog):
    load_splits("demo", train=demo_table[:120], test=demo_table[120:])
    assert "./demo" in caplog.text
