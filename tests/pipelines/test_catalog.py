"""The catalog without a run: round trips, interrupted writes, and what each path depends on."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from kedro.io import DataCatalog, MemoryDataset
from scipy import sparse

from vpt_pipeline.config.paths import RESOURCE_ROOT
from vpt_pipeline.config.resolution import merge_configs
from vpt_pipeline.data.examples import Corpus, Examples
from vpt_pipeline.datasets.conversion import build_corpus, build_corpus_frame
from vpt_pipeline.pipeline_registry import register_pipelines
from vpt_pipeline.pipelines.config_loader import SettingsLoader
from vpt_pipeline.pipelines.path_keys import record_downloads
from vpt_pipeline.settings import CONFIG_LOADER_ARGS

AMBIGUOUS_TEXTS = ["007", "1.10", "1e5", "NA", "null", "true", "=1+1", "'=1+1", "@a", "-5", ' a,"b"\r\n中 ', "合计", ""]
KILLED_WRITE_SCRIPT = """
import os, signal, sys
from vpt_pipeline.datasets.base import AtomicWrapper

class KillOnIteration(list):
    def __iter__(self):
        os.kill(os.getpid(), signal.SIGKILL)

AtomicWrapper(sys.argv[1], {"type": "json.JSONDataset"}).save(["x" * 100_000, KillOnIteration([0])])
"""


def create_loader(runtime_params):
    parameters = merge_configs({"method": "tfidf"}, runtime_params)
    return SettingsLoader(str(RESOURCE_ROOT / "conf"), runtime_params=parameters, **CONFIG_LOADER_ARGS)


def get_keys(**runtime_params):
    return create_loader(runtime_params)["globals"]["keys"]


def find_changed_keys(before, after):
    return {name for name in before if before[name] != after[name]}


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def catalog_config():
    return create_loader({})["catalog"]


@pytest.fixture
def catalog(catalog_config):
    return DataCatalog.from_config(catalog_config)


def test_every_dataset_of_every_pipeline_is_in_the_catalog(catalog):
    names = set().union(*(pipeline.datasets() for pipeline in register_pipelines().values()))
    assert not [name for name in names if catalog.get(name) is None]


def test_in_memory_parameter_leaves_only_the_results_on_disk():
    catalog = DataCatalog.from_config(create_loader({"in_memory": True})["catalog"])
    names = register_pipelines()["__default__"].all_outputs()
    assert {name for name in names if not isinstance(catalog.get(name), MemoryDataset)} == {
        *("visual_prompts", "contact_sheet", "convergence_plot", "model", "test_predictions"),
        *("metrics", "class_scores", "training_curve", "confusion_matrix"),
    }


def test_suggested_inversion_command_keeps_the_in_memory_parameter():
    assert create_loader({"in_memory": True})["globals"]["inversion_command"].endswith("in_memory=true")
    assert "in_memory" not in create_loader({})["globals"]["inversion_command"]


def test_only_intermediate_files_are_private(catalog):
    Path("ordinary").touch()
    catalog.save("corpus", pd.DataFrame({"text": ["a"]}))
    catalog.save("test_embeddings", {"tower": np.zeros((1, 2))})
    catalog.save("metrics", {"test_accuracy": 0.5})
    modes = [catalog.get(name).saved_path.stat().st_mode & 0o777 for name in ("corpus", "test_embeddings", "metrics")]
    assert modes == [0o600, 0o600, Path("ordinary").stat().st_mode & 0o777]


def test_corpus_and_class_names_survive_a_round_trip(catalog):
    examples = Examples(AMBIGUOUS_TEXTS, AMBIGUOUS_TEXTS[::-1])
    corpus = Corpus(dict.fromkeys(AMBIGUOUS_TEXTS, "说明"), examples, Examples(), examples, ["NaN"], (3, 1, 0), 5)
    catalog.save("corpus", build_corpus_frame(corpus))
    catalog.save("class_names", corpus.classes)
    loaded_corpus = build_corpus(catalog.load("corpus"), catalog.load("class_names"))
    assert loaded_corpus == corpus
    assert list(loaded_corpus.classes) == AMBIGUOUS_TEXTS


def test_predictions_survive_a_round_trip_and_the_file_has_no_formula(catalog):
    frame = pd.DataFrame({"text": AMBIGUOUS_TEXTS, "label": AMBIGUOUS_TEXTS[::-1], "confidence": 0.25, "unsure": True})
    frame.loc[0, "confidence"] = np.nan
    catalog.save("test_predictions", frame)
    pd.testing.assert_frame_equal(catalog.load("test_predictions"), frame)
    stored_texts = pd.read_csv(catalog.get("test_predictions").saved_path, dtype=str, na_filter=False).text
    assert stored_texts[6:9].tolist() == ["'=1+1", "''=1+1", "'@a"]


def test_embeddings_keep_their_order_and_sparse_matrices(catalog):
    counts = sparse.csr_array(([1.0, 2.0], ([0, 1], [3, 2**61])), (2, 2**62))
    dense = np.arange(6, dtype=np.float32).reshape(3, 2).T
    catalog.save("shot_embeddings", {"train": {"tower": dense, "counts": counts, "mask": dense}, "validation": {}})
    features = catalog.load("shot_embeddings")["train"]
    assert list(features) == ["tower", "counts", "mask"]
    assert np.array_equal(features["tower"], dense)
    assert features["counts"].shape == counts.shape
    assert (features["counts"].indices.tolist(), features["counts"].data.tolist()) == ([3, 2**61], [1, 2])


def test_equal_frame_is_not_rewritten_but_a_different_or_damaged_one_is(catalog):
    def save_frame(text):
        catalog.save("splits", pd.DataFrame({"text": [text]}))
        return catalog.get("splits").saved_path

    inode = save_frame("a").stat().st_ino
    assert save_frame("a").stat().st_ino == inode
    path = save_frame("b")
    assert catalog.load("splits").text.tolist() == ["b"]
    path.write_bytes(b"damaged")
    save_frame("b")
    assert catalog.load("splits").text.tolist() == ["b"]


@pytest.mark.slow
def test_kill_during_a_write_leaves_the_previous_file(catalog):
    catalog.save("metrics", {"test_accuracy": 0.5})
    path = catalog.get("metrics").saved_path
    assert subprocess.run([sys.executable, "-c", KILLED_WRITE_SCRIPT, path]).returncode == -signal.SIGKILL
    assert list(path.parent.glob(".partial-*/metrics.json"))  # the write had started
    assert catalog.load("metrics") == {"test_accuracy": 0.5}


TRIAL_KEYS = {"trial", "test_embeddings", "report"}
DATA_KEYS = TRIAL_KEYS | {"corpus", "test_set", "inversion"}


@pytest.mark.parametrize(
    ("overrides", "expected_keys"),
    [
        ({"seed": 1}, {"trial", "report"}),
        ({"tfidf.longest_ngram": 1}, TRIAL_KEYS),
        ({"test_rows": 12}, {"test_set", "test_embeddings", "report"}),
        ({"task.lost_share": 0.2}, {"report"}),
        ({"split": 1}, DATA_KEYS),
        ({"task.other": "体育"}, DATA_KEYS | {"prompts"}),
        ({"tuning.steps": 1}, set()),
    ],
)
def test_setting_changes_only_the_paths_that_depend_on_it(overrides, expected_keys):
    assert find_changed_keys(get_keys(), get_keys(**overrides)) == expected_keys


def test_seeds_share_no_test_embeddings_if_a_search_selects_the_featurizer():
    settings = {"method": "multiview", "multiview.search_seconds": 10}
    assert "test_embeddings" in find_changed_keys(get_keys(**settings), get_keys(seed=1, **settings))


@pytest.mark.parametrize("edited_name", ["dataset/train.csv", "dataset/test.csv", "classes.csv"])
def test_edit_that_keeps_the_size_and_modification_time_changes_the_paths(edited_name):
    Path("dataset").mkdir()
    for name in ("dataset/train.csv", "dataset/test.csv", "classes.csv"):
        Path(name).write_text("a")
    settings = {"dataset": "dataset", "columns.classes": "classes.csv"}
    keys, status = get_keys(**settings), Path(edited_name).stat()
    Path(edited_name).write_text("b")
    os.utime(edited_name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert find_changed_keys(keys, get_keys(**settings)) == DATA_KEYS


def test_replaced_local_model_changes_the_paths(tiny_checkpoints):
    settings = {"method": "vpt", "backbone": shutil.copytree(tiny_checkpoints["siglip"], "backbone")}
    keys = get_keys(**settings)
    shutil.copytree(tiny_checkpoints["other_siglip"], "backbone", dirs_exist_ok=True)
    assert find_changed_keys(keys, get_keys(**settings)) == TRIAL_KEYS | {"inversion"}


def test_benchmark_paths_change_with_its_files_but_not_with_their_download():
    directory = Path("data/01_raw/thucnews10")
    keys = get_keys(dataset="thucnews10")
    with record_downloads(directory):
        directory.mkdir(parents=True)
        (directory / "train.txt").write_text("a")
    assert get_keys(dataset="thucnews10") == keys
    (directory / "train.txt").write_text("edited")
    assert find_changed_keys(keys, get_keys(dataset="thucnews10")) == DATA_KEYS


@pytest.mark.parametrize(
    ("overrides", "prompts_key", "trial_key"),
    [
        ({}, "siglip2-base-patch16-224-41a8e42c", "tfidf/k8-seed0-809289c7"),
        ({"method": "vpt", "backbone": "siglip2"}, "siglip2-base-patch16-224-41a8e42c", "vpt/k8-seed0-f9db516c"),
        ({"method": "vpt", "backbone": "stitched_bert"}, "bert-base-chinese-fb96c091", "vpt/k8-seed0-3aa421d8"),
        (
            {"method": "vpt", "backbone": "hfl/chinese-roberta-wwm-ext", "image_encoder": "siglip2"},
            "chinese-roberta-wwm-ext-dfa19e69",
            "vpt/k8-seed0-f659678a",
        ),
    ],
)
def test_prompts_and_models_are_found_at_the_paths_of_format_2(overrides, prompts_key, trial_key):
    """The expected keys are those that the released code computes."""
    model_path = f"data/06_models/demo/{trial_key}/model"
    Path(model_path).mkdir(parents=True)
    values = create_loader(overrides)["globals"]
    assert (values["keys"]["prompts"], values["model"]) == (f"demo/{prompts_key}", model_path)
